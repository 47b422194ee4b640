"""Launches the choice of tokens for sparse attention.

The result is not a matrix of floats. A token's row holds int32 positions in rising order, and then -1 to its end.
"""

import struct
from functools import cache

import numpy as np

from shardline.models.nn.rope import frequencies
from shardline.models.nn.spec import IndexerSpec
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
from shardline.workers.backends.cuda.step.indexer_work import padded_heads, tokens_per_job
from shardline.workers.media.rope_runs import MAX_RUNS

MAX_HEAD_SIZE = 256


class IndexerScratch:
    """Holds RoPE's tables, and the scores of one pass."""

    def __init__(self, context: LaunchContext) -> None:
        gpu, work, longest = context.gpu, context.step.layout.indexer, context.target.settings.max_seq_len
        assert work is not None
        self.work, self.scores = work, gpu.allocate(work.tokens_per_pass * work.max_keys * 4)
        self.frequencies = cache(lambda rope: gpu.upload(frequencies(rope, work.indexer.head_size, longest)))
        self.axes = cache(lambda rope: gpu.upload(np.array(rope.axes, np.int32)) if rope.axes else 0)


class IndexerLaunch(OperationLaunch):
    """Writes the cache and rotates the queries in place. Then it scores and chooses, for one pass after another."""

    name = "indexer"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        spec: IndexerSpec = operation.arguments[-1]
        indexer, rope_size, block_size = spec.indexer, _rope_size(spec), target.settings.block_size
        if indexer.head_size % 8 or indexer.head_size > MAX_HEAD_SIZE:
            return f"the head size must be a multiple of 8 up to {MAX_HEAD_SIZE}, not {indexer.head_size}"
        if not tokens_per_job(indexer):
            return f"{indexer.num_heads} heads of {indexer.head_size} do not fit in shared memory"
        if indexer.budget < indexer.block_size:
            return f"a budget of {indexer.budget} holds no block of {indexer.block_size} tokens"
        if operation.name == "select_tokens":
            return None if indexer.block_size == 1 else "it averages the keys of a block only if it norms them too"
        if block_size % indexer.block_size:
            return f"kv_cache.block_size must be a multiple of {indexer.block_size}, not {block_size}"
        if spec.rope.is_interleaved or rope_size % 16:
            return f"RoPE must turn a multiple of 16 dimensions, in two halves, and it turns {rope_size}"
        return None

    def sources(self) -> list[KernelSource]:
        return [self._source(name) for name in ("cache", "score", "top_k")]

    def _source(self, name: str) -> KernelSource:
        spec: IndexerSpec = self.operation.arguments[-1]
        indexer, settings = spec.indexer, self.target.settings
        defines = {
            "IS_KV_FP8": settings.kv_dtype == "fp8",
            "BLOCK_SIZE": settings.block_size,
            "NUM_HEADS": indexer.num_heads,
            "HEAD_SIZE": indexer.head_size,
            "ROPE_SIZE": _rope_size(spec),
            "IS_INTERLEAVED": spec.rope.is_interleaved,
            "HAS_AXES": bool(spec.rope.axes),
            "MAX_RUNS": MAX_RUNS,
            "KEY_TOKENS": indexer.block_size,
            "AVERAGES_KEYS": self.operation.name == "select_blocks",
            "PADDED_HEADS": padded_heads(indexer),
            "TOKENS_PER_ITEM": tokens_per_job(indexer),
        }
        return self.target.source(f"indexer/{name}.cu", **defines)

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        if self.operation.name == "select_blocks":
            (queries, _, key_scale, eps, spec), head_weights = self.operation.arguments, None
        else:
            (queries, _, head_weights, spec), key_scale, eps = self.operation.arguments, None, 0.0
        stream, step, scratch = context.stream, context.step.at, context.shared(IndexerScratch)
        write_cache = self._bind_cache_write(context, at)
        score, top_k = (context.kernel(self._source(name), name, pdl=True) for name in ("score", "top_k"))
        work, result, tokens = scratch.work, self.operation.result, (step["counts"], step["tokens"])
        *rope, axes = _rotation(context, spec)
        averaging = struct.pack("<2Q2f", at(key_scale), *rope, eps) + axes
        lists = at(result), result.width // 2, spec.indexer.budget // spec.indexer.block_size

        def enqueue() -> None:
            write_cache()
            pages = pages_of(context, spec.key)
            for number, first_row in enumerate(range(0, self.num_tokens, work.tokens_per_pass)):
                scores = scratch.scores, first_row, work.max_keys
                items = step["indexer_bounds"] + 4 * number * (work.num_blocks + 1), step["indexer_items"]
                score(stream, (work.num_blocks, 1), *scores, at(queries), at(head_weights), pages, averaging, *items)
                top_k(stream, (min(work.tokens_per_pass, self.num_tokens - first_row), 1), *lists, *scores, *tokens)

        return enqueue

    def _bind_cache_write(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (queries, key, *_, spec), step = self.operation.arguments, context.step.at
        kernel, grid = context.kernel(self._source("cache"), "cache_key", pdl=True), (self.num_tokens, 1)
        rest = *_rotation(context, spec), step["counts"], step["tokens"]
        return lambda: kernel(context.stream, grid, at(queries), at(key), pages_of(context, spec.key), *rest)


class IndexerCacheWrite(IndexerLaunch):
    """Only writes the cache, for tokens whose attention nobody reads."""

    name = "indexer cache write"

    def sources(self) -> list[KernelSource]:
        return [self._source("cache")]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        return self._bind_cache_write(context, at)


def _rotation(context: LaunchContext, spec: IndexerSpec) -> tuple[int, float, bytes]:
    """Returns the address of RoPE's frequencies, its amplitude, and a `struct Axes`."""
    scratch = context.shared(IndexerScratch)
    axes = struct.pack("<2Q", context.step.slots.rope_runs, scratch.axes(spec.rope))
    return scratch.frequencies(spec.rope), float(spec.rope.amplitude), axes


def _rope_size(spec: IndexerSpec) -> int:
    return 2 * len(frequencies(spec.rope, spec.indexer.head_size))
