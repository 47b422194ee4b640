"""A higher class goes first in the queue and in each step, and takes what it needs from a lower one."""

from collections import Counter, deque
from dataclasses import replace

import numpy as np
import pytest

from shardline.workers.step_plan import StepResult
from tests.workers.scheduler.test_fairness import PENALTY, call, run, scheduler_of


def at(priority, requests):
    return [replace(each, priority=priority) for each in requests]


def running(scheduler):
    return Counter(each.request.priority for each in scheduler.slots.sequences.values())


def overlapped_steps(scheduler):
    """Keeps two steps in flight, as an engine on a GPU does. Yields the ids that get a token from each."""
    in_flight = deque()
    while True:
        if plan := scheduler.schedule():
            in_flight.append(plan)
        if len(in_flight) == 2 or not plan:
            oldest = in_flight.popleft()
            yield scheduler.retire(oldest, StepResult(np.ones_like(oldest.sampled))).request_ids.tolist()


# By what the flood uses up: the scheduler, the flood, the urgent request's prompt, and the sampling of both.
FLOODS = {
    "slots": ({}, (500, 4, 1000), 100, {}),
    "blocks": ({"num_blocks": 100, "step_tokens": 1024}, (500, 16, 1000), 900, {}),
    "penalty rows": ({"penalty_rows": 8}, (500, 4, 1000), 100, PENALTY),
    "the step, with short prompts": ({}, (2000, 200, 1), 250, {}),
    "the step, with long prompts": ({}, (200, 2000, 1), 250, {}),
}


@pytest.mark.parametrize("used_up", FLOODS)
def test_in_a_flood_an_urgent_prompt_waits_only_for_the_step_in_flight(used_up):
    options, flood, length, sampling = FLOODS[used_up]
    scheduler = scheduler_of(**options)
    for each in at(1, call(None, *flood, **sampling)):
        scheduler.add(each)
    steps = overlapped_steps(scheduler)
    for pause in range(10, 20):
        for _ in range(pause):
            next(steps)
        [urgent] = call(None, 1, length, 1, **sampling)
        scheduler.add(urgent)
        assert urgent.id in next(steps) + next(steps)


def test_the_queue_is_served_by_class_and_then_by_arrival():
    requests = [each for priority in (3, -2, 0, 3, -2) for each in at(priority, call(None, 1, 16, 1))]
    finished = run(scheduler_of(step_tokens=16), requests, 5)
    assert finished == [requests[index].id for index in (1, 4, 2, 0, 3)]


def test_a_lower_class_gets_only_what_is_left_of_a_step():
    scheduler = scheduler_of()
    run(scheduler, at(1, call(None, 1, 2000, 1)), 1)
    for each in [*call(None, 1, 300, 1), *call(None, 1, 100, 1)]:
        scheduler.add(each)
    assert [scheduler.schedule().lengths.tolist() for _ in range(3)] == [[156, 100], [144], [256]]


def test_only_as_many_are_preempted_as_make_room_and_from_the_lowest_class():
    scheduler = scheduler_of()
    run(scheduler, at(2, call(None, 2, 4, 1000)), 1)
    run(scheduler, at(1, call(None, 62, 4, 1000)), 3)
    run(scheduler, call(None, 3, 4, 1000), 5)
    assert (running(scheduler), scheduler.load().preemptions) == ({0: 3, 1: 61}, 3)


def test_when_blocks_run_out_the_lower_class_gives_way_though_it_is_older():
    scheduler = scheduler_of(num_blocks=6)
    run(scheduler, at(1, call(None, 1, 16, 70)), 1)
    run(scheduler, call(None, 1, 16, 70), 45)
    assert running(scheduler) == {0: 1}


def test_a_penalty_row_is_taken_from_a_lower_class_while_others_of_it_wait_for_slots():
    scheduler = scheduler_of(penalty_rows=1)
    run(scheduler, at(1, call(None, 1, 4, 1000, **PENALTY) + call(None, 100, 4, 1000)), 3)
    [urgent] = call(None, 1, 4, 1, **PENALTY)
    assert run(scheduler, [urgent], 1) == [urgent.id]
    assert scheduler.load().preemptions == 1


def test_calls_share_fairly_within_their_class_and_take_nothing_from_a_higher_one():
    scheduler = scheduler_of()
    run(scheduler, call(0, 40, 4, 1000), 5)
    for call_id in (1, 2):
        run(scheduler, at(1, call(call_id, 100, 4, 1000)), 10)
    assert Counter(each.request.call_id for each in scheduler.slots.sequences.values()) == {0: 40, 1: 12, 2: 12}
