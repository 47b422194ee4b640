"""How many guesses are made, on a simulated device with a clock of its own, on which a plain step takes about 1."""

import math
import random
from collections import deque
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.chunked_prefill import Chunker
from shardline.workers.scheduler.drafters import DraftModel, Head, Lookup
from shardline.workers.scheduler.scheduler import Scheduler
from shardline.workers.scheduler.slots import Slots
from shardline.workers.scheduler.speculator import Speculator
from shardline.workers.settings import SpeculationSettings
from shardline.workers.step_plan import StepResult
from tests.support.engine.in_process import request

PROMPT, ANSWER, CONTEXT = 200, 150, 512
BUCKETS = Buckets({1: 1.0, 16: 1.0, 128: 1.0, 512: 2.0})


def new_cache():
    return KVCacheManager(CacheGeometry([None], 16, 2 * CONTEXT), 512, 16, prefix_cache=False)


DRAFTERS = {"lookup": Lookup, "draft": lambda: DraftModel(new_cache(), CONTEXT, CONTEXT), "head": Head}


@dataclass
class Replica:
    """The costs are what guesses add to a step. The buckets know nothing of them."""

    method: str | None = None
    pass_cost: float = 0.0
    row_cost: float = 0.005
    fixed_count: int | None = None

    def __post_init__(self):
        slots = Slots(new_cache(), CONTEXT, 0)
        settings = SpeculationSettings(self.fixed_count or 7, adaptive=not self.fixed_count)
        speculator = self.method and Speculator(DRAFTERS[self.method](), slots, BUCKETS, settings, 128)
        self.scheduler = Scheduler(slots, Chunker(BUCKETS, math.inf), 2 * CONTEXT, 1, speculator)
        self.chance, self.lengths = random.Random(0), {}

    def speedup(self, *accuracies, copies_from=CONTEXT):
        return plain_seconds(len(accuracies)) / self.seconds(accuracies, copies_from)

    def seconds(self, accuracies, copies_from):
        """Answers a request for each accuracy. Its tokens are new, until they copy the prompt and every guess holds."""
        text = np.arange(CONTEXT, dtype=np.int32)
        text[copies_from:] -= copies_from
        asked = {(each := request(text[:PROMPT], ANSWER)).id: (each, accuracy) for accuracy in accuracies}
        for each, _ in asked.values():
            self.scheduler.add(each)
        in_flight, seconds = deque([self.scheduler.schedule()]), 0.0
        while in_flight:
            in_flight.extend(filter(None, [self.scheduler.schedule()]))
            plan = in_flight.popleft()
            accuracies = [asked[each][1] for each in self.scheduler.slots.request_ids[plan.slots]]
            seconds += (cost := self._cost(plan))
            stall = 5 if self.chance.random() < 0.02 else self.chance.lognormvariate(0, 0.1)
            self.scheduler.retire(plan, self._run(plan, text, accuracies, copies_from), cost * stall)
            in_flight.extend(filter(None, [] if in_flight else [self.scheduler.schedule()]))
        return seconds

    def _cost(self, plan):
        guesses, draft = len(plan.draw_slots) - len(plan.sampled), plan.draft
        passes = draft.count + (BUCKETS.cost(len(draft.catch_up.token_ids)) if draft.catch_up else 0) if draft else 0
        added = 0.15 * bool(guesses or passes) + self.row_cost * guesses + self.pass_cost * passes
        return BUCKETS.cost(len(plan.token_ids)) + added

    def _run(self, plan, text, accuracies, copies_from):
        drawn, accepted = [], []
        for entry, count in zip(plan.sampled, plan.num_draws, strict=True):
            slot, has_slack = plan.slots[entry], plan.lowest_starts[entry] < plan.starts[entry]
            first, held = self.lengths[slot] + 1 if has_slack else plan.ends[entry] - count + 1, 0
            while held + 1 < count and (first > copies_from + 1 or self.chance.random() < accuracies[entry]):
                held += 1
            drawn, accepted = [*drawn, *text[first : first + count]], [*accepted, held]
            self.lengths[slot] = first + held
        guesses = np.zeros((len(plan.draft.entries), plan.draft.count), np.int32) if plan.draft else None
        return StepResult(np.array(drawn, np.int32), None, np.array(accepted, np.int32), guesses)


@cache
def plain_seconds(num_requests):
    return Replica().seconds([0] * num_requests, CONTEXT)


@pytest.mark.parametrize(
    ("replica", "accuracies"),
    [
        (("head", 0.1), [0.0]),
        (("head", 0.3), [0.3]),
        (("draft", 1.0), [0.5]),
        (("draft", 1.0), [0.95]),
        (("head", 0.1, 0.1), [0.7] * 16),
    ],
    ids=["no guess holds", "few hold", "a dear draft", "a dear and good draft", "rows are dear"],
)
def test_guesses_that_do_not_pay_cost_little_even_in_short_answers(replica, accuracies):
    replica = Replica(*replica)
    first, *later = (replica.speedup(*accuracies) for _ in range(4))
    assert first > 0.9 and min(later) > 0.95  # A replica's first answer pays for finding out the costs.


@pytest.mark.parametrize(
    ("replica", "accuracies"),
    [(("head", 0.05), [0.85]), (("head", 0.25), [0.8]), (("draft", 0.1), [0.7]), (("head", 0.05, 0.02), [0.8] * 8)],
)
def test_the_count_comes_close_to_the_best_fixed_one(replica, accuracies):
    def speedup(**options):
        made = Replica(*replica, **options)
        return np.mean([made.speedup(*accuracies) for _ in range(3)])

    assert speedup() > 0.9 * max(speedup(fixed_count=count) for count in (1, 2, 4, 7)) > 1


def test_a_probe_finds_that_guesses_have_begun_to_hold():
    replica = Replica("draft", 0.1)
    assert 0.95 < min(replica.speedup(0.0) for _ in range(8)) < 1
    assert [replica.speedup(0.9) for _ in range(3)][-1] > 2


def test_a_request_whose_guesses_fail_leaves_the_rows_to_others():
    replica = Replica("head", 0.05, row_cost=0.1)
    replica.speedup(0.0, 1.0)
    load = replica.scheduler.load()
    assert load.accepted_tokens > 0.5 * ANSWER
    assert load.guessed_tokens - load.accepted_tokens < 0.7 * ANSWER  # One guess a step would waste a whole answer.


def test_lookup_guesses_only_once_a_text_repeats_itself():
    replica = Replica("lookup")
    assert (replica.speedup(0.0), replica.scheduler.load().guessed_tokens) == (1, 0)
    ideal = ANSWER / (50 + 100 / 8 * 1.2)
    assert replica.speedup(0.0, copies_from=PROMPT + 50) > 0.9 * ideal
