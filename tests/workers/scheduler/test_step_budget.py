"""How much of which prompts a step takes, judged by the plans alone, with the sizes and costs of an H100."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from shardline.models.hub import open_checkpoint
from shardline.models.layer_configs import Experts, Window
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.chunked_prefill import Chunker, break_even_context
from shardline.workers.scheduler.pacing import Pacer
from shardline.workers.scheduler.scheduler import Scheduler
from shardline.workers.scheduler.slots import Slots
from shardline.workers.step_plan import StepResult
from tests.support.engine.in_process import request

LLAMA = open_checkpoint(str(Path(__file__).parents[3] / "benchmarks/llama-3.1-8b")).config
BUCKETS = Buckets({1: 5.0, 128: 6.5, 256: 8.2, 512: 11.9, 768: 21.6, 1024: 24.3, 2048: 44.9, 3072: 67.5, 4096: 90.0})
STOP, OTHER = 0, 1


def scheduler_of(cache_tokens=200_000, config=LLAMA, context=4096, count=256, windows=(None,)):
    geometry = CacheGeometry(windows, block_size=16, lookahead=8192)
    cache = KVCacheManager(geometry, cache_tokens // 16 * len(windows), count, prefix_cache=False)
    slots = Slots(cache, context, penalty_rows=0)
    return Scheduler(slots, Chunker(BUCKETS, break_even_context(config)), vocab_size=2, num_stages=1)


def plans_of(scheduler, stops_at=None):
    """Runs each step. The stop token is drawn at that position."""
    while plan := scheduler.schedule():
        drawn = np.where(plan.ends[plan.sampled] == stops_at, STOP, OTHER)
        scheduler.retire(plan, StepResult(drawn.astype(np.int32)))
        yield plan


def add(scheduler, count, prompt_length, max_tokens, stops=()):
    for _ in range(count):
        scheduler.add(request(np.full(prompt_length, OTHER), max_tokens, stops))


def operations(plan):
    """Of Llama-3.1-8B: two for each weight of its layers and token, and four for each query dimension and pair."""
    pairs = (plan.lengths * (plan.starts + plan.lengths / 2)).sum()
    return 2 * 6.98e9 * len(plan.token_ids) + 4 * 4096 * 32 * pairs


@pytest.mark.parametrize("num_long", [1, 3])
def test_beside_long_prompts_steps_stay_small_and_a_short_one_is_answered_in_the_next(num_long):
    scheduler = scheduler_of(400_000, context=100_001)
    add(scheduler, num_long, 100_000, 1)
    sizes, num_short = [], 0
    for plan in plans_of(scheduler):
        sizes.append(operations(plan))
        assert (plan.ends[plan.sampled] == 128).sum() == num_short
        num_short = len(sizes) % 4 if scheduler.load().running else 0
        add(scheduler, num_short, 128, 1)
    plain_step = 2 * 6.98e9 * 4096
    assert max(sizes) < 2 * plain_step  # A whole chunk at the end of such a prompt would be 4.7.
    assert np.median(sizes) > 0.7 * plain_step


def test_the_oldest_prompt_keeps_half_of_the_work_in_a_flood_of_short_ones():
    def progress(num_short):
        scheduler = scheduler_of(1_000_000, context=100_001)
        add(scheduler, 1, 100_000, 1)
        next(plan for plan in plans_of(scheduler) if plan.ends[0] > 90_000)
        add(scheduler, num_short, 128, 1)
        return sum(plan.lengths[0] for plan in islice(plans_of(scheduler), 5))

    assert progress(1000) >= 0.45 * progress(0)


def test_usual_prompts_fill_whole_steps():
    scheduler = scheduler_of(context=12_289)
    add(scheduler, 1, 12_288, 1)
    assert [len(plan.token_ids) for plan in plans_of(scheduler)] == [4096] * 3


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({}, 6.98e9 * 2 / (4 * 4096 * 32) / 2),
        ({"window": Window(1024, tuple(range(24)))}, 6.98e9 * 2 / (4 * 4096 * 8) / 2),
        ({"window": Window(1024, tuple(range(32)))}, np.inf),
        ({"experts": Experts(8, 2, 14336, tuple(range(32)))}, 12.6e9 * 2 / (4 * 4096 * 32) / 2),
    ],
    ids=["dense", "some windows", "only windows", "two of eight experts"],
)
def test_attention_is_weighed_against_the_weights_that_a_token_uses(changes, context):
    assert break_even_context(replace(LLAMA, **changes)) == pytest.approx(context, rel=0.01)


def test_a_chunk_is_not_cut_to_a_sliver_however_narrow_the_model():
    scheduler = scheduler_of(config=replace(LLAMA, hidden_size=8), context=20_481)
    add(scheduler, 1, 20_480, 1)
    assert {len(plan.token_ids) for plan in plans_of(scheduler)} == {512}


def test_a_queue_that_outgrows_the_cache_rides_along_with_the_decodes(monkeypatch):
    def run(is_paced):
        scheduler = scheduler_of(120_000, count=1024)
        if not is_paced:
            monkeypatch.setattr(Pacer, "pace", lambda *_: None)
        add(scheduler, 512, 250, 250)
        return [len(plan.token_ids) for plan in plans_of(scheduler)], scheduler.load().preemptions

    (sizes, preemptions), (_, unpaced_preemptions) = run(True), run(False)
    assert set(sizes[:50]) == {512}
    assert preemptions < unpaced_preemptions / 2


def test_a_queue_that_fits_is_computed_at_full_speed():
    scheduler = scheduler_of(100_000)
    add(scheduler, 256, 250, 250)
    assert {len(plan.token_ids) for plan in islice(plans_of(scheduler), 15)} == {4096}


def test_a_queue_that_fits_thanks_to_its_windows_is_not_paced():
    def sizes(windows):
        scheduler = scheduler_of(60_000, windows=windows)
        add(scheduler, 64, 1000, 2000)
        return {len(plan.token_ids) for plan in islice(plans_of(scheduler), 5)}

    assert (sizes([None, 128, 128, 128, 128, 128]), sizes([None])) == ({4096}, {512})


@pytest.mark.parametrize(("length", "size"), [(128, 512), (2048, 2048)])
def test_an_urgent_prompt_neither_takes_a_floods_pace_nor_lifts_it(length, size):
    scheduler = scheduler_of(60_000)
    for _ in range(200):
        scheduler.add(replace(request(np.full(3000, OTHER), 1000), priority=1))
    plans = plans_of(scheduler)
    assert len(next(plans).token_ids) == 512
    scheduler.add(request(np.full(length, OTHER), 1000))
    plan = next(plans)
    assert (plan.lengths[0], len(plan.token_ids)) == (length, size)


def test_sixteen_requests_of_32k_tokens_decode_together_in_gemmas_cache_on_an_h100():
    scheduler = scheduler_of(142_576, context=32_768, windows=[None, *[1024] * 5])
    add(scheduler, 16, 32_000, 768)
    assert max(len(plan.sampled) for plan in plans_of(scheduler)) == 16
    assert scheduler.load().preemptions == 0


def test_a_huge_max_tokens_holds_nothing_back_until_answers_have_been_long():
    scheduler = scheduler_of(30_000, count=64)

    def first_step_of_a_burst(answer_length):
        add(scheduler, 64, 250, 10**9, [STOP])
        first, *_ = plans_of(scheduler, stops_at=250 + answer_length)
        return len(first.token_ids)

    assert [first_step_of_a_burst(length) for length in (10, 900, 10)] == [4096, 4096, 512]


@pytest.mark.parametrize(
    ("num_decodes", "pace", "size"), [(0, 0, 512), (300, 400, 512), (300, 600, 1024), (511, 0, 1024), (9, 10**6, 4096)]
)
def test_a_paced_step_is_of_an_efficient_size_with_room_for_prompts(num_decodes, pace, size):
    assert BUCKETS.paced(num_decodes, pace) == size


@pytest.mark.parametrize(
    ("prompts", "steps"),
    [
        ((700, 2000, 40), [[700, 28, 40], [1972]]),
        ((100, 2000), [[100, 412], [1588]]),
        ((300, 300, 400), [[300, 300, 400]]),
        ((2048, 2048, 2048, 2048), [[2048, 2048], [2048], [2048]]),
    ],
    ids=["as padding", "up to an efficient step", "short ones", "a queue"],
)
def test_without_a_queue_a_long_prompt_does_not_hold_up_the_first_token_of_the_one_before(prompts, steps):
    scheduler = scheduler_of()
    for length in prompts:
        add(scheduler, 1, length, 1)
    assert [plan.lengths.tolist() for plan in plans_of(scheduler)] == steps


def test_a_prompt_that_is_scored_a_few_rows_at_a_time_does_not_starve_a_long_one():
    scheduler = scheduler_of()
    scheduler.add(request(np.full(4000, OTHER), 1, prompt_logprobs=True, num_logprobs=0))
    add(scheduler, 1, 3840, 1)
    assert scheduler.schedule().lengths.tolist() == [256, 3840]
