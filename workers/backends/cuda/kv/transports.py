"""The transports that go from GPU to GPU."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline.workers.backends.cuda.kv.copies import Copier, Extent, Staging
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.runtime.driver import CudaError, Event
from shardline.workers.kv_transfer.peer import Deadline, TransferError
from shardline.workers.kv_transfer.transport import BlockBatch, TransportEndpoint, TransportUnavailable


def _this_host() -> str:
    """Returns the kernel's boot id. Containers of one machine share it, though they may not share memory."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


@dataclass(frozen=True)
class IpcOffer:
    host: str
    handle: bytes
    extents: dict[int, list[Extent]]
    """What the route carries of each cache group. The addresses count from the start of the pool."""


def _moved(extents: dict[int, list[Extent]], offset: int) -> dict[int, list[Extent]]:
    return {group: [each._replace(address=each.address + offset) for each in own] for group, own in extents.items()}


class IpcSender(TransportEndpoint):
    """Prefill's end, which only exports a handle on its pool. It does nothing for a transfer."""

    def __init__(self, pool: PoolMemory, extents: dict[int, list[Extent]]) -> None:
        try:
            handle = pool.gpu.export(pool.address)
        except CudaError as error:
            raise TransportUnavailable(f"This GPU cannot share memory between processes. {error}") from None
        self.handshake = IpcOffer(_this_host(), handle, _moved(extents, -pool.address))


class IpcReceiver(TransportEndpoint):
    """Decode maps prefill's pool, and one kernel reads it into its own. The mapping pins that memory until closed."""

    def __init__(self, copier: Copier, extents: dict[int, list[Extent]]) -> None:
        self._copier, self._extents = copier, extents

    def connect(self, handshake: IpcOffer, deadline: Deadline) -> None:
        if handshake.host != _this_host():
            raise TransportUnavailable("ipc joins GPUs of one host, and these ranks are on two.")
        try:
            pool = self._copier.gpu.map(handshake.handle)
        except CudaError as error:
            raise TransportUnavailable(f"The prefill rank's memory cannot be mapped. {error}") from None
        theirs = _moved(handshake.extents, pool)
        self._copies = {group: self._copier.prepare(own, theirs[group]) for group, own in self._extents.items()}

    def wait(self, batch: BlockBatch, deadline: Deadline) -> None:
        copier = self._copier
        own_list, their_list = copier.share(batch.target), copier.share(batch.source, side=1)
        for group, span in batch.chunks(dict.fromkeys(self._copies, copier.pool.num_blocks)):
            offset, count = span.start * batch.target.itemsize, span.stop - span.start
            self._copies[group](own_list + offset, their_list + offset, count)
        copier.stream.wait()

    def close(self) -> None:
        self._copier.close()


class NcclEndpoint(TransportEndpoint):
    """A communicator of two. It is non-blocking, so that no call waits for a dead peer."""

    def __init__(self, staging: Staging, is_source: bool) -> None:
        self._staging, self._is_source = staging, is_source
        self._finished = Event(staging.gpu)
        self._communicator: Any = None
        try:
            from nccl.bindings import nccl

            self._nccl = nccl
            unique_id = bytes(nccl.get_unique_id()) if is_source else b""
        except (ImportError, OSError, RuntimeError) as error:
            staging.close()
            raise TransportUnavailable(f"NCCL cannot be loaded: {error}") from None
        self._host = os.environ.get("NCCL_HOSTID", socket.gethostname())
        self.handshake = unique_id, self._host

    def connect(self, handshake: tuple[bytes, str], deadline: Deadline) -> None:
        nccl, (unique_id, _) = self._nccl, self.handshake if self._is_source else handshake
        if handshake[1] != self._host and not any(Path("/dev/infiniband").glob("uverbs*")):
            self.medium = "sockets"
        config = nccl.Config()
        config.blocking = 0
        self._staging.gpu.activate()
        unique = nccl.UniqueId.from_buffer(bytearray(unique_id))
        self._communicator = nccl.comm_init_rank_config(2, unique, int(not self._is_source), config.ptr)
        self._settle(deadline)
        # The first message sets up the connection.
        self._exchange(max(self._staging.block_bytes.values()), deadline)
        self._staging.stream.record(self._finished)
        self._await_stream(deadline)

    def post(self, batch: BlockBatch, deadline: Deadline) -> None:
        """Queues all chunks at once. The stream's order lets them take turns in the one staging buffer."""
        staging, blocks = self._staging, batch.source if self._is_source else batch.target
        block_list = staging.share(blocks)
        for group, span in batch.chunks(staging.chunk_blocks):
            count, chunk = span.stop - span.start, block_list + span.start * blocks.itemsize
            if self._is_source:
                staging.gather(group, chunk, count)
            self._exchange(count * staging.block_bytes[group], deadline)
            if not self._is_source:
                staging.scatter(group, chunk, count)
        staging.stream.record(self._finished)

    def wait(self, batch: BlockBatch, deadline: Deadline) -> None:
        self._staging.gpu.activate()
        self._await_stream(deadline)

    def abort(self) -> None:
        self._staging.gpu.activate()
        communicator, self._communicator = self._communicator, None
        if communicator is not None:
            self._nccl.comm_abort(communicator)

    def close(self) -> None:
        self._staging.close()

    def _exchange(self, num_bytes: int, deadline: Deadline) -> None:
        nccl, staging = self._nccl, self._staging
        call = nccl.send if self._is_source else nccl.recv
        call(
            staging.buffer,
            num_bytes,
            nccl.DataType.Uint8,
            int(self._is_source),
            self._communicator,
            staging.stream.handle,
        )
        self._settle(deadline)

    def _settle(self, deadline: Deadline) -> None:
        """Waits until the last call is on the stream, which a non-blocking communicator does not do at once."""
        deadline.poll(self._is_settled, "NCCL")

    def _await_stream(self, deadline: Deadline) -> None:
        deadline.poll(lambda: self._is_settled() and self._finished.is_done(), "the other rank's NCCL call")
        self._is_settled()  # A kernel also ends when the connection breaks.

    def _is_settled(self) -> bool:
        state = self._nccl.Result(self._nccl.comm_get_async_error(self._communicator))
        if state not in (self._nccl.Result.Success, self._nccl.Result.InProgress):
            raise TransferError(f"NCCL reported {state.name}.")
        return bool(state == self._nccl.Result.Success)
