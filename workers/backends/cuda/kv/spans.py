"""Where each cache lies in a GPU's pool. It follows from the shard and the settings, so it is known before the pool.

A block is cut into spans at the offsets that no group's cache straddles, and the pool keeps each span as an array over
all blocks. Where all caches have one size, a span is a layer, so a kernel's reads stay within few pages. Where caches
of unequal sizes overlap throughout, as KV and states may, the whole block is one span.
"""

from bisect import bisect_right
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from shardline.models.errors import InputError
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.sharding import ModelShard
from shardline.workers.kv_cache.dtype import kv_dtype_of
from shardline.workers.kv_cache.layout import VECTOR_BYTES, BlockLayout, BlockSection
from shardline.workers.settings import ReplicaSettings


class CachePlace(NamedTuple):
    section: BlockSection
    """In each block the cache is `section.shape[1:]`, which is [planes, heads, tokens, size]."""
    span: range
    """The bytes of a block that are kept together with the cache's."""
    offset: int
    """Where the cache begins in a block."""

    @property
    def block_stride(self) -> int:
        """The bytes from the cache's part of one block to its part of the next."""
        return len(self.span)


class PoolLayout(BlockLayout):
    def __init__(self, shard: ModelShard, settings: ReplicaSettings) -> None:
        super().__init__(shard, settings.block_size, kv_dtype_of(settings, shard.config))
        if any(each.tokens * each.size * each.dtype.itemsize % VECTOR_BYTES for each in self.sections):
            raise InputError(f"A GPU moves KV in vectors of {VECTOR_BYTES} bytes. Make kv_cache.block_size 16.")
        extents: dict[CacheKey, tuple[BlockSection, range]] = {}
        ends = [0] * self.num_groups
        for section in self.sections:
            for key in section.keys:
                start = ends[section.group]
                ends[section.group] += section.num_bytes // len(section.keys)
                extents[key] = section, range(start, ends[section.group])
        taken = {extent for _, extent in extents.values()}
        starts = {0, *(extent.start for extent in taken)}
        cuts = sorted(cut for cut in starts if not any(each.start < cut < each.stop for each in taken))
        self.spans = [range(*pair) for pair in pairwise([*cuts, self.block_bytes])]
        self.places = {
            key: CachePlace(section, self.spans[bisect_right(cuts, extent.start) - 1], extent.start)
            for key, (section, extent) in extents.items()
        }


pool_layout = lru_cache(16)(PoolLayout)
"""Every layer's launch asks for the layout at every bucket."""
