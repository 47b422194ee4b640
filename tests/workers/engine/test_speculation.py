"""Speculation changes how many steps an answer takes, and nothing else."""

import itertools
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from string import ascii_lowercase

import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from shardline.models.errors import InputError
from shardline.models.sharding import Layout
from shardline.workers.backends.cpu.lookup import look_up
from shardline.workers.settings import AdapterSettings, ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.families import write_adapter
from tests.support.engine.in_process import Driver, request
from tests.support.engine.threads import ThreadReplica
from tests.support.reference.speculation import END, SHARES, converse, repeated_text, with_separate_pools, write_model

CONTEXT = 112
METHODS = ("lookup", "draft", "eagle3", "mtp")


@contextmanager
def with_overlap(settings):
    with ThreadReplica(settings) as replica:
        replica.drivers[0].rank.runner.steps_in_flight = 2
        yield replica.ask, replica


@contextmanager
def with_preemption(settings):
    """Urgent requests keep coming, from the engine's own thread so that they meet others in the middle of an answer."""

    def forward(plan):
        if next(steps) % 7 == 0 and len(plan.slots) == 3:
            rank.submit([replace(request([9], 1), priority=-2)])
        launch(plan)

    with with_overlap(replace(settings, max_running=3)) as (ask, replica):
        rank, steps = replica.drivers[0].rank, itertools.count()
        launch, rank.runner.forward = rank.runner.forward, forward
        yield ask, replica
        assert replica.load().preemptions


@contextmanager
def with_tp_and_pp(settings):
    with ThreadReplica(replace(settings, layout=Layout(2, 2))) as replica:
        yield replica.ask, replica


# Qwen3.5 has recurrent states, gpt-oss has sliding windows, and DeepSeek has latent attention.
CASES = [
    *(
        ("qwen3.5", holding, method, deployment)
        for holding in SHARES
        for method in METHODS
        for deployment in (with_overlap, with_tp_and_pp, with_separate_pools)
    ),
    *(("qwen3.5", "some", method, with_preemption) for method in METHODS),
    *(("gpt-oss", "some", method, with_overlap) for method in METHODS[:3]),
    ("deepseek-v3", "some", "mtp", with_preemption),
]


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    @cache
    def run(family, holding):
        folder = tmp_path_factory.mktemp(family)
        model, speculation = write_model(folder, family, holding, has_mtp=family != "gpt-oss")
        adapter = write_adapter(folder / "adapter", model, target_modules=["o_proj"])
        limits = {"max_step_tokens": 32, "max_kv_tokens": 8192, "max_seq_len": CONTEXT, "cpu_threads": 1}
        settings = ReplicaSettings(str(model), "cpu", adapters=(AdapterSettings("tuned", str(adapter)),), **limits)
        with Driver(settings) as driver:
            prompt = repeated_text(driver.ask)
            return settings, speculation, prompt, converse(driver.ask, prompt, adapter="tuned")[1]

    return run


@pytest.mark.parametrize(("family", "holding", "method", "deployment"), CASES)
def test_answers_are_those_of_plain_decoding(plain_run, family, holding, method, deployment):
    settings, speculation, prompt, expected = plain_run(family, holding)
    with deployment(replace(settings, speculation=speculation[method])) as (ask, replica):
        ask([request(prompt, 24)])
        alone, (least, most) = replica.load(), SHARES[holding]
        _, answers = converse(ask, prompt, adapter="tuned")
        replica.drivers[0].wait_until_idle()
        load = replica.load()
    assert least * alone.guessed_tokens <= alone.accepted_tokens <= most * alone.guessed_tokens
    assert load.guessed_tokens > alone.guessed_tokens
    assert holding == "none" or load.accepted_tokens > alone.accepted_tokens > 0
    for answer, plain in zip(answers, expected, strict=True):
        assert (answer.token_ids, answer.finish.reason) == (plain.token_ids, plain.finish.reason)
        assert answer.logprobs.keys() == plain.logprobs.keys()
        for position, got in answer.logprobs.items():
            assert got.logprob == pytest.approx(plain.logprobs[position].logprob, abs=1e-3)
            assert [token for token, _ in got.top] == [token for token, _ in plain.logprobs[position].top]
    if deployment is with_overlap:  # The next turn goes on from the end of an answer, or its last guesses.
        assert answers[-1].num_cached_tokens + 3 >= expected[-1].num_cached_tokens > len(prompt)


@pytest.mark.parametrize("method", METHODS)
def test_answers_are_the_same_when_the_number_of_guesses_follows_the_clock(plain_run, method):
    settings, speculation, prompt, expected = plain_run("qwen3.5", "all")
    with with_overlap(replace(settings, speculation=replace(speculation[method], adaptive=True))) as (ask, _):
        _, answers = converse(ask, prompt, adapter="tuned")
    assert [answer.token_ids for answer in answers] == [plain.token_ids for plain in expected]


def test_the_conversation_meets_a_stop_token_among_guesses_and_calls_a_tool(plain_run):
    settings, _, prompt, (stopped, held_back, calling, *_) = plain_run("qwen3.5", "all")
    assert (stopped.token_ids, stopped.finish.reason) == (prompt[3:21], "stop")
    assert held_back.token_ids[:17] == prompt[3:20] and held_back.token_ids[17] != prompt[20]
    text = Tokenizer.from_file(f"{settings.checkpoint}/tokenizer.json").decode(calling.token_ids)
    assert list(json.loads(text.partition("<")[2])) == ["city", "capital"]


def test_a_grammar_that_gives_up_after_a_guess_ends_its_request_with_the_cause(plain_run):
    settings, speculation, prompt, _ = plain_run("qwen3.5", "all")
    too_many = " | ".join(f'"{letter}" | /[a-z]/ "{number}"' for number, letter in enumerate(ascii_lowercase * 20))
    texts = (f"start: /[^<]{{{length}}}/ item+\nitem: {too_many}" for length in range(8, 12))
    grammars = map(LLMatcher.grammar_from_lark, texts)
    with Driver(replace(settings, speculation=speculation["mtp"])) as driver:
        answers = driver.ask([request(prompt, 30, [END], grammar=grammar) for grammar in grammars])
    assert ["Too many items" in answer.finish.error for answer in answers] == [True] * 4


def test_lookup_gives_transformers_tokens_on_the_real_model(smol, greedy):
    with Driver(ReplicaSettings(str(smol.folder), "cpu", speculation=SpeculationSettings(adaptive=False))) as driver:
        answers = driver.ask([request(case.prompt_ids, len(case.token_ids)) for case in greedy])
        assert [answer.token_ids for answer in answers] == [case.token_ids for case in greedy]
        assert driver.rank.load().accepted_tokens > 0


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 3, 3, 0, 1, 2, 4, 7, 1, 2], [3, 3, 3]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([2, 3, 4, 1, 2], None),
        ([2], None),
    ],
    ids=["a match", "the longest", "the latest", "a loop", "one token is no match", "nothing before"],
)
def test_lookup_continues_an_earlier_run(token_ids, expected):
    np.testing.assert_array_equal(look_up(np.array(token_ids, np.int32), 3), expected)


def test_a_draft_with_another_vocabulary_is_refused(smol, tiny, tmp_path):
    draft = shutil.copytree(tiny.folder, tmp_path / "draft")
    (draft / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    with pytest.raises(InputError, match="another vocabulary"):
        Driver(ReplicaSettings(str(smol.folder), "cpu", speculation=SpeculationSettings(draft=str(draft))))
