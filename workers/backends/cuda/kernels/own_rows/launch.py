"""Launches the copies on either side of data-parallel attention."""

from functools import partial

from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, LaunchContext, OperationLaunch
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

LISTS = {"take_own_rows": "own_rows", "place_own_rows": "own_places"}
"""The field of the step that gives the source of each row of an operation's result."""


class RowCopy(OperationLaunch):
    name = "row copy"

    def sources(self) -> list[KernelSource]:
        return [self.target.source("own_rows/copy.cu")]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        [x], result, sources = (
            self.operation.arguments,
            self.operation.result,
            context.step.at[LISTS[self.operation.name]],
        )
        kernel = context.kernel(self.sources()[0], "copy_rows", pdl=True)
        return partial(kernel, context.stream, (self.num_tokens, 1), at(result), at(x), x.width, sources)
