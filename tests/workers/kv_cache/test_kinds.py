"""Every kind of cache, crossed with every feature that keeps, drops or moves it, gives transformers' logits."""

import re
import zlib
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

from shardline.models.hub import open_checkpoint
from shardline.models.sharding import Layout
from shardline.models.text.chat_template import ChatTemplate
from shardline.workers.kv_cache.sizing import tokens_for_context
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.recent_families import RECENT_FAMILIES, write_recent_family
from tests.support.engine import faults
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.pairs import paired
from tests.support.engine.threads import ThreadReplica
from tests.support.reference import transformers as reference
from tests.support.shared_data import shared_data

PROMPT = np.random.default_rng(0).integers(3, 500, 41).tolist() * 2
CONTEXT = 128
TIGHT = "room for one request of the whole context"
# By name: the options of the prefill replica, if there is one, those of the other, and the counters that must move.
CASES = {
    "prefix hits in two stages": (None, {"layout": Layout(pp=2)}, ["cached_prompt_tokens"]),
    "preemption and a host tier": (
        None,
        {"max_kv_tokens": TIGHT, "host_cache_bytes": 10**8},
        ["preemptions", "loads_completed"],
    ),
    "pools of unequal TP and PP": ({"layout": Layout(tp=2)}, {"layout": Layout(pp=2)}, ["transfers_completed"]),
    "speculation": (None, {"speculation": SpeculationSettings(adaptive=False)}, ["guessed_tokens"]),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_recent_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def logits_of(folder_of):
    model_of = cache(lambda name: reference.load_model(folder_of(name)))
    return cache(lambda name, token_ids: reference.logits_of(model_of(name), token_ids))


def replica_of(folder, name="decode", **options):
    options = {"max_step_tokens": 32, "max_kv_tokens": 8192, "max_seq_len": CONTEXT, "cpu_threads": 1} | options
    if options["max_kv_tokens"] == TIGHT:
        config = open_checkpoint(str(folder), None).config
        options["max_kv_tokens"] = tokens_for_context(ReplicaSettings("", "cpu", max_step_tokens=32), config, CONTEXT)
    return ThreadReplica(ReplicaSettings(str(folder), "cpu", **options), name)


def rounds(answers):
    """Yields the requests of each round, and finds the answers of the earlier ones in `answers`."""
    yield [request(PROMPT, 5, seed=1)]
    # A branch, two choices of one prompt, and the next turn.
    first = [*PROMPT, *answers[0]]
    yield [request([*PROMPT[:70], 7], 3, seed=2), *(request(PROMPT, 5, seed=each) for each in (3, 4))]
    yield [request([*first, 9, 9], 3, seed=5)]
    yield [request([token] * 14, 20, seed=token) for token in range(6, 10)]
    # A request that another replica began.
    yield [request(first[:-2], 5, num_generated=3, seed=10)]
    yield [request([*first, 9, 9, *answers[4], 9], 2, seed=11)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", RECENT_FAMILIES)
def test_logits_are_those_of_transformers(folder_of, logits_of, name, case):
    folder, (of_prefill, options, counters) = folder_of(name), CASES[case]
    replica = replica_of(folder, **options)
    with ExitStack() as stack:
        if of_prefill:
            pair = stack.enter_context(paired(replica_of(folder, "prefill", **of_prefill), replica))
            assert pair.precheck().verdict == "PASS"
        else:
            stack.enter_context(replica)
        recorded, generated = replica.record_logits()(), []
        for asked in rounds(generated):
            sent = pair.run_prefill(asked)[1] if of_prefill else asked
            for each, answer in zip(sent, replica.ask(sent), strict=True):
                token_ids = (*each.token_ids.tolist(), *answer.token_ids)
                generated.append(token_ids[each.prompt_length :])
                assert len(generated[-1]) == each.max_tokens
                expected = logits_of(name, token_ids[:-1])[-len(answer.token_ids) :]
                np.testing.assert_allclose(logits_behind(recorded, each, answer), expected, atol=5e-4)
            replica.on(0, Driver.wait_until_idle)
        load = replica.load()
        assert all(getattr(load, counter) > 0 for counter in counters), load
        assert load.transfers_failed == load.loads_failed == 0


@pytest.mark.parametrize("name", ["qwen3.5", "deepseek-v3.2", "gemma4-moe"])
def test_an_fp8_cache_gives_the_same_tokens_across_pools(folder_of, name):
    prefill, decode = (replica_of(folder_of(name), role, kv_dtype="fp8") for role in ("prefill", "decode"))
    with paired(prefill, decode) as pair:
        assert pair.precheck().verdict == "PASS"
        assert pair.generate([request(PROMPT, 6)]) == [prefill.ask([request(PROMPT, 6)])[0].token_ids]


@pytest.mark.parametrize(
    ("name", "group", "fault", "place"),
    [
        ("qwen3.5", 1, faults.swap_heads, "layer 0, the state of head 0"),
        ("qwen3.5", 1, faults.shift_layers, "layer 0, the state of head 0"),
        ("nemotron-h", 1, faults.swap_heads, "layer 0, the state of head 0"),
        ("deepseek-v3.2", 0, faults.shift_layers, "layer 0, the cache of head 0, token 0"),
    ],
)
def test_the_precheck_finds_a_fault_in_each_kind(folder_of, name, group, fault, place):
    with paired(replica_of(folder_of(name), "prefill"), replica_of(folder_of(name))) as pair:
        pair.decode.on(0, fault, group)
        try:
            report = pair.precheck()
        finally:
            pair.decode.on(0, faults.mend)
    assert report.verdict == "MISMATCH"
    assert f"received wrong values: {place}" in report.detail


@pytest.fixture(scope="module")
def hybrid(folder_of):
    with Driver(ReplicaSettings(str(folder_of("qwen3.5")), "cpu", max_kv_tokens=16384, cpu_threads=1)) as driver:
        yield driver


def test_the_next_turn_finds_every_token_of_the_last_answer(hybrid):
    (answer,) = hybrid.ask([request(PROMPT, 9)])
    (after,) = hybrid.ask([request([*PROMPT, *answer.token_ids, 7, 8], 1)])
    assert after.num_cached_tokens == len(PROMPT) + 8  # The last token was sampled, and never computed.


@pytest.mark.parametrize(("name", "steps_in_flight"), [("qwen3.5", 2), ("nemotron-h", 1), ("qwen4-moe", 2)])
def test_a_chat_that_speculates_keeps_its_logits_and_its_hits(folder_of, logits_of, name, steps_in_flight):
    """An answer is seven words, nearly all the same, and a stop token if it has room. Lookup often guesses both."""
    stop, most, prompt = 7, 4, [6, 6]
    speculation = SpeculationSettings(max_tokens=most, adaptive=False)
    settings = ReplicaSettings(str(folder_of(name)), "cpu", max_kv_tokens=16384, cpu_threads=1, speculation=speculation)
    sampling = {"temperature": 4.0, "logit_bias": ((5, 70.0), (6, 60.0), (stop, 100.0)), "min_tokens": 7}
    with Driver(settings) as driver:
        driver.rank.runner.steps_in_flight = steps_in_flight
        recorded, turns = driver.record_logits(), []
        for seed in range(12):
            (answer,) = driver.ask([asked := request(prompt, 16 if seed % 5 else 7, [stop], seed=seed, **sampling)])
            assert not seed or answer.num_cached_tokens >= len(prompt) - 3 - most
            turns.append((len(prompt) - 1, logits_behind(recorded, asked, answer)))
            prompt = [*prompt, *answer.token_ids, 6, 6]
            driver.wait_until_idle()
        load = driver.rank.load()
    assert load.guessed_tokens > load.accepted_tokens > 10
    for first, logits in turns:
        np.testing.assert_allclose(logits, logits_of(name, tuple(prompt))[first:][: len(logits)], atol=5e-4)


def test_requests_share_a_prefix_from_the_first_that_branches_off_it(hybrid):
    system = PROMPT[50:0:-1]
    answers = [hybrid.ask([request([*system, *[user] * 40], 1)])[0] for user in (3, 4, 5)]
    assert [answer.num_cached_tokens for answer in answers] == [0, 0, 48]


def test_a_chat_whose_template_drops_earlier_reasoning_keeps_its_hits(hybrid):
    template = ChatTemplate(shared_data("templates/trl-qwen3_6.jinja").read_text(), {})
    words, messages, earlier, repeated, cached = np.random.default_rng(1), [], [], 0, 0

    def said(count):
        return ",".join(map(str, words.integers(0, 1000, count)))

    for _ in range(10):
        messages.append({"role": "user", "content": said(8)})
        text = template.render(messages, add_generation_prompt=True, variables={})
        assert text.count("<think>") == 1
        prompt = [3 + zlib.crc32(each.encode()) % 500 for each in re.findall(r"<[^>]+>|\w+|.", text, re.DOTALL)]
        shared = next((index for index, (a, b) in enumerate(zip(earlier, prompt, strict=False)) if a != b), 0)
        repeated, earlier = repeated + shared, prompt
        cached += hybrid.ask([request(prompt, 4)])[0].num_cached_tokens
        messages.append({"role": "assistant", "content": said(12), "reasoning_content": said(5)})
    assert repeated >= cached >= 0.9 * repeated > 0
