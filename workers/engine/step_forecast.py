"""Says how long the plan of the next step can wait, so that requests that arrive meanwhile are part of it.

A plan that comes late leaves the device idle, so the forecast of the running step errs on the short side.
"""

from collections import deque

from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.step_plan import StepPlan

REMEMBERED_STEPS = 4
REMEMBERED_LAUNCHES = 8
LEAD_LAUNCHES, LEAD_SHARE = 2, 0.1
"""Planning begins ahead of a step's end by this many times what it usually takes, and by this share of the step."""


class StepForecast:
    """A step takes what its bucket was timed at, and more for the head and for the context that it reads.

    That excess is learnt from steps of plain decodes, since any other step with the same context takes longer.
    """

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._excesses: deque[tuple[float, int]] = deque(maxlen=REMEMBERED_STEPS)
        """The seconds that the latest steps of decodes took beyond their bucket's, each with its tokens of context."""
        self._launch_seconds = 0.0

    def spare_seconds(self, plan: StepPlan) -> float:
        """Returns how long after this step's start the host must begin to plan the next."""
        context = plan.num_context_tokens
        excess = min((min(seconds, seconds * context / then) for seconds, then in self._excesses), default=0.0)
        seconds = self._buckets.cost(plan.bucket) + excess
        return (1 - LEAD_SHARE) * seconds - LEAD_LAUNCHES * self._launch_seconds

    def note_launch(self, seconds: float) -> None:
        """Takes note of the time from the planned end of a wait to the launch of the next step."""
        self._launch_seconds += (seconds - self._launch_seconds) / REMEMBERED_LAUNCHES

    def note_step(self, plan: StepPlan, seconds: float) -> None:
        if plan.is_one_token_each and not plan.speculates:
            self._excesses.append((seconds - self._buckets.cost(plan.bucket), plan.num_context_tokens))
