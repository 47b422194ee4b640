"""Where each cache lies in a GPU's pool. It follows from the shard and the settings, so it is known before the pool.

A block is cut into spans at the offsets that no group's cache straddles, and the pool keeps each span as an array over
all blocks. Where all caches have one size, a span is a layer, so a kernel's reads stay within few pages. Smaller
caches, such as the pieces of states, leave gaps so as not to straddle the first group's. Where a block has no room for
those gaps, the whole of it may be one span.
"""

from bisect import bisect_right
from collections.abc import Sequence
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
        bounds: list[int] = []
        for group in range(self.num_groups):
            sections = {key: section for section in self.sections_of(group) for key in section.keys}
            sizes = [each.num_bytes // len(each.keys) for each in sections.values()]
            spaced = _lay_out(sizes, bounds)
            own = spaced if all(each.stop <= self.block_bytes for each in spaced) else _lay_out(sizes, ())
            extents.update(zip(sections, zip(sections.values(), own, strict=True), strict=True))
            bounds = bounds or [each.stop for each in own]
        taken = {extent for _, extent in extents.values()}
        starts = {0, *(extent.start for extent in taken)}
        cuts = sorted(cut for cut in starts if not any(each.start < cut < each.stop for each in taken))
        self.spans = [range(*pair) for pair in pairwise([*cuts, self.block_bytes])]
        self.places = {
            key: CachePlace(section, self.spans[bisect_right(cuts, extent.start) - 1], extent.start)
            for key, (section, extent) in extents.items()
        }


def _lay_out(sizes: Sequence[int], bounds: Sequence[int]) -> list[range]:
    """Returns extents of these sizes, in order. One that would straddle a bound begins at that bound instead."""
    extents, end = [], 0
    for size in sizes:
        start = next((bound for bound in bounds if end < bound < end + size), end)
        extents.append(range(start, end := start + size))
    return extents


pool_layout = lru_cache(16)(PoolLayout)
"""Every layer's launch asks for the layout at every bucket."""
