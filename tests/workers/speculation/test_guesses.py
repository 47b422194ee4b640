"""A head or a draft model guesses what it would after reading a request afresh, whatever steps have led there."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from shardline.models.sharding import Layout
from shardline.workers.backends.cpu import drafting
from shardline.workers.settings import ReplicaSettings
from tests.support.engine.in_process import Driver, request
from tests.support.engine.pairs import paired
from tests.support.engine.threads import ThreadReplica
from tests.support.reference.guesses import (
    assert_guesses_are_right,
    record_guesses,
    recorded_guesses,
    varied_requests,
    with_adapter_and_picture,
    write_with_drafter,
)


@pytest.fixture(scope="module")
def settings_of(tmp_path_factory):
    written = {}

    def settings(drafter, **options):
        if drafter not in written:
            written[drafter] = write_with_drafter(tmp_path_factory.mktemp("drafter"), drafter)
        model, fixed = written[drafter]
        return ReplicaSettings(str(model), "cpu", cpu_threads=1, max_step_tokens=24, speculation=fixed, **options)

    return settings


@pytest.fixture
def check(monkeypatch):
    """It also compares the logits behind each guess, which show a fault in one cached token that few guesses would."""
    seen, guess = defaultdict(list), drafting.guess

    def note_and_guess(logits, token_ids, sampling, penalties, position):
        seen[sampling.seed, position].append(logits)
        return guess(logits, token_ids, sampling, penalties, position)

    def compare(*arguments):
        for seed, guesses in assert_guesses_are_right(*arguments).items():
            for each in guesses:
                assert min(np.abs(got - each.logits).max() for got in seen[seed, each.position]) < 2e-4

    monkeypatch.setattr(drafting, "guess", note_and_guess)
    return compare


def assert_some_held(replica):
    assert replica.load().guessed_tokens > replica.load().accepted_tokens > 5


@pytest.mark.parametrize(
    ("drafter", "layout"),
    [
        ("draft", Layout()),
        ("draft", Layout(2, 2)),
        ("eagle3", Layout()),
        ("eagle3", Layout(2, 2)),
        ("qwen3.5-moe", Layout()),
        ("qwen4", Layout(pp=2)),
        ("deepseek-v3.2", Layout(2, data_parallel_attention=True)),
    ],
    ids=lambda each: each if isinstance(each, str) else f"tp{each.tp}pp{each.pp}",
)
def test_after_chunked_prompts_and_rejected_guesses(settings_of, check, drafter, layout):
    settings, requests = settings_of(drafter, layout=layout), varied_requests()
    with ThreadReplica(settings) as replica:
        for driver in replica.drivers:
            driver.rank.runner.steps_in_flight = 2
        last_stage = replica.drivers[-layout.tp :]
        for driver in last_stage:
            record_guesses(driver)
        answers = replica.ask(requests)
        assert_some_held(replica)
    first, *others = map(recorded_guesses, last_stage)
    assert all(each == first for each in others)
    check(settings, first, requests, answers)


@pytest.mark.parametrize("drafter", ["draft", "eagle3"])
def test_after_a_prefix_hit_and_after_preemption(settings_of, check, drafter):
    settings, requests = settings_of(drafter, max_kv_tokens=96, max_seq_len=96), varied_requests()
    again = request(requests[0].token_ids, 30, seed=4)
    with ThreadReplica(settings) as replica:
        replica.on(0, record_guesses)
        answers = [*replica.ask(requests[:1]), *replica.ask([again, *requests[1:]])]
        assert answers[1].num_cached_tokens and replica.load().preemptions
    check(settings, replica.on(0, recorded_guesses), [requests[0], again, *requests[1:]], answers)


@pytest.mark.parametrize("drafter", ["draft", "qwen3.5-moe"])
def test_after_a_transfer(settings_of, check, drafter):
    settings = settings_of(drafter, transfers_kv=True)
    of_prefill = replace(settings.speculation, max_tokens=0) if settings.speculation.head else None
    prefill = replace(settings, speculation=of_prefill, decode_guesses=3, layout=Layout(pp=2))
    with paired(ThreadReplica(prefill, "prefill"), ThreadReplica(settings, "decode")) as pair:
        assert pair.precheck().verdict == "PASS"
        pair.decode.on(0, record_guesses)
        _, requests = pair.run_prefill(varied_requests())
        answers = pair.decode.ask(requests)
        assert pair.decode.load().computed_prompt_tokens == 0
        assert_some_held(pair.decode)
    check(settings, pair.decode.on(0, recorded_guesses), requests, answers)


def test_with_an_adapter_and_after_a_picture(tmp_path, check):
    settings, requests = with_adapter_and_picture(tmp_path)
    with Driver(settings) as driver:
        record_guesses(driver)
        answers = driver.ask(requests)
    check(settings, recorded_guesses(driver), requests, answers)
