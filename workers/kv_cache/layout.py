"""What one rank keeps in a block of each cache group.

Paged caches and recurrent states share one pool of blocks, so no setting divides the memory between them. A state is
cut into pieces that fill a block. The cut is the same in every layout, so a transfer maps blocks one to one.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardline.models.arrays import cdiv, round_up
from shardline.models.config import ModelConfig
from shardline.models.nn.cache_groups import cache_groups
from shardline.models.nn.cache_spec import CacheKey, CacheSpec, PagedSpec
from shardline.models.sharding import ModelShard

STATE_DTYPE = np.dtype(np.float32)
VECTOR_BYTES = 16
"""Blocks and the pieces of a state are multiples of the widest load that a GPU has."""
SECTOR_BYTES, SPARING_VECTORS = 32, 32
"""A GPU's caches move whole sectors. A piece of this many vectors can spare one to begin and end with a sector."""


@dataclass(frozen=True)
class BlockSection:
    """The part of a block that holds a rank's caches of one shape."""

    group: int
    spec: CacheSpec
    """The shape of the caches, with no window."""
    keys: tuple[CacheKey, ...]
    heads: range
    dtype: np.dtype[Any]
    planes: int
    tokens: int
    size: int
    """A paged cache has a head's size here. A state has its piece's, in one plane and one token."""

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        return len(self.keys), self.planes, len(self.heads), self.tokens, self.size

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def bits(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.dtype.itemsize}")

    def part(self, layers: range, heads: range) -> "BlockSection":
        return replace(self, keys=tuple(key for key in self.keys if key.layer in layers), heads=heads)


class BlockLayout:
    """A block has room for the largest group on the rank. A pipeline stage may hold less of another group, or none."""

    def __init__(self, shard: ModelShard, block_size: int, kv_dtype: np.dtype[Any]) -> None:
        groups, whole = cache_groups(shard.config), list[BlockSection]()
        for number, paged in enumerate(groups.paged):
            keys_of: defaultdict[PagedSpec, tuple[CacheKey, ...]] = defaultdict(tuple)
            for key, spec in paged.caches.items():
                keys_of[replace(spec, window=None)] += (key,)
            whole += [
                BlockSection(number, spec, keys, range(0), kv_dtype, spec.planes, block_size, spec.head_size)
                for spec, keys in keys_of.items()
            ]
        pieces = piece_sizes(shard.config, block_size, kv_dtype)
        for number, (state, piece) in enumerate(zip(groups.states, pieces, strict=True), len(groups.paged)):
            whole.append(BlockSection(number, state.spec, state.keys, range(0), STATE_DTYPE, 1, 1, piece))
        own = [each.part(shard.cached_layers, shard.own_heads(each.spec.num_heads)) for each in whole]
        self.num_groups = len(groups)
        self.sections = [each for each in own if each.keys]
        group_bytes = (sum(each.num_bytes for each in self.sections_of(group)) for group in range(self.num_groups))
        self.block_bytes = round_up(max(1, *group_bytes), VECTOR_BYTES)

    def sections_of(self, group: int) -> list[BlockSection]:
        return [each for each in self.sections if each.group == group]


def piece_sizes(config: ModelConfig, block_size: int, kv_dtype: np.dtype[Any]) -> list[int]:
    """Returns how many numbers of each head's state one block holds, for each group of states."""
    groups, vector = cache_groups(config), VECTOR_BYTES // STATE_DTYPE.itemsize
    block_bytes = max(each.elements_per_token for each in groups.paged) * block_size * kv_dtype.itemsize
    sizes = []
    for group in groups.states:
        fitting = max(1, block_bytes // (len(group.keys) * group.spec.num_heads * VECTOR_BYTES))
        if fitting >= SPARING_VECTORS:
            fitting -= fitting % (SECTOR_BYTES // VECTOR_BYTES)
        sizes.append(vector * min(fitting, cdiv(group.spec.head_size, vector)))
    return sizes


def state_blocks(config: ModelConfig, block_size: int, kv_dtype: np.dtype[Any]) -> list[int]:
    """Returns how many blocks one request's states take, for each group of states."""
    pieces = zip(cache_groups(config).states, piece_sizes(config, block_size, kv_dtype), strict=True)
    return [cdiv(group.spec.head_size, piece) for group, piece in pieces]
