"""The NumPy backend's KV cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints
from shardline.models.config import DType
from shardline.models.nn.cache_groups import caches_of
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.step_cache import CacheView
from shardline.workers.kv_cache.dtype import kv_dtype_of
from shardline.workers.kv_cache.layout import BlockLayout, BlockSection
from shardline.workers.kv_transfer.routes import Route
from shardline.workers.kv_transfer.transport import CHUNK_BYTES, Transport, TransportEndpoint, TransportUnavailable
from shardline.workers.settings import ReplicaSettings


class CpuPool:
    """The pool is [blocks, bytes]. A block holds the sections of the group that it serves, end to end."""

    dtype: DType = "float32"

    def __init__(self, shard: ModelShard, settings: ReplicaSettings, num_blocks: int) -> None:
        self.shard, self.block_size, self.kv_dtype = shard, settings.block_size, kv_dtype_of(settings, shard.config)
        self.layout = BlockLayout(shard, self.block_size, self.kv_dtype)
        self.memory = np.zeros((num_blocks, self.layout.block_bytes), np.uint8)
        specs = caches_of(shard.config)
        self.views = {
            key: CacheView(specs[key], section.group, cells)
            for section in self.layout.sections
            for key, cells in zip(section.keys, self._cells(section), strict=True)
        }

    def bits(self, section: BlockSection) -> NDArray[Any]:
        """Returns a view in the order of a message, [caches, blocks, planes, heads, tokens, size]."""
        return self._cells(section).view(section.bits).transpose(0, 1, 3, 4, 2, 5)

    def read(self, block: int, group: int) -> list[NDArray[Any]]:
        return [self.bits(section)[:, block] for section in self.layout.sections_of(group)]

    def write(self, block: int, group: int, bits: Sequence[NDArray[Any]]) -> None:
        for own, new in zip(self.read(block, group), bits, strict=True):
            own[:] = new

    def zero(self, blocks: Ints) -> None:
        self.memory[blocks] = 0

    def packer(self, route: Route) -> "CpuPacker":
        return CpuPacker(self, route)

    def host_memory(self, num_blocks: int) -> NDArray[np.uint8]:
        return np.empty((num_blocks, self.layout.block_bytes), np.uint8)

    def host_copier(self) -> "CpuHostCopier":
        return CpuHostCopier(self.memory)

    def direct_endpoint(self, transport: Transport, route: Route, is_source: bool) -> TransportEndpoint:
        raise TransportUnavailable(f"{transport} joins GPUs, and this model runs on the CPU.")

    def _cells(self, section: BlockSection) -> NDArray[Any]:
        """Returns a view, [caches, blocks, tokens, planes, heads, size]."""
        siblings, (caches, planes, heads, tokens, size) = self.layout.sections_of(section.group), section.shape
        offset = sum(each.num_bytes for each in siblings[: siblings.index(section)])
        cells = self.memory[:, offset : offset + section.num_bytes].view(section.dtype)
        return cells.reshape(-1, caches, tokens, planes, heads, size).swapaxes(0, 1)


class CpuPacker:
    def __init__(self, pool: CpuPool, route: Route) -> None:
        self._blocks: dict[int, NDArray[Any]] = {}
        for section, part in route.parts(pool.layout):
            key, head = section.keys.index(part.keys[0]), section.heads.index(part.heads[0])
            own = pool.bits(section)[key : key + len(part.keys), :, :, head : head + len(part.heads)]
            self._blocks[section.group] = own
        self.chunk_blocks = {group: max(1, CHUNK_BYTES // each[:, 0].nbytes) for group, each in self._blocks.items()}

    def pack(self, group: int, blocks: Ints) -> NDArray[Any]:
        return np.ascontiguousarray(self._blocks[group][:, blocks])

    def unpack(self, group: int, blocks: Ints, message: NDArray[Any]) -> None:
        self._blocks[group][:, blocks] = message

    def close(self) -> None:
        """Does nothing, since the packer holds only views of the pool."""


class CpuHostCopier:
    def __init__(self, pool: NDArray[np.uint8]) -> None:
        self._pool = pool

    def to_host(self, blocks: Ints, memory: NDArray[np.uint8], rows: Ints) -> None:
        for block, row in zip(blocks, rows, strict=True):
            memory[row] = self._pool[block]

    def from_host(self, blocks: Ints, memory: NDArray[np.uint8], rows: Ints) -> None:
        for block, row in zip(blocks, rows, strict=True):
            self._pool[block] = memory[row]

    def close(self) -> None:
        """Does nothing, since the copier holds only the pool."""
