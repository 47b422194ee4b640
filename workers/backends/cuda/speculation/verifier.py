"""Resolves a speculating step before its forward pass, and accepts its guesses after its sampling.

Each is a graph of its own, which serves every size of step. So the step's other graphs are those of a plain step, and
a plain step pays nothing.
"""

from functools import partial

from shardline.models.arrays import cdiv
from shardline.workers.backends.cuda.graph.launch import LaunchContext, Target
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.speculation.positions import pack_positions
from shardline.workers.backends.cuda.step.slot_state import max_guesses
from shardline.workers.step_plan import MAX_STOP_IDS

THREADS = 128


class Verifier:
    def __init__(self, context: LaunchContext) -> None:
        step, source = context.step, self.source(context.target)
        self._stream, at, slots, num_slots = context.stream, step.at, step.slots, step.layout.num_slots
        self._resolve = partial(
            context.kernel(source, "resolve"),
            *(self._stream, (cdiv(num_slots * (1 + max_guesses(context.target.settings)), THREADS), 1)),
            *(pack_positions(step.layout, at), at["entries"], at["sampled_rows"]),
            *(at["counts"], at["verifications"], slots.last_sampled, slots.rounds),
        )
        self._accept = partial(
            context.kernel(source, "accept"),
            *(self._stream, (cdiv(num_slots, THREADS), 1)),
            *(slots.rounds, slots.last_sampled, slots.penalty_state, at["drafting"]),
            *(at[name] for name in ("counts", "draft_counts", "entries", "verifications", "tokens")),
            *(step.sampled_ids, slots.samplings, slots.stop_ids),
        )

    @staticmethod
    def source(target: Target) -> KernelSource:
        limits = {"MAX_GUESSES": max_guesses(target.settings), "MAX_STOP_IDS": MAX_STOP_IDS}
        return target.shaped_source("speculation/verify.cu", **limits)

    def capture(self) -> None:
        self.resolve = self._stream.warm_and_capture(self._resolve)
        self.accept = self._stream.warm_and_capture(self._accept)
