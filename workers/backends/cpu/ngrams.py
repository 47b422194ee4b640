"""Looks up each token's n-grams, and smooths the result over the tokens before, in NumPy."""

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints
from shardline.models.layer_configs import NgramTable
from shardline.models.nn.spec import NgramSpec
from shardline.workers.backends.cpu.activations import silu
from shardline.workers.backends.cpu.recurrent import convolve
from shardline.workers.backends.cpu.step_cache import StepCache


def ngram_rows(cache: StepCache, token_ids: Ints, spec: NgramSpec) -> NDArray[np.int64]:
    """Returns [tokens, heads] rows of the table. The state is the last few ids, which float32 holds exactly."""
    rows = np.empty((len(token_ids), len(spec.table.head_rows)), np.int64)
    for entry in cache.entries:
        [before] = cache.state(spec.tokens_key, entry).astype(np.int64)
        if not entry.start:
            before[:] = spec.table.boundary_token
        ids = np.concatenate([before, token_ids[entry.rows]], dtype=np.int64)
        rows[entry.rows] = _hash(ids, spec.table)
        cache.store_state(spec.tokens_key, entry, ids[None, -len(before) :].astype(np.float32))
    return rows


def dilated_conv(cache: StepCache, x: Floats, taps: Floats, spec: NgramSpec) -> Floats:
    output = np.empty_like(x)
    for entry in cache.entries:
        tail = cache.state(spec.conv_key, entry).reshape(-1, x.shape[1])
        output[entry.rows], tail = convolve(tail, x[entry.rows], taps, dilation=len(spec.table.multipliers))
        cache.store_state(spec.conv_key, entry, tail.reshape(1, -1))
    return silu(output)


def _hash(ids: NDArray[np.int64], table: NgramTable) -> NDArray[np.int64]:
    """Returns the rows of each whole n-gram in `ids`."""
    size, head_rows = len(table.multipliers), np.array(table.head_rows)
    backwards = np.lib.stride_tricks.sliding_window_view(ids, size)[:, ::-1].copy()
    earlier = backwards[:, 1:]
    earlier[np.logical_or.accumulate(earlier == table.boundary_token, axis=1)] = table.boundary_token
    hashes = np.bitwise_xor.accumulate(backwards * table.multipliers, axis=1)[:, 1:]
    rows: NDArray[np.int64] = hashes.repeat(len(head_rows) // (size - 1), axis=1) % head_rows
    rows += np.cumsum(head_rows) - head_rows
    return rows
