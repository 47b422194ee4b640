"""Launches a decoder's attention. Grids are sized for a bucket, and the kernels read their work from the device."""

import math
from functools import cache, partial

from shardline.models.arrays import cdiv
from shardline.models.nn.rope import frequencies
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Rows,
    Target,
)
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.step.inputs import LARGEST_DECODE_ONLY_BUCKET

HEAD_SIZES = (64, 96, 128, 256)
PAGE = 16
SPARE_PREFILL_BLOCKS = 8
"""The mma kernel's grid has this many blocks beyond a bucket's full tiles, for each run's part-filled last tile."""
NORMED_HEADS_PER_BLOCK = 32


class AttentionScratch:
    """Holds RoPE's tables, and the partial results of the decodes whose context is split between blocks."""

    def __init__(self, context: LaunchContext) -> None:
        gpu, shard, layout = context.gpu, context.target.shard, context.step.layout
        head_size = shard.config.head_size
        self.frequencies = cache(lambda rope: gpu.upload(frequencies(rope, head_size)))
        # Only a context longer than one span is split, so there are fewer than twice the target of split items.
        self.partials = gpu.allocate(2 * layout.target_splits * len(shard.heads) * (head_size + 4) * 4)
        self.arrivals = gpu.allocate(2 * layout.target_splits * layout.decode_columns * 4)


class PagedAttentionLaunch(OperationLaunch):
    """Rotates the queries in place, writes the cache, and runs the decode kernel and then the prefill kernel."""

    name = "paged attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        config, block_size = target.shard.config, target.settings.block_size
        if config.task != "generate":
            return "it is for decoders"
        if config.head_size not in HEAD_SIZES:
            return f"the head size must be one of {HEAD_SIZES}, not {config.head_size}"
        return f"kv_cache.block_size must be a multiple of {PAGE}, not {block_size}" if block_size % PAGE else None

    @property
    def _uses_wgmma(self) -> bool:
        return self.target.capability == 90 and self.target.shard.config.head_size == 128

    def sources(self) -> list[KernelSource]:
        source, with_window = self.target.shaped_source, bool(self.operation.arguments[1].window)
        sources = [source("attention/rope.cu"), source("attention/decode.cu", WITH_WINDOW=with_window)]
        if self.num_tokens > LARGEST_DECODE_ONLY_BUCKET:
            sources.append(source("attention/prefill.cu", WITH_WINDOW=with_window, USES_WGMMA=self._uses_wgmma))
        return sources

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (value, spec, *_), stream, step, bucket = (
            self.operation.arguments,
            context.stream,
            context.step,
            self.num_tokens,
        )
        output, qkv, scratch = at(self.operation.result), at(value), context.shared(AttentionScratch)
        of_rope, of_decode, *of_prefill = self.sources()
        rope = context.kernel(of_rope, "rotate_and_cache", pdl=True)
        decode = context.kernel(of_decode, "decode_attention", pdl=True)
        prefill = context.kernel(of_prefill[0], "prefill_attention", pdl=self._uses_wgmma) if of_prefill else None
        decode_grid = (step.layout.decode_columns, step.layout.max_decode_items(bucket))
        prefill_grid = (len(self.target.shard.kv_heads), step.layout.prefill_tiles(bucket) + SPARE_PREFILL_BLOCKS)
        if self._uses_wgmma:
            prefill_grid = (context.gpu.num_multiprocessors, 1)
        angles, counts, window = scratch.frequencies(spec.rope), step.at["counts"], [spec.window] if spec.window else []
        table = (step.slots.block_table(spec.layer), step.slots.table_width)

        def enqueue() -> None:
            cache = context.pool.layer(spec.layer)
            rope(stream, (bucket, 1), qkv, cache, angles, counts, step.at["tokens"], *table)
            shared = (output, qkv, cache, spec.scale * math.log2(math.e), counts)
            decode(
                stream,
                decode_grid,
                *shared,
                step.at["decode_items"],
                *table,
                scratch.partials,
                scratch.arrivals,
                *window,
            )
            if prefill:
                prefill(stream, prefill_grid, *shared, step.at["prefill_items"], *table, *window)

        return enqueue


class QkNorm(OperationLaunch):
    name = "head norm"

    def sources(self) -> list[KernelSource]:
        return [self.target.shaped_source("attention/qk_norm.cu")]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        *operands, eps = self.operation.arguments[:4]
        result, kernel = self.operation.result, context.kernel(self.sources()[0], "qk_norm", pdl=True)
        grid = (self.num_tokens, cdiv(result.width // self.target.shard.config.head_size, NORMED_HEADS_PER_BLOCK))
        return partial(kernel, context.stream, grid, at(result), *map(at, operands), eps)


ROWS: Rows = {"qk_norm": (QkNorm,), "attention": (PagedAttentionLaunch,)}
