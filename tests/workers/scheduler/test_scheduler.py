"""The scheduler against a model of the device that checks every block it is asked to read."""

import random
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np
import pytest

from shardline.workers.kv_cache.data_parallel import DataParallelCacheManager
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.hybrid import make_cache_manager
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.kv_cache.offload import StoreJob
from shardline.workers.requests import KvSource, Logprobs
from shardline.workers.scheduler.admission import MAX_FALLBACK_PREFILLS
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.chunked_prefill import Chunker
from shardline.workers.scheduler.guess_policy import GuessPolicy
from shardline.workers.scheduler.scheduler import Scheduler
from shardline.workers.scheduler.slots import Slots
from shardline.workers.scheduler.speculator import Speculator
from shardline.workers.settings import SpeculationSettings
from shardline.workers.step_plan import IN_FLIGHT, NON_FINITE, StepResult
from tests.support.engine.device_model import BLOCK, TEXT, VOCAB, Device, next_token
from tests.support.engine.drafter_model import ModelOfDraft, ModelOfHead, ModelOfLookup
from tests.support.engine.in_process import request
from tests.support.engine.media_model import EncoderInputs, Pictures

CONTEXT, STOP = 48, 0
FULL = (None,)
WINDOWS = [FULL, (None, 6, 6), (5,), (None, 3, 12)]
"""The windows of each cache group, for several kinds of model."""


def answer_to(asked, media=TEXT):
    """The model's next token is a hash of all before it."""
    tokens, start = asked.token_ids.tolist(), len(asked.token_ids)
    while len(tokens) < min(asked.prompt_length + asked.max_tokens, CONTEXT):
        generated, sampling = tokens[asked.prompt_length :], asked.sampling
        banned = {last for first, last in sampling.banned_runs if generated[-1:] == [first]}
        banned |= asked.stop_token_ids if len(generated) < sampling.min_tokens else set()
        tokens.append(next_token(media.embed(tokens, asked.media), set(range(VOCAB)) - banned))
        if tokens[-1] in asked.stop_token_ids:
            break
    return tokens[start:]


class FicklePolicy(GuessPolicy):
    def __init__(self, chance):
        self.chance = chance

    def choose(self, opening):
        chosen = [each for each in opening.decodes if self.chance.random() < (0.85 if each.has_drafted else 0.5)]
        return chosen, self.chance.randint(1, opening.most(len(chosen)))


def cache_of(windows, num_blocks, count, lookahead, prefix_cache=False, states=()):
    return make_cache_manager(CacheGeometry(windows, BLOCK, lookahead, states), num_blocks, count, prefix_cache)


def draft_of(chance, accuracy, num_blocks, context=CONTEXT, windows=FULL):
    return ModelOfDraft(chance, accuracy, cache_of(windows, num_blocks * len(windows), 8, lookahead=16), context)


DRAFTERS = {
    "no guesses": lambda chance: None,
    "lookup": lambda chance: ModelOfLookup(chance, 0.8),
    "a draft model": lambda chance: draft_of(chance, 0.8, chance.choice([20, 100]), windows=chance.choice(WINDOWS)),
    "a head": lambda chance: ModelOfHead(chance, 0.8),
}


def scheduler_of(num_blocks=64, count=8, stages=1, context=CONTEXT, drafter=None, cache=None, media=TEXT):
    buckets = Buckets({1: 1.0, 4: 1.0, 8: 1.5, 16: 3.0})
    slots = Slots(cache or cache_of(FULL, num_blocks, count, 32, prefix_cache=True), context, penalty_rows=1)
    speculator = drafter and Speculator(drafter.host, slots, buckets, SpeculationSettings(5, adaptive=False), 12)
    chunker = Chunker(buckets, break_even_context=context / 4)
    return Scheduler(slots, chunker, VOCAB, stages, speculator, media.planner(slots, buckets.largest))


def with_device(**options):
    scheduler = scheduler_of(**options)
    return scheduler, Device(scheduler.slots.cache, drafter=options.get("drafter"))


