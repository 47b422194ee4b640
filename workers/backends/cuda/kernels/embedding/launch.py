"""Launches the kernels that copy rows for a decoder's step."""

from functools import partial

from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

FILE = "embedding/rows.cu"


class TableLookUp(OperationLaunch):
    """Gives each token the row of its id or its position."""

    name = "look-up"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.shard.config.task != "generate":
            return "it is for decoders"
        width = operation.result.width
        return f"a table's width must be a multiple of {ALIGNMENT}, not {width}" if width % ALIGNMENT else None

    def sources(self) -> list[KernelSource]:
        return [self.target.source(FILE)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (table, *_), result, step = self.operation.arguments, self.operation.result, context.step
        kernel = context.kernel(self.sources()[0], self.operation.name)
        launch = partial(kernel, context.stream, (self.num_tokens, 1), at(result), at(table), result.width)
        tokens, own = (step.at["counts"], step.at["tokens"]), self.target.shard.vocabulary
        if self.operation.name == "embed":
            return partial(launch, own.start, len(own), *tokens, step.slots.last_sampled)
        return partial(launch, *tokens)


def gather_head_rows(context: LaunchContext, num_rows: int, gathered: Address, whole: Address, width: int) -> Enqueue:
    """Binds a copy of the rows of a step that need logits."""
    kernel, at = context.kernel(context.target.source(FILE), "gather_head_rows", pdl=True), context.step.at
    return partial(kernel, context.stream, (num_rows, 1), gathered, whole, width, at["counts"], at["head_rows"])
