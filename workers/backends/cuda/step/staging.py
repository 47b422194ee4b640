"""Sends a step's large inputs, such as pictures and spectrograms, to the device without waiting for it."""

from typing import Any

from numpy.typing import NDArray

from shardline.workers.backends.cuda.runtime.driver import Address, Stream


class StepStaging:
    """Pinned memory through which the arrays of one step pass. It is used again once that step has been retired."""

    def __init__(self, stream: Stream, num_bytes: int) -> None:
        self._stream, self._memory, self._used = stream, stream.gpu.pinned_memory(num_bytes), 0

    def clear(self) -> None:
        self._used = 0

    def send(self, address: Address, array: NDArray[Any]) -> None:
        own = self._memory[self._used : self._used + array.nbytes]
        own.view(array.dtype).reshape(array.shape)[:] = array
        self._stream.copy(address, own.ctypes.data, array.nbytes)
        self._used += array.nbytes
