"""Launches a decoder's attention. Grids are sized for a bucket, and the kernels read their work from the device."""

import math
import struct
from collections.abc import Callable
from functools import cached_property, partial

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import AttentionSpec
from shardline.models.quantization.kv_scales import KvScales
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Rows,
    Target,
)
from shardline.workers.backends.cuda.kernels.attention.rotation import (
    DIMENSIONS_PER_THREAD,
    Rotations,
    rotation_defines,
    rotation_refusal,
)
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.runtime.tma import MAP_BYTES, tensor_map
from shardline.workers.backends.cuda.step import attention_work
from shardline.workers.backends.cuda.step.attention_work import (
    LARGEST_DECODE_ONLY_BUCKET,
    MAX_VALUE_SIZE,
    PAGE,
    AttentionShape,
    AttentionWork,
)

HEAD_SIZES = (64, 96, 128, 256, 512)
NO_WINDOW = 1 << 30
SPARE_PREFILL_BLOCKS = 8
"""The mma kernel's grid has this many blocks beyond a bucket's full tiles, for each run's part-filled last tile."""
ROPE_THREADS = 384
TUNING = {"LAZY": 1}
NEIGHBOURS = 1
USES_TMA = True

CacheEnqueue = Callable[[bytes], None]
"""It is given the `struct PagedCache`, as the pool does not exist yet when a launch is bound."""


