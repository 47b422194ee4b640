"""Compares paged attention with NumPy at start."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints, cdiv, round_up, runs
from shardline.models.layer_configs import Indexer
from shardline.models.nn.cache_spec import CacheKey, PagedSpec
from shardline.models.nn.ops import AttentionWeights
from shardline.models.nn.spec import AttentionSpec
from shardline.models.quantization.kv_scales import KvScales
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.step_cache import CacheView, StepCache
from shardline.workers.backends.cuda.graph.ir import Operation, Value
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.self_check.bounds import send_with_bounds
from shardline.workers.backends.cuda.self_check.step import Checks, StepTrial
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.attention_work import PAGE, AttentionShape
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.kv_cache.dtype import to_kv_dtype
from shardline.workers.step_plan import MediaPlan, StepPlan

ENTRIES = ((0, 1), (37, 1), (1100, 1), (0, 140), (90, 9), (1050, 3))
"""Each is a start and a length. There are decodes and runs, with contexts that are split and others that are not."""
FP8_ENTRIES = (*ENTRIES[:-1], (4150, 3))
"""Deep in a prompt, queries are rounded for an FP8 product."""
ONE_TOKEN = (3, 1)
"""Such a step may have a kernel of its own. In a context this short, a fault in the new key or value shows."""
GUESSES = ((0, 2), (37, 1), (60, 16), (1050, 7), (130, 4))
EXCESS = (900, 3, 20, 70, 0)
"""Under speculation each start is listed as this much more than it is. So the first entry has splits that are empty."""
BUCKET, MAX_CONTEXT = 192, 4224
WINDOW = BUDGET = 72
"""The entries have tokens within a window or an indexer's budget of this size, and past it."""
KV_SCALES = KvScales(0.5, 1.5)
DISTINCT_TOKENS = 211
"""A made-up history repeats itself after this many tokens, since random numbers take long to draw."""


class AttentionCase(NamedTuple):
    arguments: tuple[Any, ...]
    """Those of the operation. It changes its input, so they serve for one run."""
    expected: Floats
    expected_cache: NDArray[Any]


