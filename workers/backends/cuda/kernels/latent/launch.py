"""Launches attention over a compressed cache. Grids are sized for a bucket, and kernels read their work on the GPU."""

import math
import struct
from functools import cache

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.rope import frequencies
from shardline.models.nn.spec import LatentSpec
from shardline.models.quantization.formats import Dense
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.kernels.latent.pages import pages_of
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

MAX_KV_RANK, MAX_ROPE_SIZE, MAX_KEY_SIZE = 512, 64, 256
COLUMNS, TOKENS_PER_BLOCK, WARPS = 64, 64, 4
"""These are as in project.cu."""
MAX_ROTATING_COLUMNS = 64
NO_BUDGET = (1 << 31) - 1


class LatentScratch:
    """Holds RoPE's tables, and the matrices that work.cuh describes. Their padding stays zero."""

    def __init__(self, context: LaunchContext) -> None:
        gpu, work, longest = context.gpu, context.step.layout.latent, context.target.settings.max_seq_len
        assert work is not None
        rows, partial_rows, self.num_blocks = work.max_tokens * work.num_heads, work.max_partial_rows, work.num_blocks
        self.frequencies = cache(lambda rope, size: gpu.upload(frequencies(rope, size, longest)))
        self.absorbed = gpu.allocate(rows * (MAX_KV_RANK + MAX_ROPE_SIZE) * ELEMENT_BYTES)
        self.mixed = gpu.allocate(rows * MAX_KV_RANK * ELEMENT_BYTES)
        self.partials = struct.pack(
            "<2Q", gpu.allocate(partial_rows * MAX_KV_RANK * ELEMENT_BYTES), gpu.allocate(partial_rows * 4)
        )


class LatentAttentionLaunch(OperationLaunch):
    """Writes the cache and absorbs `up` into the queries, attends, merges split contexts, and expands the results."""

    name = "latent attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        *_, up, spec, _ = operation.arguments
        cells = 16 if target.settings.kv_dtype == "fp8" else 8
        for name, size, multiple, most in (
            ("the latent vector", spec.kv_rank, cells, MAX_KV_RANK),
            ("the rotated part of a key", spec.rope_size, cells, MAX_ROPE_SIZE),
            ("the rest of a key", spec.head_size - spec.rope_size, 8, MAX_KEY_SIZE),
            ("a value", spec.value_size, 8, MAX_KV_RANK),
        ):
            if size % multiple or not 0 < size <= most:
                return f"the size of {name} must be a multiple of {multiple} up to {most}, not {size}"
        if spec.rope.size not in (None, spec.rope_size):
            return "it has no partial RoPE"
        if spec.indexer and spec.indexer.indexer.block_size > 1:
            return "it takes tokens that are selected one by one, not in blocks"
        return None if isinstance(up.format, Dense) else "the matrix that expands the latent vector must be 16-bit"

    @property
    def _spec(self) -> LatentSpec:
        spec: LatentSpec = self.operation.arguments[4]
        return spec

    def sources(self) -> list[KernelSource]:
        spec, target = self._spec, self.target
        shared = {
            "IS_KV_FP8": target.settings.kv_dtype == "fp8",
            "BLOCK_SIZE": target.settings.block_size,
            "NUM_HEADS": len(target.shard.heads),
            "KV_RANK": spec.kv_rank,
            "ROPE_SIZE": spec.rope_size,
        }
        sizes = {"KEY_SIZE": spec.head_size - spec.rope_size, "VALUE_SIZE": spec.value_size}
        return [
            target.source("latent/project.cu", **shared, **sizes, IS_INTERLEAVED=spec.rope.is_interleaved),
            target.source("latent/attend.cu", **shared, USES_WGMMA=target.capability == 90),
            target.source("latent/merge.cu", **shared),
        ]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        up, selected, output = at(self.operation.arguments[3]), at(self.operation.arguments[5]), self.operation.result
        spec, stream, step, scratch = self._spec, context.stream, context.step.at, context.shared(LatentScratch)
        of_project, of_attend, of_merge = self.sources()
        absorb, expand = self._bind_absorb(context, at), context.kernel(of_project, "expand", pdl=True)
        attend, merge = context.kernel(of_attend, "attend", pdl=True), context.kernel(of_merge, "merge", pdl=True)
        budget = spec.indexer.indexer.budget if spec.indexer else NO_BUDGET
        work = step["latent_bounds"], step["latent_items"], step["tokens"], selected, budget
        results, scale_log2 = (scratch.mixed, scratch.partials), spec.scale * math.log2(math.e)
        expand_grid = self._matmul_grid(scratch, spec.value_size, 6)

        def enqueue() -> None:
            absorb()
            pages = pages_of(context, CacheKey(spec.layer))
            attend(stream, (scratch.num_blocks, 1), *results, scratch.absorbed, pages, scale_log2, *work)
            merge(stream, (4 * scratch.num_blocks, 1), *results, step["latent_merge_counts"], step["latent_merges"])
            expand(stream, expand_grid, at(output), scratch.mixed, up, step["counts"])

        return enqueue

    def _bind_absorb(self, context: LaunchContext, at: Addresses) -> Enqueue:
        spec, step, scratch = self._spec, context.step.at, context.shared(LatentScratch)
        kernel = context.kernel(self.sources()[0], "absorb", pdl=True)
        columns, rows = self._matmul_grid(scratch, spec.kv_rank, 8)
        grid = (columns + min(MAX_ROTATING_COLUMNS, cdiv(self.num_tokens, rows * WARPS)), rows)
        operands = scratch.absorbed, *map(at, self.operation.arguments[:4])
        rope = scratch.frequencies(spec.rope, spec.rope_size), float(spec.rope.amplitude)
        rest = *rope, step["counts"], step["tokens"]
        return lambda: kernel(context.stream, grid, *operands, pages_of(context, CacheKey(spec.layer)), *rest)

    def _matmul_grid(self, scratch: LatentScratch, width: int, resident: int) -> tuple[int, int]:
        columns = len(self.target.shard.heads) * cdiv(width, COLUMNS)
        return columns, min(cdiv(self.num_tokens, TOKENS_PER_BLOCK), cdiv(resident * scratch.num_blocks, columns))


class LatentCacheWrite(LatentAttentionLaunch):
    """Stops once the cache is written, for tokens whose attention nobody reads."""

    name = "latent cache write"

    def sources(self) -> list[KernelSource]:
        return super().sources()[:1]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        return self._bind_absorb(context, at)
