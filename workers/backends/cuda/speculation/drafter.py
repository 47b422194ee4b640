"""The seam between a runner and whatever makes its guesses."""

from typing import Protocol

from shardline.workers.backends.cuda.executor import Executor
from shardline.workers.step_plan import StepPlan


class GpuDrafter(Protocol):
    """It runs on every rank of the last stage, and all of them must come to the same guesses."""

    def capture(self) -> None:
        """Captures its graphs, once the KV pool exists."""

    def run(self, plan: StepPlan, forward: Executor) -> None:
        """Queues a plan's drafting, which leaves valid ids in the `guesses` of each drafting slot's `Round`.

        It follows the accepting, so the step's ids and positions are exact and its `drafting` list is filled. `forward`
        has run the step.
        """
