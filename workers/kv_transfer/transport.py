"""The seam between KV transfer and a backend: its pool, and the transports that can reach into it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints
from shardline.models.config import DType
from shardline.models.sharding import ModelShard
from shardline.workers.kv_transfer.peer import Deadline, TransferError
from shardline.workers.kv_transfer.routes import Route

Transport = Literal["ipc", "nccl", "host"]
FASTEST_FIRST: tuple[Transport, ...] = ("ipc", "nccl", "host")
POSTED: tuple[Transport, ...] = ("nccl",)
"""Transports in which both sides act. Their calls are posted between steps, in the same order on every rank."""
CHUNK_BYTES = 32 << 20
BATCH_BLOCKS = 1024
"""Requests that have queued up travel as one batch. The one that takes it past this size is its last."""


class TransportUnavailable(TransferError):
    """These two ranks cannot use the transport. It is the one failure after which `auto` tries the next."""


@dataclass(frozen=True, eq=False)
class BlockBatch:
    """Block `source[i]` of the prefill replica goes to block `target[i]` of the decode replica."""

    source: Ints
    target: Ints
    groups: Ints
    """The cache group that each block serves, in rising order."""

    def on(self, route: Route) -> "BlockBatch":
        """Returns the blocks that a route carries, as its two ranks number them."""
        source, target = route.source_owner, route.target_owner
        own = source.owns(self.source) & target.owns(self.target)
        return BlockBatch(source.to_local(self.source[own]), target.to_local(self.target[own]), self.groups[own])

    def chunks(self, sizes: Mapping[int, int]) -> Iterator[tuple[int, slice]]:
        """Yields each group of `sizes` with each run of its blocks. A run is at most of the size given."""
        for group, size in sizes.items():
            start, end = np.searchsorted(self.groups, [group, group + 1]).tolist()
            for first in range(start, end, size):
                yield group, slice(first, min(first + size, end))


class TransportEndpoint:
    """One rank's end of one route. A transport overrides what its side has to do."""

    handshake: Any = None
    """This is given to the other end's `connect`."""
    medium = ""
    """What the bytes travel through, where that is slower than the transport's name suggests."""

    def connect(self, handshake: Any, deadline: Deadline) -> None:
        """Connects to the other end, which is in this call at the same time."""

    def post(self, batch: BlockBatch, deadline: Deadline) -> None:
        """Starts moving a batch, from the engine's thread. Only POSTED transports do this."""

    def wait(self, batch: BlockBatch, deadline: Deadline) -> None:
        """Return once this end's part is done."""

    def abort(self) -> None:
        """Stop waiting for the other end. All ends of a link do so at once, before any is closed: freeing GPU memory
        waits for every kernel, also for one that waits on another route."""

    def close(self) -> None:
        """Releases the end. Once this returns, nothing that it started can write to the pool."""


class Packer(Protocol):
    """Copies one route's layers and heads between a pool and a message in host memory."""

    @property
    def chunk_blocks(self) -> Mapping[int, int]:
        """The most blocks in one message, for each cache group that has layers on the route."""

    def pack(self, group: int, blocks: Ints) -> NDArray[Any]:
        """Returns the group's caches on the route, in a form that the same backend unpacks in any layout."""

    def unpack(self, group: int, blocks: Ints, message: NDArray[Any]) -> None: ...

    def close(self) -> None: ...


class HostCopier(Protocol):
    """Copies whole blocks between a pool and rows of its `host_memory`, for one thread. Each call waits for its end."""

    def to_host(self, blocks: Ints, memory: NDArray[np.uint8], rows: Ints) -> None: ...

    def from_host(self, blocks: Ints, memory: NDArray[np.uint8], rows: Ints) -> None: ...

    def close(self) -> None: ...


class KvPool(Protocol):
    """A rank's KV cache, seen from outside the step. It is used only on blocks that no step is using."""

    @property
    def shard(self) -> ModelShard: ...

    @property
    def dtype(self) -> DType:
        """What the model computes in."""

    @property
    def kv_dtype(self) -> np.dtype[Any]:
        """What keys and values are kept in."""

    @property
    def block_size(self) -> int: ...

    def read(self, block: int, group: int) -> list[NDArray[Any]]:
        """Returns each of the group's sections in a block, as unsigned integers in the section's shape.

        It takes no route, since the precheck judges the transports by it.
        """

    def write(self, block: int, group: int, bits: Sequence[NDArray[Any]]) -> None: ...

    def zero(self, blocks: Ints) -> None: ...

    def packer(self, route: Route) -> Packer: ...

    def host_memory(self, num_blocks: int) -> NDArray[np.uint8]:
        """Returns [blocks, bytes] that a HostCopier reaches at full speed. It lasts as long as the pool."""

    def host_copier(self) -> HostCopier: ...

    def direct_endpoint(self, transport: Transport, route: Route, is_source: bool) -> TransportEndpoint:
        """Returns an end of a transport other than `host`, or raises TransportUnavailable."""
