"""An encoder-decoder's cross-attention cache, and the attention to it, in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.nn.spec import CrossAttentionSpec
from shardline.models.sharding import ModelShard


@dataclass
class CrossCache:
    shard: ModelShard
    first_rows: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    """The input that each token of the step attends to."""
    _inputs: dict[int, list[Floats]] = field(default_factory=dict)
    """By its first row, an input's [(keys, values), heads, rows, head size] for each layer."""

    def store(self, first_row: int, by_layer: Sequence[Floats]) -> None:
        shape = -1, 2, len(self.shard.heads), self.shard.config.head_size
        self._inputs[first_row] = [each.reshape(shape).transpose(1, 2, 0, 3).copy() for each in by_layer]

    def attend(self, queries: Floats, spec: CrossAttentionSpec) -> Floats:
        heads = queries.reshape(len(queries), -1, spec.head_size).swapaxes(0, 1) * np.float32(spec.scale)
        mixed, changes = np.empty_like(heads), np.flatnonzero(np.diff(self.first_rows)) + 1
        for start, end in pairwise([0, *changes.tolist(), len(queries)]):
            keys, values = self._inputs[int(self.first_rows[start])][spec.layer - self.shard.layers.start]
            scores = heads[:, start:end] @ keys.mT
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            mixed[:, start:end] = weights @ values / weights.sum(axis=-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(queries.shape)
