"""Runs each step on all ranks of a replica: rank 0 leads, and the others follow its plans."""

from collections import deque

from shardline.workers.group import Channel, Group, wait_until
from shardline.workers.plan import StepPlan
from shardline.workers.requests import Ints
from shardline.workers.runner import Runner, Step


def _reporter(group: Group) -> int:
    """The rank whose sampled ids count: the first of the last stage."""
    return group.mapping.layout.size - group.mapping.layout.tp


class Pipeline:
    """Rank 0's queue of steps in flight."""

    def __init__(self, runner: Runner, group: Group) -> None:
        self._runner, self._group = runner, group
        self._steps: deque[tuple[StepPlan, Step]] = deque()

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_full(self) -> bool:
        return len(self._steps) >= self._runner.steps_in_flight

    def launch(self, plan: StepPlan) -> None:
        self._tell_followers(plan)
        self._steps.append((plan, self._runner.launch(plan)))

    def finish_oldest(self) -> tuple[StepPlan, Ints]:
        plan, step = self._steps.popleft()
        if reporter := _reporter(self._group):
            sampled_ids = self._group.take(reporter, Channel.RESULT)
            step.result()
            return plan, sampled_ids
        # A large plan moves only while its sender calls MPI, so it must be out before this rank waits on the device.
        self._group.flush()
        return plan, step.result()

    def dismiss_followers(self) -> None:
        while self._steps:
            self.finish_oldest()
        self._tell_followers(None)
        self._group.flush()

    def _tell_followers(self, plan: StepPlan | None) -> None:
        for rank in range(1, self._group.mapping.layout.size):
            self._group.post(plan, rank, Channel.PLAN)


def follow(runner: Runner, group: Group) -> None:
    """The loop of every rank but the first, until rank 0 dismisses it."""
    steps: deque[Step] = deque()

    def has_result() -> bool:
        return bool(steps) and steps[0].is_done()

    def has_plan() -> bool:
        return len(steps) < runner.steps_in_flight and group.has_message(0, Channel.PLAN)

    while True:
        wait_until(lambda: has_result() or has_plan())
        if has_result():
            sampled_ids = steps.popleft().result()
            if group.mapping.rank == _reporter(group):
                group.post(sampled_ids, 0, Channel.RESULT)
        elif (plan := group.take(0, Channel.PLAN)) is None:
            return
        else:
            steps.append(runner.launch(plan))
