"""Rotary embeddings, and causal attention over a paged cache, in NumPy."""

from collections.abc import Mapping

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.layer_configs import Rope
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.rope import frequencies
from shardline.models.nn.spec import AttentionSpec, LatentSpec
from shardline.models.position_buckets import causal_bucket_of
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.step_cache import StepCache
from shardline.workers.media.rope_runs import ALL_TEXT, rope_positions
from shardline.workers.step_plan import MediaPlan

Turns = tuple[Floats, Floats]
"""The cosine and the sine of each position's angles, [positions, 1, pairs]."""


class PagedAttention:
    """The attention of one step, which is called for each layer."""

    def __init__(
        self,
        shard: ModelShard,
        cache: StepCache,
        max_seq_len: int | None = None,
        media: MediaPlan | None = None,
        rope_runs: Mapping[int, Ints] | None = None,
    ) -> None:
        """`rope_runs` gives by slot the positions of earlier steps' tokens, if those are not all text."""
        self._rope_positions, self._last_seen = (media.rope_positions, media.last_seen) if media else (None, None)
        self.cache, self._shard, self._max_seq_len = cache, shard, max_seq_len
        self._rope_runs = rope_runs or {}
        self._turns: dict[tuple[Rope, int], Turns] = {}

    def __call__(
        self,
        qkv: Floats,
        spec: AttentionSpec,
        sinks: Floats | None = None,
        selected: Floats | None = None,
        bias: Floats | None = None,
    ) -> Floats:
        """`bias` is [heads, buckets of the key's distance]."""
        heads = qkv.reshape(len(qkv), -1, spec.head_size)  # Queries, then keys, then values.
        num_kv_heads = 0 if spec.shares_kv else len(self._shard.own_heads(spec.num_kv_heads))
        num_heads, key = heads.shape[1] - 2 * num_kv_heads, CacheKey(spec.layer)
        rotated, values = heads[:, : num_heads + num_kv_heads], heads[:, num_heads + num_kv_heads :]
        rotated = self.rotate(rotated, spec.rope) if spec.rope else rotated
        if num_kv_heads:
            self.cache.append(key, np.stack([rotated[:, num_heads:], values], axis=1))
        queries = rotated[:, :num_heads] * np.float32(spec.scale)
        output = np.empty_like(queries)
        for entry in self.cache.entries:
            context, seen = self.cache.context(key, entry), None if selected is None else selected[entry.rows]
            last = (
                self._last_seen[entry.rows] - entry.start if spec.sees_ahead and self._last_seen is not None else None
            )
            keys, values = context[:, 0], context[:, 1]
            added = None if bias is None else bias[:, _buckets(entry.end - entry.start, len(context))]
            output[entry.rows] = _attend(queries[entry.rows], keys, values, spec.window, sinks, seen, last, added)
        return output.reshape(len(qkv), -1)

    def latent(
        self, queries: Floats, latent: Floats, rope_key: Floats, up: Floats, spec: LatentSpec, selected: Floats | None
    ) -> Floats:
        """`up` is [latent, heads x (key, value)]."""
        heads, key = queries.reshape(len(queries), -1, spec.head_size), CacheKey(spec.layer)
        plain_size = spec.head_size - spec.rope_size
        to_keys, to_values = np.split(up.reshape(spec.kv_rank, heads.shape[1], -1).swapaxes(0, 1), [plain_size], axis=2)
        cells = np.concatenate([latent[:, None], self.rotate(rope_key[:, None], spec.rope)], axis=2)
        self.cache.append(key, cells[:, None])
        absorbed = (heads[..., :plain_size].swapaxes(0, 1) @ to_keys.mT).swapaxes(0, 1)
        wide = np.concatenate([absorbed, self.rotate(heads[..., plain_size:], spec.rope)], axis=2)
        wide *= np.float32(spec.scale)
        mixed = np.empty_like(absorbed)
        for entry in self.cache.entries:
            context, seen = self.cache.context(key, entry)[:, 0], None if selected is None else selected[entry.rows]
            mixed[entry.rows] = _attend(wide[entry.rows], context, context[..., : spec.kv_rank], selected=seen)
        output: Floats = (mixed.swapaxes(0, 1) @ to_values).swapaxes(0, 1)
        return output.reshape(len(queries), -1)

    def rotate(self, heads: Floats, rope: Rope, positions: Ints | None = None) -> Floats:
        """Rotates the start of each of [tokens, heads, size], by the step's positions unless it is given others."""
        size = heads.shape[2]
        if positions is None and (rope, size) not in self._turns:
            own = (
                self.cache.positions
                if self._rope_positions is None or not rope.axes
                else self._rope_positions[:, rope.axes]
            )
            self._turns[rope, size] = self._turns_at(own, rope, size)
        cos, sin = self._turns[rope, size] if positions is None else self._turns_at(positions, rope, size)
        end = 2 * cos.shape[2]
        first, second = np.s_[0:end:2, 1:end:2] if rope.is_interleaved else np.s_[: end // 2, end // 2 : end]
        rotated = heads.copy()
        rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
        rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return rotated

    def positions_of(self, slot: int, positions: Ints, rope: Rope) -> Ints:
        """Returns what `rotate` takes for any tokens of a slot."""
        return rope_positions(self._rope_runs.get(slot, ALL_TEXT), positions)[:, rope.axes] if rope.axes else positions

    def _turns_at(self, positions: Ints, rope: Rope, size: int) -> Turns:
        """A token has one position, or one for each pair."""
        by_pair = positions[:, None] if positions.ndim == 1 else positions
        angles = by_pair[:, None].astype(np.float32) * frequencies(rope, size, self._max_seq_len)
        return np.cos(angles) * np.float32(rope.amplitude), np.sin(angles) * np.float32(rope.amplitude)


def _buckets(num_queries: int, context: int) -> Ints:
    positions = np.arange(context, dtype=np.int32)
    return causal_bucket_of(positions - positions[-num_queries:, None])


def _attend(
    queries: Floats,
    keys: Floats,
    values: Floats,
    window: int | None = None,
    sinks: Floats | None = None,
    selected: Floats | None = None,
    last_seen: Ints | None = None,
    bias: Floats | None = None,
) -> Floats:
    """Queries [n, heads, size] are the last n positions of keys and values [context, KV heads, size].

    `last_seen` counts from the first query, and is by default each query's own position.
    """
    (n, num_heads, size), (context, num_kv_heads, _) = queries.shape, keys.shape
    grouped = queries.swapaxes(0, 1).reshape(num_kv_heads, -1, size)
    scores = (grouped @ keys.transpose(1, 2, 0)).reshape(num_heads, n, context)
    if bias is not None:
        scores += bias
    if selected is not None:
        mask = np.full((n, context + 1), -np.inf, np.float32)  # The padding of -1 lands in the last column.
        np.put_along_axis(mask, selected.astype(np.int32), 0, axis=1)
        scores += mask[:, :-1]
    if n > 1:
        is_ahead = np.arange(n) > (np.arange(n) if last_seen is None else last_seen)[:, None]
        scores[:, :, -n:] += np.where(is_ahead, np.float32(-np.inf), np.float32(0))
        if window and context > window:
            scores[:, :, :n] += np.tril(np.full((n, n), -np.inf, np.float32), context - n - window)
    highest = scores.max(axis=-1, keepdims=True)
    scores -= highest
    np.exp(scores, out=scores)
    total = scores.sum(axis=-1, keepdims=True)
    if sinks is not None:
        total += np.exp(sinks[:, None, None] - highest)
    mixed = (scores.reshape(num_kv_heads, -1, context) @ values.swapaxes(0, 1)).reshape(num_heads, n, -1)
    output: Floats = (mixed / total).swapaxes(0, 1)
    return output
