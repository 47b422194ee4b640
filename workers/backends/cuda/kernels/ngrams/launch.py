"""Launches the look-up and the convolution of an n-gram table, which keep their states in the block pool."""

from collections.abc import Callable
from functools import partial

import numpy as np

from shardline.models.arrays import cdiv
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.embeddings import head_columns
from shardline.models.nn.spec import NgramSpec
from shardline.models.quantization.formats import FP8_PER_ROW, Dense
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

THREADS = 256


class NgramLookUp(OperationLaunch):
    name = "n-gram look-up"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        table, spec = operation.arguments
        if table.format not in (Dense(target.dtype), FP8_PER_ROW):
            return "it takes a table in 16 bits, or in FP8 by row"
        if (size := spec.table.head_size) % ALIGNMENT:
            return f"a head's size must be a multiple of {ALIGNMENT}, not {size}"
        return None

    def sources(self) -> list[KernelSource]:
        return [_source(self.target, self.operation.arguments[1])]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (weight, spec), step = self.operation.arguments, context.step
        table, own = spec.table, self.target.shard.span(head_columns(spec.table))
        multipliers, num_rows = np.array(table.multipliers, np.uint64), np.array(table.head_rows, np.uint64)
        constants = map(context.gpu.upload, (multipliers, np.column_stack([num_rows.cumsum() - num_rows, num_rows])))
        launch = partial(
            context.kernel(self.sources()[0], "embed_ngrams"),
            context.stream,
            (self.num_tokens, 1),
            *(at(self.operation.result), at(weight), at(weight, "scale"), *constants),
            *(len(num_rows), table.head_size, own.start, len(own), table.boundary_token, step.slots.last_sampled),
        )
        return _with_states(context, spec.tokens_key, launch)


class DilatedConv(OperationLaunch):
    name = "dilated convolution"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        return "it needs at least 2 taps" if operation.arguments[2].table.conv_size < 2 else None

    def sources(self) -> list[KernelSource]:
        return [_source(self.target, self.operation.arguments[2])]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (x, taps, spec), kernel = self.operation.arguments, context.kernel(self.sources()[0], "dilated_conv")
        grid = (self.num_tokens, cdiv(x.width, THREADS))
        launch = partial(kernel, context.stream, grid, at(self.operation.result), at(x), at(taps), x.width)
        return _with_states(context, spec.conv_key, launch)


def _source(target: Target, spec: NgramSpec) -> KernelSource:
    sizes = {"NGRAM_SIZE": len(spec.table.multipliers), "CONV_SIZE": spec.table.conv_size}
    return target.source("ngrams/ngrams.cu", **sizes, MAX_GUESSES=spec.max_guesses)


def _with_states(context: LaunchContext, key: CacheKey, launch: Callable[..., None]) -> Enqueue:
    """Gives a kernel its last arguments: the step's lists, and the states' place once there is a pool."""
    slots = context.step.slots
    lists = [context.step.at[name] for name in ("counts", "tokens", "entries", "ngram_guesses")]
    piece_size = pool_layout(context.target.shard, context.target.settings).places[key].section.size
    return lambda: launch(*lists, *context.pool.cache(key), slots.block_table(key), slots.table_width, piece_size)
