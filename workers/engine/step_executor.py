"""Runs each step on all ranks of a replica: rank 0 leads, and the others follow its plans."""

import time
from collections import deque
from collections.abc import Callable

from shardline.models.arrays import Masks
from shardline.workers.backends.runner import Runner, Step
from shardline.workers.distributed.mpi_group import Channel, MpiGroup, wait_until
from shardline.workers.distributed.rank_jobs import JobFollower, NumberedJob
from shardline.workers.engine.step_forecast import StepForecast
from shardline.workers.kv_transfer.transceiver import Transceiver
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.step_plan import StepPlan, StepResult

RankCommand = Callable[[Transceiver], None]
"""Something that every rank does between the same two steps."""
LONGEST_SLEEP_SECONDS = 0.005
"""A forecast that is far too long, as when the device was shared while its buckets were timed, costs at most this."""


def _last_stage(group: MpiGroup) -> range:
    """Returns the ranks of the last stage. They all sample the same ids, and the first reports them."""
    layout = group.mapping.layout
    return range(layout.size - layout.tp, layout.size)


class StepExecutor:
    """Rank 0's queue of steps in flight."""

    def __init__(self, runner: Runner, group: MpiGroup, buckets: Buckets) -> None:
        self._runner, self._group, self._forecast = runner, group, StepForecast(buckets)
        self._planned_from: float | None = None
        """When the plan that is being made was due to be begun, if it was put off."""
        self._steps: deque[tuple[StepPlan, Step]] = deque()
        self._began = 0.0
        """When the oldest step had its turn: at its launch, or when the one before it finished."""
        self.is_single_stage = group.mapping.layout.pp == 1

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_full(self) -> bool:
        return len(self._steps) >= self._runner.steps_in_flight

    def wait_to_plan(self) -> None:
        """Sleeps until the running step is about to end. With several stages, the first has room for a step now."""
        self._planned_from = None
        if not self._steps or not self.is_single_stage:
            return
        self._group.flush()  # A large plan or mask would not move while this rank sleeps.
        (plan, step), now = self._steps[0], time.perf_counter()
        due = max(self._began + self._forecast.spare_seconds(plan), now)
        while not (has_ended := step.is_done()) and (left := due - time.perf_counter()) > 0:
            time.sleep(min(left, LONGEST_SLEEP_SECONDS))
        # A wait that outlasted the step counts as part of a slow launch, so the next steps are planned earlier.
        self._planned_from = now if has_ended else due

    def forward(self, plan: StepPlan) -> None:
        """Launches the first half of a step. `sample` comes next, though older steps may be finished in between."""
        if not self._steps:
            self._began = time.perf_counter()
        self._tell_followers(plan)
        self._runner.forward(plan)
        if self._planned_from is not None:
            self._forecast.note_launch(time.perf_counter() - self._planned_from)

    def sample(self, plan: StepPlan, masks: Masks | None) -> None:
        if masks is not None:
            for rank in filter(None, _last_stage(self._group)):
                self._group.post(masks, rank, Channel.MASKS)
        self._steps.append((plan, self._runner.sample(plan, masks)))

    def finish_oldest(self) -> tuple[StepPlan, StepResult, float]:
        """Returns the oldest step with its result, and the seconds that it added, on the device or on the host."""
        plan, step = self._steps.popleft()
        result, began = self._wait_for(step), self._began
        self._began = time.perf_counter()
        self._forecast.note_step(plan, self._began - began)
        return plan, result, self._began - began

    def send_command(self, command: RankCommand) -> None:
        self._tell_followers(command)
        self._group.flush()

    def dismiss_followers(self) -> None:
        while self._steps:
            self.finish_oldest()
        self._tell_followers(None)
        self._group.flush()

    def _wait_for(self, step: Step) -> StepResult:
        if reporter := _last_stage(self._group)[0]:
            result: StepResult = self._group.take(reporter, Channel.RESULT)
            step.result()
            return result
        # A large plan moves only while its sender calls MPI, so it must be out before this rank waits on the device.
        self._group.flush()
        if not self._steps:  # The device idles once it is done, and waking from a blocking wait is slow.
            wait_until(step.is_done)
        return step.result()

    def _tell_followers(self, message: StepPlan | RankCommand | None) -> None:
        for rank in range(1, self._group.mapping.layout.size):
            self._group.post(message, rank, Channel.PLAN)


def follow(runner: Runner, group: MpiGroup, transceiver: Transceiver, jobs: JobFollower) -> None:
    """The loop of every rank but the first, until rank 0 dismisses it."""
    steps: deque[Step] = deque()

    def has_result() -> bool:
        return bool(steps) and steps[0].is_done()

    def has_message() -> bool:
        return len(steps) < runner.steps_in_flight and group.has_message(0, Channel.PLAN)

    def has_work() -> bool:
        jobs.report()
        return has_result() or has_message()

    while True:
        wait_until(has_work)
        if has_result():
            result = steps.popleft().result()
            if group.mapping.rank == _last_stage(group)[0]:
                group.post(result, 0, Channel.RESULT)
            continue
        match group.take(0, Channel.PLAN):
            case None:
                return
            case StepPlan() as plan:
                runner.forward(plan)
                needs_masks = len(plan.masked) and group.mapping.is_last_stage
                steps.append(runner.sample(plan, group.take(0, Channel.MASKS) if needs_masks else None))
            case NumberedJob() as job:
                jobs.start(job)
            case command:
                command(transceiver)
