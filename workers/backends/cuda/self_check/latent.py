"""Compares latent attention and the indexers with NumPy at start."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.nn.cache_spec import CacheKey, PagedSpec
from shardline.models.nn.spec import IndexerSpec, LatentSpec, layer_spec
from shardline.workers.backends.cpu import indexers
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.step_cache import CacheView, StepCache
from shardline.workers.backends.cuda.graph.ir import Operation, Value
from shardline.workers.backends.cuda.graph.trace import selection_width
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.self_check.bounds import send_with_bounds
from shardline.workers.backends.cuda.self_check.step import Checks, StepTrial
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.kv_cache.dtype import to_kv_dtype
from shardline.workers.media.rope_runs import ALL_TEXT, rope_positions
from shardline.workers.step_plan import MediaPlan, StepPlan

BUDGET = 72
"""The step has tokens within this budget, and past it. The kernels take the budget as an argument."""
EXCESS = (70, 50, 0, 0, 9)
"""Each start is listed as this much more than it is. So some tiles are empty, and a token seems past the budget."""
SELECTION_TOLERANCE = 0.01


class LatentTrial:
    """Tries the kernels on a step that the device already has. Each method returns its result, and then NumPy's.

    Every cell that holds no token, and every row of padding, holds NaN.
    """

    def __init__(self, trial: Trial, plan: StepPlan, table: Ints) -> None:
        """`table` is [slots, blocks], for every cache group."""
        self._trial, self._plan, self._table = trial, plan, table
        self.pool = PoolMemory(trial.gpu, trial.shard, trial.context.target.settings, int(table.max()) + 1)
        trial.context.pool = self.pool

    def attention(self, spec: LatentSpec) -> tuple[Floats, Floats]:
        trial, num_heads, numpy = self._trial, len(self._trial.shard.heads), self._fill_cache(CacheKey(spec.layer))
        inputs, values = self._inputs(num_heads * spec.head_size, spec.kv_rank, spec.rope_size)
        up_rows = num_heads * (spec.head_size - spec.rope_size + spec.value_size)
        up = trial.normal(up_rows, spec.kv_rank, spread=spec.kv_rank**-0.5)
        selected, on_device = (
            self._random_selection(numpy.cache.positions, spec.indexer) if spec.indexer else (None, None)
        )
        expected = numpy.latent(inputs[0], inputs[1], inputs[2], up.T, spec, selected)
        shape = self._plan.bucket, expected.shape[1]
        return trial.run("latent_attention", shape, *values, trial.weight(up), spec, on_device)[
            : len(expected)
        ], expected

    def selection(self, spec: IndexerSpec, eps: float | None) -> tuple[Floats, Floats]:
        """With `eps` it selects blocks. The results are the chosen positions' scores, since near ties may differ."""
        trial, indexer, numpy = self._trial, spec.indexer, self._fill_cache(spec.key)
        (queries, key, weights), values = self._inputs(
            indexer.num_heads * indexer.head_size, indexer.head_size, indexer.num_heads
        )
        if eps is None:
            name, arguments = "select_tokens", list[object](values)
            scores = indexers.score_tokens(numpy, queries, key, weights, spec)
        else:
            scale = trial.weight(trial.normal(indexer.head_size))
            name, arguments = "select_blocks", [*values[:2], scale, eps]
            scores = indexers.score_blocks(numpy, queries, key, partial(_norm, trial.host_weights[scale], eps), spec)
        result = trial.value(np.ones((self._plan.bucket, selection_width(spec))))
        trial.bind(Operation(name, (*arguments, spec), result), self._plan.bucket)()
        self.selected = got = trial.gpu.read(trial.tensors[result]["data"], (len(key), result.width // 2), np.int32)

        best = indexers.select(numpy.cache, scores, indexer).astype(np.int32)
        best = np.pad(best, ((0, 0), (0, got.shape[1] - best.shape[1])), constant_values=-1)
        is_listed = np.arange(got.shape[1]) < np.sum(best >= 0, axis=1, keepdims=True)
        is_sound = np.where(is_listed, np.diff(got, prepend=-1) > 0, got == -1) & (
            got <= numpy.cache.positions[:, None]
        )
        scores_of = partial(_sorted_scores, numpy.cache, scores, indexer.block_size)
        return np.where(is_sound, scores_of(np.where(is_sound, got, -1)), np.nan), scores_of(best)

    def _fill_cache(self, key: CacheKey) -> PagedAttention:
        """Gives every request a random past, and returns NumPy's attention over a copy of it."""
        trial, plan, (_, _, _, block_size, size) = self._trial, self._plan, self.pool.layout.places[key].section.shape
        self.cells = np.full((self.pool.num_blocks, 1, 1, block_size, size), np.nan, self.pool.kv_dtype)
        view = CacheView(PagedSpec(1, size, planes=1), 0, self.cells.transpose(0, 3, 1, 2, 4))
        cache = StepCache({key: view}, self._table[None], plan)
        for entry in cache.entries:
            indices, offsets = np.divmod(np.arange(entry.start), block_size)
            past = to_kv_dtype(trial.normal(entry.start, size), self.pool.kv_dtype)
            self.cells[self._table[entry.slot, indices], 0, 0, offsets] = past
        self.pool.write_cache(key, self.cells)
        runs = {each.slot: each.rope_runs for each in plan.admissions}
        on_axes = [rope_positions(runs.get(each.slot, ALL_TEXT), cache.positions[each.rows]) for each in cache.entries]
        media = MediaPlan((), cache.positions, np.concatenate(on_axes), None)
        return PagedAttention(trial.shard, cache, trial.context.target.settings.max_seq_len, media, runs)

    def _inputs(self, *widths: int) -> tuple[list[Floats], list[Value]]:
        inputs = [self._trial.normal(len(self._plan.token_ids), width) for width in widths]
        padding = (0, self._plan.bucket - len(self._plan.token_ids)), (0, 0)
        return inputs, [self._trial.value(np.pad(each, padding, constant_values=np.nan)) for each in inputs]

    def _random_selection(self, positions: Ints, spec: IndexerSpec) -> tuple[Floats, Value]:
        lists = np.full((len(positions), selection_width(spec) // 2), -1, np.int32)
        for row, seen in zip(lists, positions + 1, strict=True):
            chosen = np.sort(self._trial.random.permutation(seen)[: spec.indexer.budget])
            row[: len(chosen)] = chosen
        return lists.astype(np.float32), self._trial.value(lists.view(self._trial.element))


def _norm(scale: Floats, eps: float, x: Floats) -> Floats:
    return cast(Floats, x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + eps) * scale)


def _sorted_scores(cache: StepCache, scores: indexers.Scores, block_size: int, selected: Ints) -> Floats:
    """Padding scores 0. The positions after the last whole block have no scores, so they count as the best."""
    result = np.zeros(selected.shape, np.float32)
    for entry, own in zip(cache.entries, scores, strict=True):
        keys, num_whole = selected[entry.rows] // block_size, (cache.positions[entry.rows, None] + 1) // block_size
        chosen = np.take_along_axis(np.pad(own, ((0, 0), (0, 1))), keys, axis=1)
        result[entry.rows] = np.sort(np.where(keys < num_whole, chosen, np.abs(own).max(initial=1)))
    return result


def _with_small_budget(trial: StepTrial) -> tuple[LatentTrial, Any]:
    """Returns a trial for the rank's first layer that has attention, and that layer's spec.

    The rank keeps its heads, and attends for all of the step's requests.
    """
    shard, config = trial.shard, trial.shard.config
    if config.indexer:
        config = replace(config, indexer=replace(config.indexer, budget=max(BUDGET, config.indexer.block_size)))
    mixers: dict[int, Any] = {layer: layer_spec(config, layer).mixer for layer in shard.layers}
    layer = next(layer for layer, mixer in mixers.items() if hasattr(mixer, "indexer"))
    mapping = replace(shard.mapping, layout=replace(shard.mapping.layout, data_parallel_attention=False))
    shard = replace(shard, config=config, mapping=mapping, layers=range(layer, layer + 1))
    own = StepTrial(trial.context.on(trial.gpu, shard, trial.context.target.settings))
    send_with_bounds(own.context, own.step, own.plan, np.array(EXCESS, np.int32))
    return LatentTrial(own, own.plan, own.tables[0]), mixers[layer]


def check_latent_attention(trial: StepTrial, operation: Operation) -> None:
    own, spec = _with_small_budget(trial)
    trial.compare("latent attention", *own.attention(spec))


def check_selection(trial: StepTrial, operation: Operation) -> None:
    own, spec = _with_small_budget(trial)
    eps = operation.arguments[3] if operation.name == "select_blocks" else None
    trial.compare("indexer", *own.selection(spec.indexer, eps), tolerance=SELECTION_TOLERANCE)


CHECKS: Checks = {
    "latent_attention": check_latent_attention,
    "select_tokens": check_selection,
    "select_blocks": check_selection,
}
