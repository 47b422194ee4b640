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
    Target,
)
from shardline.workers.backends.cuda.kernels.attention.rotation import (
    DIMENSIONS_PER_THREAD,
    Rotations,
    rotation_defines,
    rotation_refusal,
)
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.runtime.tma import BOX_ROW_BYTES, MAP_BYTES, tensor_map
from shardline.workers.backends.cuda.step.attention_work import (
    LARGEST_DECODE_ONLY_BUCKET,
    MAX_VALUE_SIZE,
    PAGE,
    PREFILL_ROWS,
    AttentionShape,
    AttentionWork,
)

HEAD_SIZES = (64, 96, 128, 256, 512)
NO_WINDOW = 1 << 30
SPARE_PREFILL_BLOCKS = 8
"""The mma kernel's grid has this many blocks beyond a bucket's full tiles, for each run's part-filled last tile."""
ROPE_THREADS = 384

CacheEnqueue = Callable[[bytes], None]
"""It is given the `struct PagedCache`, as the pool does not exist yet when a launch is bound."""


class AttentionScratch:
    """Holds the partial results of split items, the counters that tell which split ends last, and sparse masks."""

    def __init__(self, context: LaunchContext) -> None:
        floats, counters, words = [], [], []
        for shape, work in context.step.layout.attention.items():
            decodes = work.decodes_at_once
            prefill_rows = 2 * work.prefills_at_once * work.prefill_columns * PREFILL_ROWS
            floats += [
                decodes * work.item_tokens * shape.num_heads * (shape.head_size + 4),
                prefill_rows * (min(shape.head_size, MAX_VALUE_SIZE) + 8),
            ]
            counters += [decodes * work.item_tokens * work.decode_columns, prefill_rows // 16]
            words += [work.max_tokens * work.mark_words]
        sizes = floats, counters, words
        self.partials, self.arrivals, self.marks = (context.gpu.allocate(4 * max(each)) for each in sizes)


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
        if spec.indexer and (spec.window or spec.sees_ahead):
            return "sparse attention cannot have a window, or see ahead within an image"
        return rotation_refusal(spec, weights)

    def sources(self) -> list[KernelSource]:
        return list(self._sources.values())

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        binders = {
            "rope": self._bind_rope,
            "decode": self._bind_decode,
            "mark": self._bind_mark,
            "prefill": self._bind_prefill,
        }
        kernels = [binders[name](context, at, context.step.layout.attention[self._shape]) for name in self._sources]

        def enqueue() -> None:
            cache = paged_cache(context, CacheKey(self._spec.layer), self._cell_bytes)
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

    def _source(self, file: str, **defines: int) -> KernelSource:
        return self.target.source(
            file,
            IS_KV_FP8=self._is_kv_fp8,
            BLOCK_SIZE=self.target.settings.block_size,
            NUM_HEADS=self._shape.num_heads,
            NUM_KV_HEADS=self._shape.num_kv_heads,
            HEAD_SIZE=self._shape.head_size,
            **defines,
        )

    @cached_property
    def _sources(self) -> dict[str, KernelSource]:
        """The kernels that a step of this size needs, in their order."""
        (_, spec, weights, selected), source = self.operation.arguments, self._source
        rotation, is_sparse = rotation_defines(spec, weights), selected is not None
        appends = self.num_tokens == 1 and not is_sparse
        sources = {} if appends else {"rope": source("attention/rope.cu", **rotation)}
        speculates = self.target.settings.speculation is not None
        item_tokens = self._shape.item_tokens if speculates and self.num_tokens > 1 else 1
        items = {"SPECULATES": speculates, "ITEM_TOKENS": item_tokens}
        sources["decode"] = source("attention/decode.cu", IS_SPARSE=is_sparse, APPENDS=appends, **items, **rotation)
        if self.num_tokens > LARGEST_DECODE_ONLY_BUCKET:
            if is_sparse:
                sources["mark"] = self.target.source("attention/mark.cu")
            sources["prefill"] = source("attention/prefill.cu", USES_WGMMA=self._uses_wgmma, IS_SPARSE=is_sparse)
        return sources

    def _layer(self, context: LaunchContext, at: Addresses, work: AttentionWork) -> bytes:
        """Returns a `struct AttentionLayer`."""
        (qkv, spec, weights, _), result = self.operation.arguments, self.operation.result
        gates = at(qkv) + (qkv.width - result.width) * ELEMENT_BYTES if spec.is_gated else 0
        last_seen = context.step.at.get(work.field("last_seen"), 0)
        scales = context.kv_scales.get(CacheKey(spec.layer), KvScales())
        numbers = qkv.width, spec.window or NO_WINDOW, spec.scale * scales.key * math.log2(math.e), scales.value
        addresses = at(result), at(qkv), gates, at(weights.sinks), last_seen
        return struct.pack("5Q2i2f", *addresses, *numbers) + self._selection(context, at, work)

    def _selection(self, context: LaunchContext, at: Addresses, work: AttentionWork) -> bytes:
        """Returns a `struct Selection`. A position is an int32, and so takes two columns."""
        selected, marks = self.operation.arguments[3], context.shared(AttentionScratch).marks
        return struct.pack("2Q2i", at(selected), marks, selected.width // 2 if selected else 0, work.mark_words)

    def _new_tokens(self, context: LaunchContext, at: Addresses, work: AttentionWork) -> bytes:
        """Returns a `struct NewTokens`."""
        (_, spec, weights, _), fields = self.operation.arguments, context.step.at
        factors = (1 / scale for scale in context.kv_scales.get(CacheKey(spec.layer), KvScales()))
        of_step = struct.pack("2Q2f", fields["tokens"], fields.get(work.field("rope_positions"), 0), *factors)
        return context.shared(Rotations).constants(spec, weights, at) + of_step

    def _bind_rope(self, context: LaunchContext, at: Addresses, work: AttentionWork) -> CacheEnqueue:
        kernel, qkv = context.kernel(self._sources["rope"], "rotate_and_cache", pdl=True), self.operation.arguments[0]
        # While tokens are too few to fill the GPU, several blocks share a token's heads.
        width = qkv.width - self._spec.is_gated * self.operation.result.width
        is_small = self.num_tokens <= context.gpu.num_multiprocessors
        grid = (self.num_tokens, cdiv(width, ROPE_THREADS * DIMENSIONS_PER_THREAD) if is_small else 1)
        arguments = context.step.at["counts"], at(qkv), qkv.width, self._new_tokens(context, at, work)
        return partial(kernel, context.stream, grid, *arguments)

    def _bind_decode(self, context: LaunchContext, at: Addresses, work: AttentionWork) -> CacheEnqueue:
        kernel = context.kernel(self._sources["decode"], "decode_attention", pdl=True)
        scratch, grid = context.shared(AttentionScratch), (work.decode_columns, work.max_decode_items(self.num_tokens))
        count, items = (context.step.at[work.field(name)] for name in ("num_decode_items", "decode_items"))
        structs = self._layer(context, at, work), self._new_tokens(context, at, work)
        indexer = self._shape.indexer
        budget = struct.pack("2i", *((indexer.budget // indexer.block_size, indexer.block_size) if indexer else (0, 1)))
        arguments = count, items, scratch.partials, scratch.arrivals, *structs
        return lambda cache: kernel(context.stream, grid, *arguments, cache, budget)

    def _bind_mark(self, context: LaunchContext, at: Addresses, work: AttentionWork) -> CacheEnqueue:
        kernel, fields = context.kernel(self._sources["mark"], "mark_selected", pdl=True), context.step.at
        arguments = fields["counts"], fields["tokens"], self._selection(context, at, work)
        return lambda _: kernel(context.stream, (self.num_tokens, 1), *arguments)

    def _bind_prefill(self, context: LaunchContext, at: Addresses, work: AttentionWork) -> CacheEnqueue:
        kernel = context.kernel(self._sources["prefill"], "prefill_attention", pdl=self._uses_wgmma)
        layer = self._layer(context, at, work)
        items = (context.step.at[work.field(name)] for name in ("num_prefill_items", "prefill_items"))
        scratch, stream = context.shared(AttentionScratch), context.stream
        packed = struct.pack("4Q", *items, scratch.partials, scratch.arrivals)
        if self._uses_wgmma:
            grid = (context.gpu.num_multiprocessors, 1)
            return lambda cache: kernel(stream, grid, layer, cache, packed, *self._cache_matrix(context))
        num_items = max(work.prefill_tiles(self.num_tokens), work.prefills_at_once)
        grid = (work.prefill_columns, num_items + SPARE_PREFILL_BLOCKS)
        return lambda cache: kernel(stream, grid, layer, cache, packed)

    def _cache_matrix(self, context: LaunchContext) -> tuple[bytes, int]:
        """Returns the cache as TMA sees it, with a row for each token and head, and the rows from block to block."""
        cells, block_stride = context.pool.cache(CacheKey(self._spec.layer))
        rows_per_block, rest = divmod(block_stride, self._spec.head_size * self._cell_bytes)
        if rest or self._spec.head_size * self._cell_bytes < BOX_ROW_BYTES:
            return bytes(MAP_BYTES), 0
        shape = context.pool.num_blocks * rows_per_block, self._spec.head_size
        return tensor_map(cells, shape, PAGE, self._cell_bytes), rows_per_block


class PagedCacheWrite(PagedAttentionLaunch):
    """Only writes the cache, for tokens whose attention nobody reads."""

    name = "paged cache write"

    @cached_property
    def _sources(self) -> dict[str, KernelSource]:
        _, spec, weights, _ = self.operation.arguments
        return {"rope": self._source("attention/rope.cu", **rotation_defines(spec, weights))}


def paged_cache(context: LaunchContext, key: CacheKey, cell_bytes: int) -> bytes:
    """Returns a `struct PagedCache`."""
    (cells, block_stride), slots = context.pool.cache(key), context.step.slots
    return struct.pack("2QIi", cells, slots.block_table(key), block_stride // cell_bytes, slots.table_width)