class AttentionTrial(Trial):
    """Makes up steps for one layer. Every cell that the kernels must not read holds NaN, as does the padding."""

    def __init__(self, context: LaunchContext, spec: AttentionSpec, has_norms: bool, has_sinks: bool) -> None:
        super().__init__(context)
        self.spec, self.shape, self.key = spec, AttentionShape.of(self.shard, spec), CacheKey(spec.layer)
        query_scale, key_scale = (self.weight(self.normal(spec.head_size)) for _ in range(2))
        self.weights = AttentionWeights(
            cast(Any, query_scale if has_norms else None),
            cast(Any, key_scale if has_norms and not spec.shares_kv else None),
            cast(Any, self.weight(self.normal(self.shape.num_heads, spread=3.0)) if has_sinks else None),
        )
        self._step, self._settings = GpuStep(context.stream, context.step), context.target.settings

    def qkv(self, num_tokens: int) -> Floats:
        spec, shape = self.spec, self.shape
        num_heads = shape.num_heads * (1 + spec.is_gated) + (0 if spec.shares_kv else 2 * shape.num_kv_heads)
        return self.normal(num_tokens, num_heads * spec.head_size)

    def begin(
        self,
        entries: Sequence[tuple[int, int]],
        bucket: int,
        qkv: Floats | None = None,
        first_block: int = 0,
        excess: Sequence[int] | int = 0,
    ) -> AttentionCase:
        """Puts a step and its cache on the device. The blocks are scattered, from `first_block` on."""
        (starts, lengths), beyond = np.array(entries, np.int32).T, np.array(excess, np.int32)
        counts = cdiv(starts + beyond + lengths, self._settings.block_size)
        slots = np.arange(len(entries), dtype=np.int32)
        places, blocks = (np.repeat(slots, counts), runs(0 * counts, counts)), self.random.permutation(counts.sum())
        table = np.zeros((len(entries), counts.max()), np.int32)
        table[places] = blocks
        self.context.pool = pool = PoolMemory(self.gpu, self.shard, self._settings, first_block + len(blocks))
        groups = np.full_like(blocks, pool.layout.places[self.key].section.group)
        new_blocks = np.stack([groups, *places, first_block + blocks], axis=1).astype(np.int32)
        token_ids = np.zeros(lengths.sum(), np.int32)
        plan = StepPlan(slots, starts, lengths, token_ids, slots, bucket, admissions=(), new_blocks=new_blocks)
        plan = replace(plan, media=self._pictures(starts, lengths))
        send_with_bounds(self.context, self._step, plan, beyond)

        cache, (address, block_stride) = self._history(plan, table, len(blocks)), pool.cache(self.key)
        spaced = np.zeros((len(cache), block_stride // cache.itemsize), cache.dtype)
        spaced[:, : cache[0].size] = cache.reshape(len(cache), -1)
        used = (len(cache) - 1) * spaced.shape[1] + cache[0].size
        self.gpu.write(address + first_block * block_stride, spaced.ravel()[:used])

        qkv = self.qkv(lengths.sum()) if qkv is None else qkv
        selected = self._selected(runs(starts, lengths), self.shape.indexer) if self.shape.indexer else None
        expected = self._by_numpy(plan, table, cache, qkv, selected)
        padded = self.value(np.pad(qkv, ((0, bucket - len(qkv)), (0, 0)), constant_values=np.nan))
        lists = None if selected is None else self._value_of_bytes(selected)
        return AttentionCase((padded, self.spec, self.weights, lists), expected, cache)

    def _pictures(self, starts: Ints, lengths: Ints) -> MediaPlan:
        """All but the first and last eighth of each entry is one picture."""
        positions, margins = runs(starts, lengths), lengths // 8
        firsts, lasts = (np.repeat(each, lengths) for each in (starts + margins, starts + lengths - 1 - margins))
        last_seen = np.where(positions < firsts, positions, np.maximum(positions, lasts))
        axes = self.random.integers(0, 1000, (len(positions), 3), np.int32) if self.shape.has_axes else None
        return MediaPlan((), np.zeros_like(positions), axes, last_seen)

    def _history(self, plan: StepPlan, table: Ints, num_blocks: int) -> NDArray[Any]:
        """Returns [blocks, planes, heads, tokens, size]. With shared KV, the step's own tokens are there too."""
        (_, num_kv_heads, size, window, *_), block_size = self.shape, self._settings.block_size
        firsts = np.maximum(plan.starts + 1 - window, 0) & -PAGE if window else 0 * plan.starts
        counts = (plan.ends if self.spec.shares_kv else plan.starts) - firsts
        slots, positions = np.repeat(plan.slots, counts), runs(firsts, counts)
        tokens = to_kv_dtype(self.normal(DISTINCT_TOKENS, 2, num_kv_heads, size), self.context.pool.kv_dtype)
        cache = np.full((num_blocks, 2, num_kv_heads, block_size, size), np.nan, tokens.dtype)
        picks = self.random.integers(0, DISTINCT_TOKENS, len(slots))
        cache[table[slots, positions // block_size], :, :, positions % block_size] = tokens[picks]
        return cache

    def _selected(self, positions: Ints, indexer: Indexer) -> Ints:
        """Returns a random choice of blocks for each token, as an indexer lists them."""
        size = indexer.block_size
        selected = np.full((len(positions), round_up(indexer.budget + size - 1, 4)), -1, np.int32)
        for row, end in zip(selected, (positions + 1).tolist(), strict=True):
            blocks = np.sort(self.random.permutation(end // size)[: indexer.budget // size])
            seen = [*(blocks[:, None] * size + np.arange(size)).flat, *range(end - end % size, end)]
            row[: len(seen)] = seen
        return selected

    def _value_of_bytes(self, selected: Ints) -> Value:
        value = Value(len(self.tensors), 2 * selected.shape[1])
        self.tensors[value] = {"data": self.gpu.upload(selected)}
        return value

    def _by_numpy(self, plan: StepPlan, table: Ints, cache: NDArray[Any], qkv: Floats, selected: Ints | None) -> Floats:
        """It also appends to the cache."""
        kept = PagedSpec(self.spec.num_kv_heads, self.spec.head_size, self.spec.window)
        views = {self.key: CacheView(kept, 0, cache.transpose(0, 3, 1, 2, 4))}
        step_cache = StepCache(views, table[None], plan, self.context.kv_scales)
        paged = PagedAttention(self.shard, step_cache, self._settings.max_seq_len, plan.media)
        ops = NumpyOps(self.host_weights, self.shard, plan.token_ids, {}, paged, cast(Any, None))
        return self.reference(ops, qkv, selected)

    def reference(self, ops: NumpyOps, qkv: Floats, selected: Ints | None) -> Floats:
        return ops.attention(qkv, self.spec, self.weights, None if selected is None else selected.astype(np.float32))


def check_attention(step: StepTrial, operation: Operation) -> None:
    settings, trial = step.context.target.settings, _trial_of(step, operation, max_guesses=1)
    _check_step(trial, FP8_ENTRIES if settings.kv_dtype == "fp8" else ENTRIES, BUCKET)
    _check_step(trial, [ONE_TOKEN], 1, EXCESS[0] if settings.speculation else 0)
    if settings.speculation:
        trial = _trial_of(step, operation, max_guesses=max(length for _, length in GUESSES) - 1)
        _check_step(trial, GUESSES, BUCKET, EXCESS)


def _check_step(
    trial: AttentionTrial, entries: Sequence[tuple[int, int]], bucket: int, excess: Sequence[int] | int = 0
) -> None:
    arguments, expected, _ = trial.begin(entries, bucket, excess=excess)
    got = trial.run("attention", (bucket, expected.shape[1]), *arguments)
    trial.compare("sliding-window attention" if trial.spec.window else "attention", got, expected)


def _trial_of(step: StepTrial, operation: Operation, max_guesses: int) -> AttentionTrial:
    """Returns a trial of the one layer, with a window and a budget that the made-up contexts go past.

    Under speculation, `max_guesses` decides which entries are decodes. It changes no kernel.
    """
    (_, spec, weights, _), config = operation.arguments, step.shard.config
    indexer = config.indexer and replace(config.indexer, budget=round_up(BUDGET, config.indexer.block_size))
    config = replace(config, window=config.window and replace(config.window, size=WINDOW), indexer=indexer)
    spec = replace(spec, window=spec.window and WINDOW, indexer=spec.indexer and replace(spec.indexer, indexer=indexer))
    shard = replace(step.shard, config=config, layers=range(spec.layer, spec.layer + 1))
    settings = replace(step.context.target.settings, max_running=len(ENTRIES), max_seq_len=MAX_CONTEXT)
    if settings.speculation:
        settings = replace(settings, speculation=replace(settings.speculation, max_tokens=max_guesses))
    context, spec = step.context.on(step.gpu, shard, settings), replace(spec, scale=spec.head_size**-0.5)
    context.kv_scales = {CacheKey(spec.layer): KV_SCALES} if settings.kv_dtype == "fp8" else {}
    return AttentionTrial(context, spec, bool(weights.query_scale), bool(weights.sinks))


CHECKS: Checks = {"attention": check_attention}
