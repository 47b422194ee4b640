"""Small all-reduces through NCCL's symmetric memory, where a trial at start finds them correct and faster.

NCCL has kernels of lower latency for buffers that every rank has registered as a window. An all-reduce is copied into
one such buffer and out again, and the trial counts those copies.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from shardline.models.arrays import ELEMENT_BYTES
from shardline.models.config import DType
from shardline.models.quantization.formats import NUMPY_DTYPES
from shardline.workers.backends.cuda.runtime.driver import Address, Stream
from shardline.workers.distributed.mpi_group import MpiGroup

AllReduce = Callable[[Address, Address, int], None]
"""It takes the result, this rank's part and the count."""
TRIED_COUNTS = (1 << 12, 1 << 15, 1 << 18)
REPEATS, ROUNDS = 10, 3
MARGIN = 1.1
WINDOW_IS_SYMMETRIC = 1
"""This is NCCL_WIN_COLL_SYMMETRIC."""


@dataclass(frozen=True)
class SymmetricAllReduce:
    stream: Stream
    plain: AllReduce
    window: Address
    most_elements: int

    def __call__(self, result: Address, part: Address, count: int) -> None:
        self.stream.copy(self.window, part, count * ELEMENT_BYTES)
        self.plain(self.window, self.window, count)
        self.stream.copy(result, self.window, count * ELEMENT_BYTES)


def try_symmetric_memory(
    stream: Stream, group: MpiGroup, communicator: Any, dtype: DType, plain: AllReduce
) -> tuple[SymmetricAllReduce | None, str]:
    """Returns the all-reduce if it wins at any size, and a note for the user. All ranks of a replica decide alike."""
    if (window := _open_window(stream, group, communicator, TRIED_COUNTS[-1] * ELEMENT_BYTES)) is None:
        return None, "symmetric memory is not used, as NCCL does not offer it here"
    symmetric = SymmetricAllReduce(stream, plain, window, TRIED_COUNTS[-1])
    if not all(all(group.gather(_sums_right(symmetric, group, dtype, count))) for count in TRIED_COUNTS):
        return None, "symmetric memory is not used, as it gave a wrong sum"

    def wins(count: int) -> bool:
        usual, tried = (max(group.gather(_seconds(stream, each, count))) for each in (plain, symmetric))
        return usual > MARGIN * tried

    if not (won := list(takewhile(wins, TRIED_COUNTS))):
        return None, "symmetric memory is not used, as it was no faster"
    note = f"all-reduces of up to {won[-1] * ELEMENT_BYTES >> 10} KiB use symmetric memory"
    return replace(symmetric, most_elements=won[-1]), note


def _open_window(stream: Stream, group: MpiGroup, communicator: Any, num_bytes: int) -> Address | None:
    """Registering is collective, so the ranks first agree that all have their buffer."""
    from nccl.bindings import nccl

    def attempt(step: Callable[[], Any]) -> Any:
        try:
            result = step()
        except nccl.NCCLError:
            result = None
        return result if all(group.gather(bool(result))) else None

    buffer: Address | None = attempt(lambda: stream.gpu.own(nccl.mem_alloc(num_bytes), nccl.mem_free))
    if buffer and attempt(lambda: nccl.comm_window_register(communicator, buffer, num_bytes, WINDOW_IS_SYMMETRIC)):
        return buffer
    return None


def _sums_right(all_reduce: SymmetricAllReduce, group: MpiGroup, dtype: DType, count: int) -> bool:
    """Each element is one rank's, so the sum is exact in 16 bits."""
    stream, element, mapping = all_reduce.stream, NUMPY_DTYPES[dtype], group.mapping
    expected = np.arange(count) % 251 + 1
    own = np.where(np.arange(count) % mapping.layout.tp == mapping.tp_rank, expected, 0)
    with closing(stream.gpu.scope()) as scope:
        result = scope.allocate(count * ELEMENT_BYTES)
        all_reduce(result, scope.upload(own.astype(element)), count)
        return np.array_equal(scope.read(result, (count,), element).astype(int), expected)


def _seconds(stream: Stream, all_reduce: AllReduce, count: int) -> float:
    """Times it in a graph, as a step runs it."""

    def enqueue() -> None:
        for _ in range(REPEATS):
            all_reduce(buffer, buffer, count)

    with closing(stream.gpu.scope()) as scope:
        buffer = scope.allocate(count * ELEMENT_BYTES)
        replay = stream.warm_and_capture(enqueue)
        return min(stream.time(replay) for _ in range(ROUNDS))