@pytest.mark.parametrize("guessing", DRAFTERS)
@pytest.mark.parametrize("seed", range(16))
def test_any_mix_of_priorities_cancels_preemptions_transfers_and_guesses_gives_the_right_tokens(seed, guessing):
    run_random_requests(seed, guessing, WINDOWS[seed % len(WINDOWS)])


@pytest.mark.parametrize("seed", range(32))
def test_any_such_mix_gives_the_right_tokens_with_recurrent_states(seed):
    guessing, windows = list(DRAFTERS)[seed // 4 % 4], WINDOWS[seed % len(WINDOWS)]
    run_random_requests(seed, guessing, windows, states=[(1,), (2,), (3, 1)][seed % 3])


@pytest.mark.parametrize("seed", range(12))
def test_any_such_mix_gives_the_right_tokens_with_data_parallel_attention(seed):
    run_random_requests(seed, list(DRAFTERS)[seed // 2 % 4], FULL, num_owners=2 + seed % 2)


@pytest.mark.parametrize("states", [(), (2, 1)], ids=["no states", "states"])
@pytest.mark.parametrize("windows", WINDOWS)
def test_any_such_mix_gives_the_right_tokens_with_a_tier_that_loses_blocks(windows, states):
    loads = [run_random_requests(seed, each, windows, states, has_tier=True) for seed, each in enumerate(DRAFTERS)]
    assert sum(load.loads_completed for load in loads) > 0


@pytest.mark.parametrize("seed", range(12))
def test_any_such_mix_gives_the_right_tokens_with_pictures(seed):
    states, sees_ahead = [((), "everywhere"), ((), "nowhere"), ((2, 1), "nowhere")][seed % 3]
    guessing, windows = list(DRAFTERS)[seed // 3], WINDOWS[seed % len(WINDOWS)]
    run_random_requests(seed, guessing, windows, states, has_tier=seed % 5 < 2, media=Pictures(sees_ahead))


@pytest.mark.parametrize("seed", range(4))
def test_any_such_mix_gives_the_right_tokens_with_an_encoder(seed):
    run_random_requests(seed, "no guesses", FULL, has_tier=seed % 2, media=EncoderInputs())


@pytest.mark.parametrize("media", [Pictures("nowhere"), EncoderInputs()], ids=["pictures", "an encoder"])
def test_only_requests_with_the_same_salt_share_what_a_tower_or_an_encoder_has_made(media):
    """Otherwise its latency would tell a tenant what another has sent."""
    scheduler, items = scheduler_of(media=media), media.items(random.Random(0), 16)

    def num_encodings(salt, token):
        scheduler.add(replace(request([token] * 16, 1), media=items, cache_salt=salt))
        scheduler.retire(plan := scheduler.schedule(), StepResult(np.ones(1, np.int32)))
        return len(plan.media.encodings)

    assert [num_encodings(salt, token) for token, salt in enumerate("aaba")] == [1, 0, 1, 0]


def test_the_model_of_the_device_notices_a_window_that_frees_a_block_one_token_early(monkeypatch):
    slide = KVCacheManager.slide_windows
    monkeypatch.setattr(KVCacheManager, "slide_windows", lambda self, slots, at: slide(self, slots, at + (at > 0)))
    with pytest.raises(AssertionError, match="A step uses a freed block"):
        run_random_requests(0, "no guesses", (None, 6, 6))


def check_priorities(scheduler, asked, was_running, plan):
    """No request was admitted past one of a higher class, and none computes its prompt while one of those cannot."""
    slots = scheduler.slots
    waiting = [asked[each] for each in scheduler.request_ids() if each not in slots.slot_of]
    passed = [each.priority for each in waiting if not each.sampling.adjusts_logits]  # Others may wait for a row.
    assert all(asked[each].priority <= min(passed, default=np.inf) for each in slots.slot_of.keys() - was_running)
    if plan:
        computing = plan.slots[plan.starts < slots.num_admitted[plan.slots]]
        able = [slot for slot in slots.active() if slots.num_scheduled[slot] < slots.num_admitted[slot]]
        left_out = [slots.priority[slot] for slot in able if slot not in computing and not is_held_back(slots, slot)]
        assert all(slots.priority[computing] <= min(left_out, default=np.inf))


def is_held_back(slots, slot):
    return slots.is_fallback[slot] or slots.num_scheduled[slot] == slots.cache.capacity[slot]


def run_random_requests(seed, guessing, windows, states=(), has_tier=False, num_owners=1, media=TEXT):
    chance = random.Random(seed)
    depth, stages = chance.choice([(1, 1), (2, 1), (3, 1), (2, 2), (3, 3)])
    lookahead, drafter = chance.choice([16, 16 * depth]), DRAFTERS[guessing](chance)
    num_blocks = CacheGeometry(windows, BLOCK, lookahead, states).peak_blocks(CONTEXT) + chance.choice(
        [0, 8, 4 if has_tier else 200]
    )
    sizes = windows, num_blocks, chance.choice([2, 8]), lookahead, chance.random() < 0.7 or has_tier, states
    parts = [cache_of(*sizes) for _ in range(num_owners)]
    cache = DataParallelCacheManager(parts) if num_owners > 1 else parts[0]
    scheduler = scheduler_of(stages=stages, drafter=drafter, cache=cache, media=media)
    if drafter and seed % 4:
        scheduler._speculator.policy = FicklePolicy(chance)
    device, in_flight, pulls, logprobs = Device(cache, media, drafter), deque(), [], defaultdict(list)
    store, jobs = {}, []
    offload = cache.add_tiers([store]) if has_tier else None
    asked, tokens, finishes, sources, started = {}, defaultdict(list), {}, {}, []
    calls = chance.choice([[None], [None, 1, 1, 2]])
    priorities = chance.choice([[0], [-1, 0, 0, 5]])
    openings = [[chance.randrange(1, VOCAB) for _ in range(24)] for _ in range(2)]

    def end(finish):
        if finish:
            assert finishes.setdefault(finish.request_id, finish.reason) is finish.reason

    for turn in range(20_000):
        if len(asked) < 60 and chance.random() < 0.3:
            prompt = chance.choice(openings)[: chance.randrange(25)] + [chance.randrange(1, VOCAB)] * chance.randrange(
                1, 9
            )
            if states and tokens and chance.random() < 0.4:  # The next turn of a conversation.
                earlier = chance.choice(list(tokens))
                prompt = [*asked[earlier].token_ids.tolist(), *tokens[earlier]][: CONTEXT - 5] + prompt[-3:]
            sampling = chance.choice([{}, {}, {"min_tokens": 9}, {"banned_runs": ((1, 2), (3, 4), (5, 6))}])
            sampling |= {"presence_penalty": chance.random() < 0.2, "num_logprobs": chance.choice([None, None, 0])}
            each = request(prompt, chance.randrange(2, 40), chance.choice([(), (STOP,)]), **sampling)
            each = replace(each, media=media.items(chance, len(prompt)))
            if chance.random() < 0.3:
                each = replace(each, num_generated=int(len(prompt) > 1), source=KvSource("prefill", each.id))
                sources[each.id] = media.embed(prompt, each.media)
            asked[each.id] = each = replace(each, call_id=chance.choice(calls), priority=chance.choice(priorities))
            end(scheduler.add(each))
        if asked and chance.random() < 0.05:
            end(scheduler.cancel(chance.choice(list(asked))))
        if pulls and chance.random() < 0.3:
            pull, has_arrived = pulls.pop(chance.randrange(len(pulls))), chance.random() < 0.7
            # Even a failed transfer may have written, and a cancelled one too.
            device.receive(
                pull, sources[pull.source.lease] if has_arrived else [VOCAB - 1] * len(sources[pull.source.lease])
            )
            scheduler.finish_pull(pull, has_arrived)
        if jobs and chance.random() < 0.5:
            has_arrived = device.finish_offload(job := jobs.pop(chance.randrange(len(jobs))), store, chance)
            offload.finish_store() if isinstance(job, StoreJob) else scheduler.finish_load(job.slot, has_arrived)
        was_running = set(scheduler.slots.slot_of)
        plan = scheduler.schedule()
        # A prompt that waits for the tower or the encoder lets those of a lower class pass.
        check_priorities(scheduler, asked, was_running, plan if media is TEXT else None)
        started += scheduler.take_started()
        if plan:
            assert len(plan.token_ids) <= plan.bucket <= 16
            assert stages == 1 or (IN_FLIGHT not in plan.token_ids and plan.slack is None)
            assert plan.num_guesses is None or len(plan.draw_slots) <= 12
            in_flight.append(plan)
        pulls += scheduler.slots.take_pulls()
        jobs += offload.take_jobs() if offload else []
        if len(in_flight) == depth or (in_flight and not plan):
            oldest = in_flight.popleft()  # It runs as late as it can.
            output = scheduler.retire(oldest, device.run(oldest, scheduler.masks(oldest)))
            for each in output.extras:
                if isinstance(each, Logprobs):
                    logprobs[each.request_id].append((each.position, each.logprob))
            for request_id, token in zip(output.request_ids.tolist(), output.token_ids.tolist(), strict=True):
                assert request_id not in finishes
                tokens[request_id].append(token)
            for finish in output.finishes:
                end(finish)
        elif not plan and not in_flight:
            scheduler.slots.audit()
            if pulls or jobs:
                continue
            assert len(finishes) == len(asked), f"The engine would sleep at turn {turn} with requests unfinished."
            if len(asked) == 60:
                break
    assert len(finishes) == 60
    assert len(started) == len(set(started)) and tokens.keys() <= set(started)
    for request_id, each in asked.items():
        expected = answer_to(each, media)
        assert tokens[request_id] == (
            expected[: len(tokens[request_id])] if finishes[request_id] == "cancelled" else expected
        )
        is_scored = each.sampling.num_logprobs is not None
        assert logprobs[request_id] == list(enumerate(tokens[request_id], len(each.token_ids))) * is_scored
    load = scheduler.load()
    assert load.blocks_in_use == load.running == load.waiting == 0
    if depth - stages < 2:  # With more steps in flight, the host lacks the tokens that a drafter must catch up with.
        assert (load.guessed_tokens > load.accepted_tokens > 0) == (drafter is not None)
    return load


@pytest.mark.parametrize("num_blocks", [11, 15, 100], ids=["room for one at first", "room for one", "room for all"])
@pytest.mark.parametrize("stages", [1, 2])
def test_a_draft_reads_each_token_about_once_however_small_its_cache(num_blocks, stages):
    draft = draft_of(random.Random(0), 1.0, num_blocks, context=44)
    scheduler, device = with_device(stages=stages, drafter=draft)
    for token in range(1, 5):
        scheduler.add(request([token] * 26, 22))
    while plan := scheduler.schedule():
        scheduler.retire(plan, device.run(plan))
    load = scheduler.load()
    assert load.guessed_tokens == load.accepted_tokens > 0
    assert draft.num_caught_up <= 4 * 44


def guesses_in_next_step(scheduler, device):
    plan = scheduler.schedule()
    scheduler.retire(plan, device.run(plan))
    return len(plan.draw_slots) - len(plan.sampled)


def test_guessing_stops_under_load_and_starts_again_after_it():
    scheduler, device = with_device(drafter=ModelOfHead(random.Random(0), 1.0))
    scheduler.add(request([1, 2], 46))
    assert [guesses_in_next_step(scheduler, device) for _ in range(3)] == [0, 0, 5]
    crowd = [request([3], 40) for _ in range(6)]
    for each in crowd:
        scheduler.add(each)
    assert [guesses_in_next_step(scheduler, device) for _ in range(3)] == [5, 0, 0]
    for each in crowd:
        scheduler.cancel(each.id)
    assert [guesses_in_next_step(scheduler, device) for _ in range(2)] == [0, 5]


def test_guessing_goes_on_beside_a_prompt_and_with_a_step_in_flight():
    scheduler, device = with_device(drafter=ModelOfHead(random.Random(0), 1.0))
    scheduler.add(request([1, 2], 46))
    assert [guesses_in_next_step(scheduler, device) for _ in range(2)] == [0, 0]
    scheduler.add(request([3] * 40, 1))
    first, second = scheduler.schedule(), scheduler.schedule()
    assert first.lengths.tolist() == second.lengths.tolist() == [6, 10]
    assert (first.slack, second.slack.tolist(), second.starts.tolist()) == (None, [5, 0], [9, 10])


def test_a_state_is_cached_at_the_end_of_an_answer_whose_stop_token_was_guessed():
    cache, prompt = cache_of(FULL, 64, 2, 32, prefix_cache=True, states=(2,)), [1, 2, 3]
    scheduler, device = with_device(cache=cache, drafter=ModelOfHead(random.Random(0), 1.0))
    answer = answer_to(asked := request(prompt, 40, [STOP]))
    scheduler.add(asked)
    in_flight = deque([scheduler.schedule()])
    while in_flight:
        in_flight.extend(filter(None, [scheduler.schedule()]))
        scheduler.retire(in_flight[0], device.run(in_flight.popleft()))
    assert answer[-1] == STOP and scheduler.load().accepted_tokens > 0
    scheduler.add(request([*prompt, *answer, 1, 2], 1))
    assert scheduler.schedule().starts.tolist() == [len(prompt) + len(answer)]


def test_a_long_prompt_shares_each_step_with_short_ones():
    scheduler = scheduler_of(num_blocks=1000, context=2000)
    scheduler.add(request([1] * 1000, 1))
    assert scheduler.schedule().lengths.tolist() == [16]
    for each in [request([2] * 900, 1), request([3] * 5, 1)]:
        scheduler.add(each)
    plan = scheduler.schedule()
    assert plan.lengths.tolist() == [8, 3, 5]
    assert plan.sampled.tolist() == [2]


def test_each_pipeline_stage_gets_a_micro_batch():
    scheduler, device = with_device(stages=3)
    for token in range(1, 7):
        scheduler.add(request([token], 5))
    plan = scheduler.schedule()
    scheduler.retire(plan, device.run(plan))
    assert [len(scheduler.schedule().slots) for _ in range(3)] == [2, 2, 2]
    assert scheduler.schedule() is None


def test_the_newest_request_is_preempted():
    scheduler, device = with_device(num_blocks=5)
    old, new = request([1] * 4, 16), request([2] * 4, 16)
    scheduler.add(old), scheduler.add(new)
    while not scheduler.load().preemptions:
        plan = scheduler.schedule()
        scheduler.retire(plan, device.run(plan))
    assert list(scheduler.slots.slot_of) == [old.id]


def test_a_cancel_in_a_chunked_prefill_frees_its_blocks_when_the_step_retires():
    scheduler = scheduler_of()
    scheduler.add(each := request([1] * 40, 1))
    plan = scheduler.schedule()
    assert scheduler.cancel(each.id).reason == "cancelled"
    assert scheduler.load().blocks_in_use == 10
    scheduler.retire(plan, StepResult())
    assert scheduler.load().blocks_in_use == 0


def test_only_a_few_failed_transfers_are_prefilled_at_a_time():
    scheduler = scheduler_of()
    for lease in range(8):
        scheduler.add(replace(request([1, 2], 5), source=KvSource("prefill", lease)))
    assert scheduler.schedule() is None
    for pull in scheduler.slots.take_pulls():
        scheduler.finish_pull(pull, False)
    assert len(scheduler.schedule().slots) == MAX_FALLBACK_PREFILLS


def test_a_request_that_finds_no_penalty_row_waits_and_lets_others_pass():
    scheduler, device = with_device()
    first, second, plain = (
        request([1], 2, presence_penalty=1.0),
        request([2], 2, logit_bias=((3, 1.0),)),
        request([3], 9),
    )
    for each in (first, second, plain):
        scheduler.add(each)
    running = []
    for _ in range(3):
        plan = scheduler.schedule()
        running.append(list(scheduler.slots.slot_of))
        scheduler.retire(plan, device.run(plan))
    assert running == [[first.id, plain.id], [first.id, plain.id], [plain.id, second.id]]


def test_a_prefill_whose_old_blocks_another_has_taken_is_preempted_if_there_are_no_others():
    cache = cache_of((5,), num_blocks=12, count=2, lookahead=16, prefix_cache=True)
    scheduler, device = with_device(cache=cache)
    scheduler.add(request([1, 2, 3] * 15, 1))
    plan = scheduler.schedule()
    scheduler.retire(plan, device.run(plan))
    cache.pool.acquire(shared := [block for block in cache.tables(0, 0, 32)[0].tolist() if block >= 0])
    lent = [cache.pool.allocate() for _ in range(cache.pool.num_free)]
    plan = scheduler.schedule()
    scheduler.retire(plan, device.run(plan))
    assert (scheduler.load().preemptions, scheduler.schedule()) == (1, None)
    cache.pool.release(shared + lent)
    resumed = scheduler.schedule()
    assert resumed.starts.tolist() == plan.ends.tolist()


def test_non_finite_logits_end_only_their_own_request():
    scheduler = scheduler_of()
    broken, sound = request([1], 5), request([2], 5)
    scheduler.add(broken), scheduler.add(sound)
    output = scheduler.retire(scheduler.schedule(), StepResult(np.array([NON_FINITE, 3], np.int32)))
    assert [(finish.request_id, finish.reason) for finish in output.finishes] == [(broken.id, "error")]
    assert (output.request_ids.tolist(), output.token_ids.tolist()) == ([sound.id], [3])


def test_tokens_before_a_guess_with_non_finite_logits_are_delivered():
    scheduler, device = with_device(drafter=ModelOfHead(random.Random(0), 1.0))
    scheduler.add(asked := request([1, 2], 46))
    assert [guesses_in_next_step(scheduler, device) for _ in range(2)] == [0, 0]
    result = device.run(plan := scheduler.schedule())
    result.token_ids[2], result.num_accepted[0] = NON_FINITE, 2
    output = scheduler.retire(plan, result)
    assert (output.token_ids.tolist(), output.finishes[0].reason) == (answer_to(asked)[2:4], "error")


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (request([], 1), "empty"),
        (request([VOCAB], 1), "from 0 to 11"),
        (request([1], 1, logit_bias=((VOCAB, 1.0),)), "from 0 to 11"),
        (request([1], 1, seed=-1), "seed"),
        (request([1] * CONTEXT, 1), "context of 48"),
    ],
)
def test_a_request_that_cannot_run_is_ended_with_the_cause(asked, cause):
    finish = scheduler_of().add(asked)
    assert finish.reason == "error"
    assert cause in finish.error


def test_buckets_skip_sizes_that_a_larger_one_beats_and_cut_prefills_to_fit():
    buckets = Buckets({1: 6.0, 64: 8.5, 128: 6.3, 256: 8.2, 512: 12.0, 1024: 24.0})
    assert (buckets.sizes, buckets.pad(2)) == ([1, 128, 256, 512, 1024], 128)
    assert buckets.fit(0, 130) == 130  # A second step would cost more than the padding.
    assert buckets.fit(100, 420) == 412  # The last 8 ride along with the next decodes.
    assert buckets.fit(100, 5000) == 924


def test_a_request_waits_for_blocks_that_a_slow_tier_holds_and_is_not_preempted():
    scheduler, device = with_device(num_blocks=14)
    offload = scheduler.slots.cache.add_tiers([{}])

    def run():
        while plan := scheduler.schedule():
            scheduler.retire(plan, device.run(plan))
        return scheduler.load()

    scheduler.add(request([1] * 30, 1))
    run()
    assert offload.take_jobs()
    scheduler.add(request([2] * 8, 40))
    assert run().running == 1
    offload.finish_store()
    assert (run().running, run().preemptions) == (0, 0)
