"""NCCL between the ranks of a replica."""

import os
import socket
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from shardline.models.arrays import ELEMENT_BYTES, Floats
from shardline.models.config import DType
from shardline.workers.backends.cuda.runtime.driver import Address, Event, Gpu, Stream
from shardline.workers.backends.cuda.runtime.symmetric import SymmetricAllReduce, try_symmetric_memory
from shardline.workers.distributed.all_reduce_check import check_all_reduce
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.settings import RankPlacement, ReplicaSettings, interface_of


def configure_nccl(settings: ReplicaSettings, placement: RankPlacement) -> None:
    """Sets NCCL's environment, which it reads once, at its first use in a process."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface_of(placement.address)}")
    if placement.shares_gpu or (settings.transfers_kv and settings.gpus_per_rank < 1):
        # NCCL refuses two ranks of one host on one GPU, so each poses as a host of its own, and uses sockets.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"


class MessageSizes(NamedTuple):
    """The counts that a rank's steps give each collective, at their smallest and largest bucket, in rising order."""

    all_reduce: Sequence[int]
    all_gather: Sequence[int]
    received: Sequence[int]
    sent: Sequence[int]


class _SendBuffer:
    """Holds a step's output while it travels to the next stage."""

    def __init__(self, gpu: Gpu, num_bytes: int) -> None:
        self.stream, self.buffer, self.copied, self.sent = Stream(gpu), gpu.allocate(num_bytes), Event(gpu), Event(gpu)


class Collectives:
    """A rank's communicators. Counts are in elements. All but what passes between stages can be captured in a graph.

    The ranks of a stage hold the same hidden states. So each sends only its share of them, and the next stage gathers
    the shares over its own links, which are faster.
    """

    def __init__(self, stream: Stream, group: MpiGroup, dtype: DType) -> None:
        from nccl.bindings import nccl  # The low-level module: `nccl.core` imports torch wherever that is installed.

        self._nccl, self._stream, self._mapping = nccl, stream, group.mapping
        self._group, self._dtype = group, dtype
        self._outgoing: _SendBuffer | None = None
        self._symmetric: SymmetricAllReduce | None = None
        self._element = nccl.DataType.Bfloat16 if dtype == "bfloat16" else nccl.DataType.Float16
        layout = self._mapping.layout
        self._replica = self._connect(group, range(layout.size))
        first = self._mapping.pp_rank * layout.tp
        self._stage = self._connect(group, range(first, first + layout.tp)) if layout.pp > 1 else self._replica

    def warm(self, sizes: MessageSizes) -> None:
        """Runs each collective once. It comes before a rank's first send.

        NCCL connects and allocates at an algorithm's first use. That is where a bad link hangs, and the memory must be
        gone before the cache is sized.
        """
        gpu, tp = self._stream.gpu, self._mapping.layout.tp
        if sizes.sent:
            self._outgoing = _SendBuffer(gpu, sizes.sent[-1] * ELEMENT_BYTES)
        with closing(gpu.scope()) as scope, self._group.under_deadline("NCCL's first collectives"):
            self.time_all_reduce()
            largest = max(
                [0, *sizes.all_reduce, *sizes.received, *sizes.sent, *(tp * each for each in sizes.all_gather)]
            )
            buffer = scope.allocate(largest * ELEMENT_BYTES)
            for count in sizes.all_reduce:
                self.all_reduce(buffer, buffer, count)
            for count in sizes.all_gather if tp > 1 else ():
                self.all_gather(buffer, buffer + self._mapping.tp_rank * count * ELEMENT_BYTES, count)
            for count in sizes.received:
                self.receive_from_previous_stage(buffer, count)
            for count in sizes.sent:
                self.send_to_next_stage(buffer, count)
            self.wait()

    def try_symmetric_memory(self) -> str:
        """Uses it from now on where it is better, and returns a note for the user."""
        with self._group.under_deadline("the trial of NCCL's symmetric memory"):
            self._symmetric, note = try_symmetric_memory(
                self._stream, self._group, self._stage, self._dtype, self._plain_all_reduce
            )
        return note

    def wait(self) -> None:
        """Waits for the compute stream, and for the sends."""
        self._stream.wait()
        if self._outgoing:
            self._outgoing.stream.wait()

    def all_reduce(self, result: Address, part: Address, count: int) -> None:
        if self._symmetric and count <= self._symmetric.most_elements:
            self._symmetric(result, part, count)
        else:
            self._plain_all_reduce(result, part, count)

    def _plain_all_reduce(self, result: Address, part: Address, count: int) -> None:
        self._nccl.all_reduce(
            part, result, count, self._element, self._nccl.RedOp.Sum, self._stage, self._stream.handle
        )

    def all_gather(self, result: Address, part: Address, count: int) -> None:
        self._nccl.all_gather(part, result, count, self._element, self._stage, self._stream.handle)

    def broadcast(self, address: Address, num_bytes: int) -> None:
        """Gives every rank of the stage the bytes that its first rank has there."""
        kind = self._nccl.DataType.Uint8
        self._nccl.broadcast(address, address, num_bytes, kind, 0, self._stage, self._stream.handle)

    def send_to_next_stage(self, hidden: Address, count: int) -> None:
        """Sends a copy on a stream of its own, so that the next step need not wait for the next stage."""
        peer, share, outgoing = self._mapping.rank + self._mapping.layout.tp, self._share(count), self._outgoing
        assert outgoing is not None, "The collectives have not been warmed."
        self._stream.wait_for(outgoing.sent)
        self._stream.copy(outgoing.buffer, hidden + share.start * ELEMENT_BYTES, len(share) * ELEMENT_BYTES)
        self._stream.record(outgoing.copied)
        outgoing.stream.wait_for(outgoing.copied)
        self._nccl.send(outgoing.buffer, len(share), self._element, peer, self._replica, outgoing.stream.handle)
        outgoing.stream.record(outgoing.sent)

    def receive_from_previous_stage(self, hidden: Address, count: int) -> None:
        peer, share = self._mapping.rank - self._mapping.layout.tp, self._share(count)
        own = hidden + share.start * ELEMENT_BYTES
        self._nccl.recv(own, len(share), self._element, peer, self._replica, self._stream.handle)
        if len(share) < count:
            self.all_gather(hidden, own, len(share))

    def time_all_reduce(self) -> float:
        gpu, nccl = self._stream.gpu, self._nccl

        def sum_over_replica(values: Floats) -> Floats:
            buffer = gpu.upload(values)
            kind, stream = nccl.DataType.Float32, self._stream.handle
            nccl.all_reduce(buffer, buffer, len(values), kind, nccl.RedOp.Sum, self._replica, stream)
            return gpu.read(buffer, values.shape, np.float32)

        return check_all_reduce(self._mapping, sum_over_replica)

    def _share(self, count: int) -> range:
        """Returns the elements that this rank passes between stages. That is all of them if tp does not divide them."""
        size, rest = divmod(count, self._mapping.layout.tp)
        return range(count) if rest else range(self._mapping.tp_rank * size, (self._mapping.tp_rank + 1) * size)

    def _connect(self, group: MpiGroup, ranks: range) -> Any:
        """Returns a communicator of `ranks`. Every rank of the replica calls this, and names the group it joins."""
        own_id = bytes(self._nccl.get_unique_id()) if self._mapping.rank == ranks[0] else b""
        unique_id = self._nccl.UniqueId.from_buffer(bytearray(group.gather(own_id)[ranks[0]]))
        communicator = self._nccl.comm_init_rank(len(ranks), unique_id, ranks.index(self._mapping.rank))
        return self._stream.gpu.own(communicator, self._nccl.comm_abort)
