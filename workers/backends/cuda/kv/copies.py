"""Copies lists of blocks with one kernel: within a pool, between two pools, and between a pool and a message."""

from collections.abc import Sequence
from itertools import accumulate, cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints
from shardline.workers.backends.cuda.kv.memory import PoolMemory, Strided
from shardline.workers.backends.cuda.runtime.driver import Address, Gpu, Kernel, Stream
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource, compile_kernel
from shardline.workers.kv_transfer.routes import Route
from shardline.workers.kv_transfer.transport import BATCH_BLOCKS, CHUNK_BYTES

COPY_SOURCE = KernelSource.of("memory/kv_copy.cu", "bfloat16")
"""It moves bytes, so one variant serves every dtype."""
SEGMENT_BYTES = 32 << 10
"""The most that one thread block copies."""


class Extent(NamedTuple):
    """Contiguous bytes that every block has. Those of block n begin at `address + n * block_stride`."""

    address: Address
    block_stride: int
    num_bytes: int


def whole_blocks(pool: PoolMemory) -> list[Extent]:
    return [Extent(address, stride, stride) for address, stride in pool.spans]


def extents_of(pool: PoolMemory, route: Route) -> dict[int, list[Extent]]:
    """Returns the route's heads in each plane of each of its caches, for every cache group that it touches."""
    extents = {}
    for section, part in route.parts(pool.layout):
        head_bytes, first = section.tokens * section.size * section.dtype.itemsize, section.heads.index(part.heads[0])
        extents[section.group] = [
            Extent(address + (plane * len(section.heads) + first) * head_bytes, stride, len(part.heads) * head_bytes)
            for address, stride in map(pool.cache, part.keys)
            for plane in range(section.planes)
        ]
    return extents


def packed(extents: Sequence[Extent], message: Strided) -> list[Extent]:
    """Returns where the same bytes lie in a message, which holds each block's end to end."""
    starts = accumulate((each.num_bytes for each in extents), initial=message.address)
    return [Extent(start, message.block_stride, each.num_bytes) for each, start in zip(extents, starts, strict=False)]


def load_copy_kernel(gpu: Gpu) -> Kernel:
    return Kernel(gpu, compile_kernel(COPY_SOURCE, gpu.capability), "copy_blocks")


class BlockCopy:
    """Copies from each of some extents to its counterpart, for any lists of blocks."""

    def __init__(self, kernel: Kernel, stream: Stream, to: Sequence[Extent], source: Sequence[Extent]) -> None:
        # Each row mirrors `struct Segment` in kv_copy.cu.
        segments = [
            (to_address + offset, to_stride, address + offset, stride, min(SEGMENT_BYTES, num_bytes - offset))
            for (to_address, to_stride, _), (address, stride, num_bytes) in zip(to, source, strict=True)
            for offset in range(0, num_bytes, SEGMENT_BYTES)
        ]
        self._kernel, self._stream, self._num_segments = kernel, stream, len(segments)
        self._segments = stream.gpu.upload(np.array(segments, np.uint64))

    def __call__(self, to_list: Address, source_list: Address, count: int) -> None:
        """Queues the copy of `count` blocks. A list at address 0 means blocks in order."""
        self._kernel(self._stream, (count, self._num_segments), self._segments, to_list, source_list)


class SnapshotCopier:
    """Carries out the `block_copies` of steps, on the compute stream."""

    def __init__(self, pool: PoolMemory, kernel: Kernel, stream: Stream, steps_in_flight: int) -> None:
        self._copy = BlockCopy(kernel, stream, whole_blocks(pool), whole_blocks(pool))
        lists = pool.gpu.pinned(steps_in_flight * 2 * pool.num_blocks, np.int32)
        self._lists = cycle(lists.reshape(steps_in_flight, 2, -1))

    def __call__(self, pairs: Ints) -> None:
        """The pairs are copied side by side, so no block may be both a source and a target."""
        sources, targets = lists = next(self._lists)
        lists[:, : len(pairs)] = pairs.T
        self._copy(targets.ctypes.data, sources.ctypes.data, len(pairs))


class Copier:
    """What a thread needs to copy blocks. Its stream runs beside the compute stream."""

    def __init__(self, pool: PoolMemory, kernel: Kernel) -> None:
        self.pool, self._kernel, self.gpu = pool, kernel, pool.gpu.scope()
        self.stream = Stream(self.gpu)
        self._lists = self.gpu.pinned(2 * (pool.num_blocks + BATCH_BLOCKS), np.int32).reshape(2, -1)

    def prepare(self, to: Sequence[Extent], source: Sequence[Extent]) -> BlockCopy:
        return BlockCopy(self._kernel, self.stream, to, source)

    def share(self, blocks: Ints, side: int = 0) -> Address:
        """Put a block list where kernels can read it. The copies that read the last one must have finished."""
        self.gpu.activate()
        self._lists[side, : len(blocks)] = blocks
        return int(self._lists[side].ctypes.data)

    def close(self) -> None:
        self.gpu.activate()
        self.stream.wait()
        self.gpu.close()


class Staging(Copier):
    """A Copier with device memory for one packed chunk, which is [blocks, bytes]."""

    def __init__(self, pool: PoolMemory, kernel: Kernel, extents: dict[int, list[Extent]]) -> None:
        super().__init__(pool, kernel)
        self.block_bytes = {group: sum(each.num_bytes for each in own) for group, own in extents.items()}
        self.chunk_blocks = {group: max(1, CHUNK_BYTES // size) for group, size in self.block_bytes.items()}
        self.buffer = self.gpu.allocate(max(CHUNK_BYTES, *self.block_bytes.values()))
        chunk = {group: packed(own, Strided(self.buffer, self.block_bytes[group])) for group, own in extents.items()}
        self._gather = {group: self.prepare(chunk[group], own) for group, own in extents.items()}
        self._scatter = {group: self.prepare(own, chunk[group]) for group, own in extents.items()}

    def gather(self, group: int, block_list: Address, count: int) -> None:
        self._gather[group](0, block_list, count)

    def scatter(self, group: int, block_list: Address, count: int) -> None:
        self._scatter[group](block_list, 0, count)


class GpuPacker(Staging):
    def pack(self, group: int, blocks: Ints) -> NDArray[Any]:
        message = np.empty((len(blocks), self.block_bytes[group]), np.uint8)
        self.gather(group, self.share(blocks), len(blocks))
        self.stream.copy(message.ctypes.data, self.buffer, message.nbytes)
        self.stream.wait()
        return message

    def unpack(self, group: int, blocks: Ints, message: NDArray[Any]) -> None:
        block_list = self.share(blocks)
        self.stream.copy(self.buffer, message.ctypes.data, message.nbytes)
        self.scatter(group, block_list, len(blocks))
        self.stream.wait()
