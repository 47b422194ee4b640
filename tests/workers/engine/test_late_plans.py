"""When the next step is planned, against a device and a clock that the test moves."""

from dataclasses import replace
from itertools import islice
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from shardline.models.sharding import Layout
from shardline.workers.engine import step_executor
from shardline.workers.engine.step_executor import StepExecutor
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.step_plan import StepPlan

BUCKETS = Buckets({8: 0.005, 4096: 0.090})
PLANNING_SECONDS = 0.0004


def plan_of(context, length=1):
    zero, bucket = np.zeros(1, np.int32), BUCKETS.pad(length)
    return StepPlan(zero, zero + context, zero + length, zero.repeat(length), zero, bucket, (), zero[:0])


def usual_seconds(plan):
    return BUCKETS.cost(plan.bucket) + 0.0005 + 5e-8 * int(plan.ends[0]) * min(len(plan.token_ids), 30)


class Device:
    """Stands in for the runner and for the clock."""

    steps_in_flight = 2

    def __init__(self, seconds_of):
        self.now = self.free_at = 0.0
        self._seconds_of = seconds_of

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def forward(self, plan):
        self.free_at = max(self.free_at, self.now) + self._seconds_of(plan)

    def sample(self, plan, masks):
        end = self.free_at
        return SimpleNamespace(is_done=lambda: self.now >= end, result=lambda: self.sleep(max(end - self.now, 0)))


@pytest.fixture
def leads_of(monkeypatch):
    """Yields how long before the device needs it each step is launched, from the second on."""

    def leads(plans, seconds_of=usual_seconds, pp=1):
        monkeypatch.setattr(step_executor, "time", device := Device(seconds_of))
        group = Mock(mapping=Layout(pp=pp).ranks()[0])
        executor = StepExecutor(device, group, BUCKETS)
        for plan in plans:
            executor.wait_to_plan()
            device.sleep(PLANNING_SECONDS)
            if executor:
                yield device.free_at - device.now
            executor.forward(plan)
            executor.sample(plan, None)
            if executor.is_full:
                executor.finish_oldest()

    return leads


@pytest.mark.parametrize("context", [100, 400_000])
def test_a_step_of_decodes_is_nearly_over_when_the_next_is_planned(leads_of, context):
    plan = plan_of(context)
    leads = np.array(list(islice(leads_of([plan] * 40), 20, None)))
    assert ((leads > 0) & (leads < 0.2 * usual_seconds(plan))).all()


def test_the_device_never_waits_when_a_short_step_follows_long_ones(leads_of):
    plans = [plan_of(400_000)] * 30 + [plan_of(100)] * 5 + [plan_of(90_000, 4096)] * 8 + [plan_of(94_000)] * 5
    assert min(leads_of(plans)) > 0


def test_buckets_that_were_timed_too_long_leave_the_device_idle_for_only_a_few_steps(leads_of):
    leads = np.array(list(leads_of([plan_of(100)] * 100, lambda _: 0.003)))
    assert leads[0] < 0 and (leads[5:] > 0).all()


def test_a_long_step_that_ends_far_earlier_than_forecast_is_soon_noticed(leads_of):
    assert min(leads_of([plan_of(0, 4096)] * 10, lambda _: 0.021)) > -0.006


def test_what_guesses_add_to_a_step_is_not_expected_of_a_plain_one(leads_of):
    plans = [replace(plan_of(100), draft=Mock())] * 30 + [plan_of(100)] * 3
    assert min(leads_of(plans, lambda plan: usual_seconds(plan) + 0.004 * plan.speculates)) > 0


def test_a_large_plan_has_reached_the_other_ranks_before_their_leader_sleeps(monkeypatch):
    monkeypatch.setattr(step_executor, "time", device := Device(usual_seconds))
    flushed_at = []
    group = Mock(mapping=Layout(tp=2).ranks()[0], flush=lambda: flushed_at.append(device.now))
    executor, plan = StepExecutor(device, group, BUCKETS), plan_of(0, 4096)
    executor.forward(plan)
    executor.sample(plan, None)
    executor.wait_to_plan()
    assert flushed_at == [0.0] and device.now > 0


def test_a_host_that_was_held_up_until_both_steps_had_ended_does_not_sleep(monkeypatch):
    monkeypatch.setattr(step_executor, "time", device := Device(usual_seconds))
    executor = StepExecutor(device, Mock(mapping=Layout().ranks()[0]), BUCKETS)
    for plan in [plan_of(100)] * 2:
        executor.forward(plan)
        executor.sample(plan, None)
    device.now = 1.0
    executor.finish_oldest()
    executor.wait_to_plan()
    assert device.now == 1.0


def test_a_pipeline_plans_at_once(leads_of):
    assert next(leads_of([plan_of(100)] * 2, pp=2)) == pytest.approx(usual_seconds(plan_of(100)) - PLANNING_SECONDS)
