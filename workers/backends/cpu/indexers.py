"""Chooses the tokens that sparse attention sees, in NumPy.

A choice is [tokens, positions], padded with -1. Like every tensor it is float32, which counts exactly up to 2**24.
"""

from collections.abc import Callable

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.layer_configs import Indexer
from shardline.models.nn.spec import IndexerSpec
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.step_cache import StepCache

Scores = list[Floats]
"""[tokens, keys] for each entry of the step. A token's scores for the keys that come after it mean nothing."""


def select_tokens(
    attention: PagedAttention, queries: Floats, key: Floats, head_weights: Floats, spec: IndexerSpec
) -> Floats:
    return select(attention.cache, score_tokens(attention, queries, key, head_weights, spec), spec.indexer)


def select_blocks(
    attention: PagedAttention, queries: Floats, key: Floats, norm: Callable[[Floats], Floats], spec: IndexerSpec
) -> Floats:
    return select(attention.cache, score_blocks(attention, queries, key, norm, spec), spec.indexer)


def score_tokens(
    attention: PagedAttention, queries: Floats, key: Floats, head_weights: Floats, spec: IndexerSpec
) -> Scores:
    attention.cache.append(spec.key, attention.rotate(key[:, None], spec.rope)[:, None])
    return _score(attention, queries, head_weights, spec, lambda keys, slot: keys)


def score_blocks(
    attention: PagedAttention, queries: Floats, key: Floats, norm: Callable[[Floats], Floats], spec: IndexerSpec
) -> Scores:
    """The cache holds each token's own key, so that it needs no state for a block that is not yet whole."""
    attention.cache.append(spec.key, key[:, None, None])
    size = spec.indexer.block_size

    def keys_of_blocks(keys: Floats, slot: int) -> Floats:
        starts = np.arange(len(keys) // size, dtype=np.int32) * size
        means = keys[: len(starts) * size].reshape(len(starts), size, keys.shape[1]).mean(axis=1)
        return attention.rotate(norm(means)[:, None], spec.rope, attention.positions_of(slot, starts, spec.rope))[:, 0]

    return _score(attention, queries, np.ones((len(key), spec.indexer.num_heads), np.float32), spec, keys_of_blocks)


def select(cache: StepCache, scores: Scores, indexer: Indexer) -> Floats:
    selected = np.full((len(cache.positions), indexer.budget + indexer.block_size - 1), -1, np.float32)
    for entry, own in zip(cache.entries, scores, strict=True):
        best = _best_positions(own, cache.positions[entry.rows], indexer.budget, indexer.block_size)
        selected[entry.rows, : best.shape[1]] = best
    return selected


def _score(
    attention: PagedAttention,
    queries: Floats,
    head_weights: Floats,
    spec: IndexerSpec,
    keys_of_blocks: Callable[[Floats, int], Floats],
) -> Scores:
    """Factors that are the same for all scores are left out, since only their order counts."""
    heads, scores = attention.rotate(queries.reshape(len(queries), spec.indexer.num_heads, -1), spec.rope), []
    for entry in attention.cache.entries:
        keys = keys_of_blocks(attention.cache.context(spec.key, entry)[:, 0, 0], entry.slot)
        scores.append((head_weights[entry.rows, None] @ np.maximum(heads[entry.rows] @ keys.T, 0))[:, 0])
    return scores


def _best_positions(scores: Floats, positions: Ints, budget: int, block_size: int) -> Ints:
    """Returns the positions in each token's best whole blocks, and those after the last. Of equals the first wins."""
    num_whole = (positions[:, None] + 1) // block_size
    ranked = np.argsort(np.where(np.arange(scores.shape[1]) < num_whole, -scores, np.nan), axis=1, kind="stable")
    in_blocks = ranked[:, : budget // block_size, None] * block_size + np.arange(block_size)
    in_blocks[in_blocks >= num_whole[..., None] * block_size] = -1
    since = num_whole * block_size + np.arange(block_size - 1)
    since[since > positions[:, None]] = -1
    return np.concatenate([in_blocks.reshape(len(scores), -1), since], axis=1).astype(np.int32)
