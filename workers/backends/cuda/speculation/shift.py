"""Makes a step that has sampled the input of a draft head, whose position p reads the token at p + 1."""

from functools import partial
from itertools import cycle

import numpy as np

from shardline.workers.backends.cuda.graph.launch import Enqueue, LaunchContext, Target
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.step.buffers import steps_in_flight
from shardline.workers.speculation.passes import next_token_ids
from shardline.workers.step_plan import StepPlan

ADDRESS_BYTES = 8


class TokenShift:
    def __init__(self, context: LaunchContext) -> None:
        self._context, self._kernel = context, context.kernel(self.source(context.target), "shift_tokens")
        record = np.dtype([("features", np.uint64), ("next_ids", np.int32, (context.step.layout.max_tokens,))])
        self._inputs, count = context.gpu.allocate(record.itemsize), steps_in_flight(context.target.settings)
        self._records = cycle([context.gpu.pinned(1, record) for _ in range(count)])

    @staticmethod
    def source(target: Target) -> KernelSource:
        return target.source("speculation/shift.cu")

    def send(self, plan: StepPlan, features: Address) -> None:
        """`features` is where the step has left the model's."""
        record, ids = next(self._records), next_token_ids(plan, ~np.arange(len(plan.draw_slots), dtype=np.int32))
        record["features"], record["next_ids"][0, : len(ids)] = features, ids
        self._context.stream.copy(self._inputs, record.ctypes.data, ADDRESS_BYTES + ids.nbytes)

    def bind(self, bucket: int, features: Address, width: int) -> Enqueue:
        """Binds the kernel that shifts the ids in the step's own record, and copies the features to `features`."""
        step, sent = self._context.step, (self._inputs, self._inputs + ADDRESS_BYTES)
        arguments = step.at["tokens"], features, width, step.at["counts"], *sent, step.sampled_ids
        return partial(self._kernel, self._context.stream, (bucket, 1), *arguments)
