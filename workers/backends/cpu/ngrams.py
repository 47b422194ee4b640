"""Looks up each token's n-grams, and smooths the result over the tokens before, in NumPy."""

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints
from shardline.models.layer_configs import NgramTable
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import NgramSpec
from shardline.workers.backends.cpu.activations import silu
from shardline.workers.backends.cpu.guesses import exchange_guesses
from shardline.workers.backends.cpu.recurrent import convolve
from shardline.workers.backends.cpu.step_cache import StepCache, StepEntry


def ngram_rows(cache: StepCache, token_ids: Ints, spec: NgramSpec) -> NDArray[np.int64]:
    """Returns [tokens, heads] rows of the table. The state is the last few ids, which float32 holds exactly."""
    rows = np.empty((len(token_ids), len(spec.table.head_rows)), np.int64)
    for entry in cache.entries:
        own = token_ids[entry.rows, None].astype(np.float32)
        ids = _after_earlier(cache, spec.tokens_key, entry, own, spec, blank=spec.table.boundary_token)
        rows[entry.rows] = _hash(ids[:, 0].astype(np.int64), spec.table)
    return rows


def dilated_conv(cache: StepCache, x: Floats, taps: Floats, spec: NgramSpec) -> Floats:
    output = np.empty_like(x)
    for entry in cache.entries:
        rows = _after_earlier(cache, spec.conv_key, entry, x[entry.rows], spec, blank=0)
        output[entry.rows] = convolve(rows, taps, dilation=len(spec.table.multipliers))
    return silu(output)


def _after_earlier(
    cache: StepCache, key: CacheKey, entry: StepEntry, own: Floats, spec: NgramSpec, blank: int
) -> Floats:
    """Returns an entry's own rows after the earlier ones that its state keeps, and moves the state on.

    The rows before a request's first token are `blank`.
    """
    state = cache.state(key, entry).reshape(-1, own.shape[1])
    count = len(state) - spec.guess_rows
    earlier, waiting, held_until = np.split(state, [count, count + spec.max_guesses])
    if not entry.start:
        earlier[:] = blank
    rows = np.concatenate([earlier, exchange_guesses(entry, own, waiting, held_until), own])
    rows = rows[-count - len(own) :]
    earlier[:] = rows[len(own) - entry.num_guesses :][:count]
    cache.store_state(key, entry, state.reshape(1, -1))
    return rows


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