class AttentionScratch:
    """Holds the partial results of split items, and the counters by which the last split finds that it is the last."""

    def __init__(self, context: LaunchContext) -> None:
        floats, counters = [], []
        for shape, work in context.step.layout.attention.items():
            decodes = 2 * work.decodes_at_once
            prefill_rows = 2 * work.prefills_at_once * work.prefill_columns * attention_work.PREFILL_ROWS
            floats += [
                decodes * shape.num_heads * (shape.head_size + 4),
                prefill_rows * (min(shape.head_size, MAX_VALUE_SIZE) + 8),
            ]
            counters += [decodes * work.decode_columns, prefill_rows // 16]
        self.partials, self.arrivals = context.gpu.allocate(4 * max(floats)), context.gpu.allocate(4 * max(counters))


class PagedAttentionLaunch(OperationLaunch):
    """Norms and rotates the heads, writes the cache, and runs the decode kernel and then the prefill kernel."""

    name = "paged attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.shard.config.task != "generate":
            return "it is for decoders"
        (_, spec, weights, _), block_size = operation.arguments, target.settings.block_size
        if spec.head_size not in HEAD_SIZES:
            return f"the head size must be one of {HEAD_SIZES}, not {spec.head_size}"
        if block_size % PAGE:
            return f"kv_cache.block_size must be a multiple of {PAGE}, not {block_size}"
        if spec.indexer and spec.window:
            return "sparse attention cannot have a window"
        return rotation_refusal(spec, weights)

    def sources(self) -> list[KernelSource]:
        _, spec, weights, selected = self.operation.arguments
        source = partial(
            self.target.source,
            IS_KV_FP8=self._is_kv_fp8,
            BLOCK_SIZE=self.target.settings.block_size,
            NUM_HEADS=self._shape.num_heads,
            NUM_KV_HEADS=self._shape.num_kv_heads,
            HEAD_SIZE=spec.head_size,
        )
        sources = [
            source("attention/rope.cu", **rotation_defines(spec, weights)),
            source("attention/decode.cu", IS_SPARSE=selected is not None),
        ]
        if self.num_tokens > LARGEST_DECODE_ONLY_BUCKET:
            sources.append(
                source(
                    "attention/prefill.cu", USES_WGMMA=self._uses_wgmma, ITEM_ROWS=attention_work.PREFILL_ROWS, **TUNING
                )
            )
        return sources

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        key, slots = CacheKey(self._spec.layer), context.step.slots
        scales = context.kv_scales.get(key, KvScales())
        layer, work = self._layer(at, scales), context.step.layout.attention[self._shape]
        kernels = [self._bind_rope(context, at, scales), self._bind_decode(context, at, layer, work)]
        if self.num_tokens > LARGEST_DECODE_ONLY_BUCKET:
            kernels.append(self._bind_prefill(context, layer, work))

        def enqueue() -> None:
            cells, block_stride = context.pool.cache(key)
            cache = struct.pack(
                "2QIi", cells, slots.block_table(key), block_stride // self._cell_bytes, slots.table_width
            )
            for kernel in kernels:
                kernel(cache)

        return enqueue

    @property
    def _spec(self) -> AttentionSpec:
        spec: AttentionSpec = self.operation.arguments[1]
        return spec

    @cached_property
    def _shape(self) -> AttentionShape:
        return AttentionShape.of(self.target.shard, self._spec)

    @property
    def _is_kv_fp8(self) -> bool:
        return self.target.settings.kv_dtype == "fp8"

    @property
    def _cell_bytes(self) -> int:
        return 1 if self._is_kv_fp8 else ELEMENT_BYTES

    @property
    def _uses_wgmma(self) -> bool:
        return self.target.capability == 90 and self._spec.head_size % 64 == 0

    def _layer(self, at: Addresses, scales: KvScales) -> bytes:
        """Returns a `struct AttentionLayer`."""
        (qkv, spec, weights, _), result = self.operation.arguments, self.operation.result
        gates = at(qkv) + (qkv.width - result.width) * ELEMENT_BYTES if spec.is_gated else 0
        numbers = qkv.width, spec.window or NO_WINDOW, spec.scale * scales.key * math.log2(math.e), scales.value
        return struct.pack("4Q2i2f", at(result), at(qkv), gates, at(weights.sinks), *numbers)

    def _bind_rope(self, context: LaunchContext, at: Addresses, scales: KvScales) -> CacheEnqueue:
        (qkv, spec, weights, _), step = self.operation.arguments, context.step
        kernel = context.kernel(self.sources()[0], "rotate_and_cache", pdl=True)
        # While tokens are too few to fill the GPU, several blocks share a token's heads.
        width = qkv.width - spec.is_gated * self.operation.result.width
        is_small = self.num_tokens <= context.gpu.num_multiprocessors
        grid = (self.num_tokens, cdiv(width, ROPE_THREADS * DIMENSIONS_PER_THREAD) if is_small else 1)
        constants = context.shared(Rotations).constants(spec, weights, at)
        arguments = at(qkv), qkv.width, constants, 1 / scales.key, 1 / scales.value
        return lambda cache: kernel(context.stream, grid, *arguments, cache, step.at["counts"], step.at["tokens"])

    def _bind_decode(self, context: LaunchContext, at: Addresses, layer: bytes, work: AttentionWork) -> CacheEnqueue:
        kernel, scratch = (
            context.kernel(self.sources()[1], "decode_attention", pdl=True),
            context.shared(AttentionScratch),
        )
        grid, selected = (work.decode_columns, work.max_decode_items(self.num_tokens)), self.operation.arguments[3]
        items = (context.step.at[work.field(name)] for name in ("num_decode_items", "decode_items"))
        positions_per_row = selected.width // 2 if selected else 0
        arguments = *items, scratch.partials, scratch.arrivals, at(selected), positions_per_row
        return lambda cache: kernel(context.stream, grid, layer, cache, *arguments)

    def _bind_prefill(self, context: LaunchContext, layer: bytes, work: AttentionWork) -> CacheEnqueue:
        kernel = context.kernel(self.sources()[2], "prefill_attention", pdl=self._uses_wgmma)
        items = (context.step.at[work.field(name)] for name in ("num_prefill_items", "prefill_items"))
        scratch, stream = context.shared(AttentionScratch), context.stream
        packed = struct.pack("4Q", *items, scratch.partials, scratch.arrivals)
        if self._uses_wgmma:
            size = attention_work.PREFILL_ROWS // 128
            grid, cluster = (context.gpu.num_multiprocessors, 1), (size, 1) if size > 1 else None
            return lambda cache: kernel(
                stream, grid, layer, cache, packed, *self._cache_matrix(context), NEIGHBOURS, cluster=cluster
            )
        grid = (
            work.prefill_columns,
            max(work.prefill_tiles(self.num_tokens), work.prefills_at_once) + SPARE_PREFILL_BLOCKS,
        )
        return lambda cache: kernel(stream, grid, layer, cache, packed)

    def _cache_matrix(self, context: LaunchContext) -> tuple[bytes, int]:
        """Returns the cache as TMA sees it, with a row for each token and head, and the rows from block to block."""
        cells, block_stride = context.pool.cache(CacheKey(self._spec.layer))
        rows_per_block, rest = divmod(block_stride, self._spec.head_size * self._cell_bytes)
        if rest or not USES_TMA or self._spec.head_size * self._cell_bytes < 128:
            return bytes(MAP_BYTES), 0
        shape = context.pool.num_blocks * rows_per_block, self._spec.head_size
        return tensor_map(cells, shape, PAGE, self._cell_bytes), rows_per_block


ROWS: Rows = {"attention": (PagedAttentionLaunch,)}
