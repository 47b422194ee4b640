"""Looks guesses up in each request's own tokens, which the slots keep on the device."""

from functools import partial

from shardline.workers.backends.cuda.executor import Executor
from shardline.workers.backends.cuda.graph.launch import LaunchContext, Target
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.step.slot_state import max_guesses
from shardline.workers.step_plan import LONGEST_MATCH, SHORTEST_MATCH, StepPlan


class LookupDrafter:
    """A GpuDrafter. A plan's catch-up reaches the device with the other changes to its slots."""

    def __init__(self, context: LaunchContext) -> None:
        self._stream, at, slots = context.stream, context.step.at, context.step.slots
        self._look_up = partial(
            context.kernel(self.source(context.target), "look_up_guesses"),
            *(self._stream, (context.gpu.num_multiprocessors, 1), slots.rounds, slots.histories, slots.history_width),
            *(at["draft_counts"], at["drafting"], at["tokens"], slots.last_sampled),
        )

    @staticmethod
    def source(target: Target) -> KernelSource:
        return target.source(
            "speculation/lookup.cu",
            MAX_GUESSES=max_guesses(target.settings),
            SHORTEST_MATCH=SHORTEST_MATCH,
            LONGEST_MATCH=LONGEST_MATCH,
        )

    def capture(self) -> None:
        self.look_up = self._stream.warm_and_capture(self._look_up)

    def run(self, plan: StepPlan, forward: Executor) -> None:
        self.look_up()
