"""Rotary embeddings and causal attention over a paged KV cache, in NumPy."""

import numpy as np

from shardline.models.rope import frequencies
from shardline.models.sharding import Shard
from shardline.workers.group import Floats
from shardline.workers.plan import StepPlan, runs
from shardline.workers.requests import Ints


class PagedAttention:
    """Made for one step, and called for each layer."""

    def __init__(self, shard: Shard, cache: Floats, block_table: Ints, plan: StepPlan) -> None:
        """`cache` is [layers, K or V, blocks, block size, KV heads, head size]."""
        block_size, self._head_size = cache.shape[3], shard.config.head_size
        self._cache = cache.reshape(*cache.shape[:2], -1, *cache.shape[4:])
        self._num_heads, self._num_kv_heads = len(shard.heads), len(shard.kv_heads)
        positions = runs(plan.starts, plan.lengths)

        def cells(slots: Ints | int, at: Ints) -> Ints:
            found: Ints = block_table[slots, at // block_size] * block_size + at % block_size
            return found

        self._written = cells(np.repeat(plan.slots, plan.lengths), positions)
        self._entries = [
            (slice(row, row + length), cells(slot, np.arange(end, dtype=np.int32)))
            for slot, row, length, end in zip(plan.slots, plan.first_rows, plan.lengths, plan.ends, strict=True)
        ]
        angles = np.outer(positions.astype(np.float32), frequencies(shard.config.rope, self._head_size))
        self._cos = np.cos(angles)[:, None, None]
        self._sin = np.stack([-np.sin(angles), np.sin(angles)], axis=1)[:, None]

    def __call__(self, qkv: Floats, layer: int) -> Floats:
        heads = qkv.reshape(len(qkv), -1, self._head_size)  # Queries, then keys, then values.
        num_rotated = self._num_heads + self._num_kv_heads
        halves = heads[:, :num_rotated].reshape(len(qkv), num_rotated, 2, -1)
        rotated = (halves * self._cos + halves[:, :, ::-1] * self._sin).reshape(len(qkv), num_rotated, -1)
        keys, values = self._cache[layer]
        keys[self._written] = rotated[:, self._num_heads :]
        values[self._written] = heads[:, num_rotated:]
        queries = rotated[:, : self._num_heads] * self._head_size**-0.5
        output = np.empty((len(qkv), self._num_heads * self._head_size), np.float32)
        for rows, cells in self._entries:
            output[rows] = _attend(queries[rows], keys.take(cells, axis=0), values.take(cells, axis=0))
        return output


def _attend(queries: Floats, keys: Floats, values: Floats) -> Floats:
    """Queries [n, heads, size] are the last n positions of keys and values [context, KV heads, size]."""
    (n, _, size), (context, num_kv_heads, _) = queries.shape, keys.shape
    grouped = queries.reshape(n, num_kv_heads, -1, size).transpose(1, 2, 0, 3).reshape(num_kv_heads, -1, size)
    scores = grouped @ keys.transpose(1, 2, 0)  # [KV heads, group * n, context]
    if n > 1:
        scores.reshape(-1, n, context)[:, :, -n:] += np.triu(np.full((n, n), -np.inf, np.float32), 1)
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    mixed: Floats = scores @ values.transpose(1, 0, 2) / scores.sum(axis=-1, keepdims=True)
    return mixed.reshape(-1, n, size).transpose(1, 0, 2).reshape(n, -1)
