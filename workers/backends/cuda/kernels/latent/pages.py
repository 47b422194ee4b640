"""Tells a kernel where a cache with one row for each token lies."""

import struct

from shardline.models.nn.cache_spec import CacheKey
from shardline.workers.backends.cuda.graph.launch import LaunchContext


def pages_of(context: LaunchContext, key: CacheKey) -> bytes:
    """Returns the `struct Pages` of pages.cuh. It needs the pool, which exists only once launches are bound."""
    (address, block_bytes), slots = context.pool.cache(key), context.step.slots
    return struct.pack("<2Q2I", address, slots.block_table(key), block_bytes, slots.table_width)
