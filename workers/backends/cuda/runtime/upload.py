"""Lets many threads copy to the device at once, each through pinned memory of its own.

The driver would pass pageable memory through buffers of its own, at a fraction of the link's rate.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import round_up
from shardline.models.quantization.formats import PartSpec
from shardline.workers.backends.cuda.runtime.driver import Address, Event, Gpu, Stream

PAGE_BYTES = 4096


class Uploader:
    """The copies go on `stream`. The buffers belong to `owner`, and each holds `num_bytes`."""

    def __init__(self, owner: Gpu, stream: Stream, num_threads: int, num_bytes: int) -> None:
        self._stream = stream
        self._free: SimpleQueue[tuple[NDArray[np.uint8], Event]] = SimpleQueue()
        for buffer in np.split(owner.pinned_memory(num_threads * round_up(num_bytes, PAGE_BYTES)), num_threads):
            self._free.put((buffer, Event(owner)))

    @contextmanager
    def borrow(self, spec: PartSpec) -> Iterator[NDArray[Any]]:
        """Lends a pinned array that may hold anything. Leaving the block waits for what it has put on the stream."""
        buffer, copied = self._free.get()
        try:
            yield buffer[: spec.num_bytes].view(spec.dtype).reshape(spec.shape)
            self._stream.record(copied)
            copied.wait()
        finally:
            self._free.put((buffer, copied))

    def send(self, address: Address, borrowed: NDArray[Any]) -> None:
        self._stream.copy(address, borrowed.ctypes.data, borrowed.nbytes)

    def write(self, address: Address, array: NDArray[Any]) -> None:
        with self.borrow(PartSpec(array.shape, array.dtype)) as pinned:
            pinned[:] = array
            self.send(address, pinned)
