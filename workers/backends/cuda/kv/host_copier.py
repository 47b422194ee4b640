"""Moves whole blocks between a GPU's pool and pinned host memory, for the tiers.

The copy engines move the bytes, to or from a staging buffer, and a short kernel gathers or scatters that. A kernel that
read host memory itself would hold multiprocessors for as long as the bus takes, which the steps need.
"""

from collections.abc import Iterator
from itertools import cycle, pairwise

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints
from shardline.workers.backends.cuda.kv.copies import Staging, whole_blocks
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.runtime.driver import Address, Event, Kernel
from shardline.workers.kv_transfer.transport import CHUNK_BYTES

STREAMS = 2
"""They take the chunks in turn, so that the bus stays busy while one stream's kernel waits behind those of a step."""
TIER_STAGING_BYTES = 2 * STREAMS * CHUNK_BYTES
"""The device memory of a rank's two copiers, of which one loads and one stores."""
ANY_GROUP = 0
"""Whole blocks are copied alike whichever group they serve."""


class GpuHostCopier:
    def __init__(self, pool: PoolMemory, kernel: Kernel) -> None:
        self._stagings = [Staging(pool, kernel, {ANY_GROUP: whole_blocks(pool)}) for _ in range(STREAMS)]
        self._finished = Event(self._stagings[0].gpu)

    def to_host(self, blocks: Ints, memory: NDArray[np.uint8], rows: Ints) -> None:
        for staging, block_list, own_rows in self._chunks(blocks, rows):
            staging.gather(ANY_GROUP, block_list, len(own_rows))
            for on_device, on_host, num_bytes in _runs(staging.buffer, memory, own_rows):
                staging.stream.copy(on_host, on_device, num_bytes)
        self._wait()

    def from_host(self, blocks: Ints, memory: NDArray[np.uint8], rows: Ints) -> None:
        for staging, block_list, own_rows in self._chunks(blocks, rows):
            for on_device, on_host, num_bytes in _runs(staging.buffer, memory, own_rows):
                staging.stream.copy(on_device, on_host, num_bytes)
            staging.scatter(ANY_GROUP, block_list, len(own_rows))
        self._wait()

    def close(self) -> None:
        for staging in reversed(self._stagings):
            staging.close()

    def _chunks(self, blocks: Ints, rows: Ints) -> Iterator[tuple[Staging, Address, Ints]]:
        """Yields each chunk's staging, list of blocks and rows. The rows rise, so that neighbours move in one copy."""
        order, first = np.argsort(rows), self._stagings[0]
        block_list, size = first.share(blocks[order]), first.chunk_blocks[ANY_GROUP]
        for start, staging in zip(range(0, len(rows), size), cycle(self._stagings)):
            yield staging, block_list + start * blocks.itemsize, rows[order[start : start + size]]

    def _wait(self) -> None:
        """Waits on an event, which lets the thread sleep. Waiting on a stream would keep a core busy."""
        for staging in self._stagings:
            staging.stream.record(self._finished)
            self._finished.wait()


def _runs(buffer: Address, memory: NDArray[np.uint8], rows: Ints) -> Iterator[tuple[Address, Address, int]]:
    """Yields each run of consecutive rows: its address in the staging buffer, that in host memory, and its bytes."""
    base, size = memory.ctypes.data, memory.shape[1]
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]):
        yield buffer + start * size, base + int(rows[start]) * size, (stop - start) * size
