"""Speculation changes how many steps an answer takes, and nothing else."""

import json
import shutil

import numpy as np
import pytest

from shardline.models.errors import InputError
from shardline.models.sharding import Layout
from shardline.workers.backends.cpu.lookup import look_up
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.families import write_draft
from tests.support.engine.in_process import Driver, request
from tests.support.engine.pairs import paired, start
from tests.support.engine.processes import Replica
from tests.support.reference import features
from tests.support.reference import transformers as reference

LONG_PROMPT = list(range(100, 190))


@pytest.fixture(scope="module")
def by_draft(tiny, tmp_path_factory):
    return SpeculationSettings(draft=str(write_draft(tmp_path_factory.mktemp("draft"), tiny.folder)))


def settings_for(checkpoint, **options):
    return ReplicaSettings(str(checkpoint.folder), "cpu", cpu_threads=1, **options)


def varied_requests():
    return [
        request(LONG_PROMPT, 40),
        request([5, 6, 7], 40, temperature=0.9, top_p=0.9, seed=3),
        request([8, 9], 20, temperature=0.7, frequency_penalty=0.5, seed=4),
        request([10], 60, stop_token_ids=range(0, 512, 25), min_tokens=5, temperature=1.0, seed=5),
    ]


@pytest.fixture(scope="module")
def plain_answers(tiny):
    with Driver(settings_for(tiny)) as driver:
        return [(answer.token_ids, answer.finish.reason) for answer in driver.ask(varied_requests())]


def assert_guessing_helped_and_erred(load):
    assert load.guessed_tokens > load.accepted_tokens > 10
    assert load.blocks_in_use == 0


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_draft_leaves_greedy_and_sampled_tokens_as_they_were(tiny, by_draft, plain_answers, steps_in_flight):
    with Driver(settings_for(tiny, speculation=by_draft, max_step_tokens=32, max_running=3)) as driver:
        driver.rank.runner.steps_in_flight = steps_in_flight
        assert [(answer.token_ids, answer.finish.reason) for answer in driver.ask(varied_requests())] == plain_answers
        assert_guessing_helped_and_erred(before := driver.rank.load())
        features.check_logprobs(driver.ask, reference.load_model(tiny.folder), LONG_PROMPT[:20], 1e-3)
        assert driver.rank.load().accepted_tokens > before.accepted_tokens


def test_a_draft_on_a_replica_of_several_ranks(tiny, by_draft, plain_answers):
    with Replica(settings_for(tiny, speculation=by_draft, layout=Layout(2, 2))) as replica:
        assert [(answer.token_ids, answer.finish.reason) for answer in replica.ask(varied_requests())] == plain_answers
        assert_guessing_helped_and_erred(replica.load())


def test_a_draft_on_a_decode_replica(tiny, by_draft, plain_answers):
    with paired(start(tiny.folder, "prefill", 2), start(tiny.folder, "decode", speculation=by_draft)) as pair:
        assert pair.precheck().verdict == "PASS"
        assert pair.generate(varied_requests()) == [tokens for tokens, _ in plain_answers]
        assert pair.decode.load().computed_prompt_tokens == 0
        assert_guessing_helped_and_erred(pair.decode.load())


def test_lookup_gives_transformers_tokens_on_the_real_model(smol, greedy):
    with Driver(ReplicaSettings(str(smol.folder), "cpu", speculation=SpeculationSettings())) as driver:
        answers = driver.ask([request(case.prompt_ids, len(case.token_ids)) for case in greedy])
        assert [answer.token_ids for answer in answers] == [case.token_ids for case in greedy]
        assert driver.rank.load().accepted_tokens > 0
        features.check_constraints(driver.ask, smol, greedy[0].prompt_ids)


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 3, 3, 0, 1, 2, 4, 7, 1, 2], [3, 3, 3]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([2, 3, 4, 1, 2], []),
        ([2], []),
    ],
    ids=["a match", "the longest", "the latest", "a loop", "one token is no match", "nothing before"],
)
def test_lookup_continues_an_earlier_run(token_ids, expected):
    guessed = look_up(np.array(token_ids, np.int32), 3)
    assert ([] if guessed is None else guessed.tolist()) == expected


def test_a_draft_with_another_vocabulary_is_refused(smol, tiny, tmp_path):
    draft = shutil.copytree(tiny.folder, tmp_path / "draft")
    (draft / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    with pytest.raises(InputError, match="another vocabulary"):
        Driver(settings_for(smol, speculation=SpeculationSettings(draft=str(draft))))
