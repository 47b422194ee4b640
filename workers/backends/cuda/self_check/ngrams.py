"""Compares an n-gram table's look-up and convolution with NumPy at start, with the states that they leave.

Their sizes are arguments, so a small table and a few columns try the very cubins that will serve.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardline.models.arrays import Floats
from shardline.models.nn.cache_spec import CacheKey, CacheSpec
from shardline.models.nn.embeddings import head_columns
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.workers.backends.cpu.ngrams import dilated_conv, ngram_rows
from shardline.workers.backends.cpu.step_cache import CacheView, StepCache
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.self_check.step import BUCKET, Checks, StepTrial

HEAD_ROWS, MAX_COLUMNS = 23, 300


def check_embed_ngrams(trial: StepTrial, operation: Operation) -> None:
    serving, spec = operation.arguments
    head_rows, ids = tuple(range(HEAD_ROWS, HEAD_ROWS + len(spec.table.head_rows))), trial.plan.token_ids
    spec = replace(spec, table=replace(spec.table, head_rows=head_rows, boundary_token=int(ids[0])))
    values, own = trial.normal(sum(head_rows), serving.shape[1]), trial.shard.span(head_columns(spec.table))
    if serving.format == FP8_PER_ROW:
        table = trial.weight_of(FP8_PER_ROW, dict(zip(("data", "scale"), fp8.quantize(values), strict=True)))
    else:
        table = trial.weight(values)
    states = _TrialStates(trial, spec.tokens_key, spec.caches[0], lambda *shape: trial.random.choice(ids, shape))
    expected = np.zeros((len(ids), len(head_rows), spec.table.head_size), np.float32)
    expected[..., own.start : own.stop] = trial.host_weights[table].T[ngram_rows(states.on_host, ids, spec)]
    got = trial.run("embed_ngrams", (BUCKET, operation.result.width), table, spec)
    states.compare("n-gram look-up", got, expected.reshape(len(ids), -1))


def check_dilated_conv(trial: StepTrial, operation: Operation) -> None:
    spec, target = operation.arguments[2], trial.context.target
    room = trial.tables.shape[2] * pool_layout(trial.shard, target.settings).places[spec.conv_key].section.size
    width = min(room // replace(spec, stream_size=1).caches[1].head_size, MAX_COLUMNS)
    spec, x = replace(spec, stream_size=width), trial.normal(BUCKET, width)
    taps, states = (
        trial.normal(width, spec.table.conv_size),
        _TrialStates(trial, spec.conv_key, spec.caches[1], trial.normal),
    )
    expected = dilated_conv(states.on_host, x[: len(trial.plan.token_ids)], taps.T, spec)
    got = trial.run("dilated_conv", x.shape, trial.value(x), trial.weight(taps), spec)
    states.compare("dilated convolution", got, expected)


class _TrialStates:
    """Gives the trial a pool with random states, and NumPy the same."""

    def __init__(self, trial: StepTrial, key: CacheKey, spec: CacheSpec, random: Callable[..., Floats]) -> None:
        self._trial, self._key, self._spec = trial, key, spec
        pool = trial.context.pool = PoolMemory(
            trial.gpu, trial.shard, trial.context.target.settings, trial.tables[0].size
        )
        cells = random(pool.num_blocks, *pool.layout.places[key].section.shape[1:]).astype(np.float32)
        pool.write_cache(key, cells)
        self.on_host = self._cache_of(cells)

    def compare(self, name: str, got: Floats, expected: Floats) -> None:
        """Compares the results, and then the states."""
        self._trial.compare(name, got, expected)
        on_device = self._cache_of(self._trial.context.pool.read_cache(self._key))
        later = [entry._replace(start=entry.end) for entry in self.on_host.entries]
        left, wanted = (
            np.concatenate([each.state(self._key, entry) for entry in later]) for each in (on_device, self.on_host)
        )
        self._trial.compare(name, left, wanted, tolerance=0)

    def _cache_of(self, cells: Floats) -> StepCache:
        view = CacheView(self._spec, 0, cells.transpose(0, 3, 1, 2, 4))
        return StepCache({self._key: view}, self._trial.tables, self._trial.plan)


CHECKS: Checks = {"embed_ngrams": check_embed_ngrams, "dilated_conv": check_dilated_conv}
