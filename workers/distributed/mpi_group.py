"""The ranks of one replica, joined by MPI: step plans, sampled ids, and the CPU backend's tensors."""

import ctypes
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.sharding import RankMapping
from shardline.workers.distributed import pmi_server
from shardline.workers.distributed.all_reduce_check import check_all_reduce
from shardline.workers.distributed.libfabric import private_libfabric
from shardline.workers.distributed.stall import TRACKER
from shardline.workers.settings import RankPlacement, interface_of

Value = TypeVar("Value")


class Channel(IntEnum):
    PLAN = 1
    RESULT = 2
    HIDDEN = 3
    MASKS = 4
    JOB_RESULT = 5


def wait_until(is_ready: Callable[[], object]) -> None:
    """Poll, sleeping a fiftieth of the time waited so far. MPI's own waits spin, which would keep idle ranks busy."""
    start = time.monotonic()
    while not is_ready():
        waited = time.monotonic() - start
        if waited < 0.005:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, 0.003))


def load_mpi() -> None:
    """Loads the library, and does not start it."""
    import mpi4py

    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = False  # Finalising waits for every rank, and a replica usually ends because one is gone.
    import_module("mpi4py.MPI")


def _unlink_shared_memory() -> None:
    """Removes MPICH's shared memory files once every rank has mapped them.

    MPICH would do so only in finalising, so each replica would leave megabytes behind.
    """
    for path in re.findall(r"/dev/shm/mpich_\w+", Path("/proc/self/maps").read_text()):
        Path(path).unlink(missing_ok=True)


class MpiGroup:
    """A replica's ranks, for one thread at a time. A replica of one rank has no peers, and never starts MPI."""

    def __init__(self, mapping: RankMapping, placement: RankPlacement) -> None:
        self.mapping = mapping
        self._sending: deque[Any] = deque()
        if placement.rendezvous is None:
            return
        self._pmi = pmi_server.join(placement.rendezvous, mapping.rank)
        interface = interface_of(self._pmi.getsockname()[0]) if len(set(placement.nodes)) > 1 else "lo"
        os.environ.update(PMI_FD=str(self._pmi.fileno()), PMI_RANK=str(mapping.rank), PMI_SIZE=str(mapping.layout.size))
        with private_libfabric(interface):
            self._start_mpi()
        with TRACKER.track("MPI's first all-reduce"):
            check_all_reduce(mapping, self.sum_over_replica)

    def _start_mpi(self) -> None:
        load_mpi()
        from mpi4py import MPI

        with TRACKER.track("MPI's start"):
            # Through ctypes, which lets go of the GIL: on rank 0 the rendezvous answers from threads of this process.
            ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_SERIALIZED, ctypes.byref(ctypes.c_int()))
            self._in_place = MPI.IN_PLACE
            self._world = MPI.COMM_WORLD
            self._stage = self._world.Split(self.mapping.pp_rank, self.mapping.tp_rank)
        _unlink_shared_memory()

    @contextmanager
    def under_deadline(self, name: str) -> Iterator[None]:
        """Waits for all ranks, and then runs collectives that fail the start if they hang."""
        self.gather(None)
        with TRACKER.track(name):
            yield

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, on every rank."""
        if self.mapping.layout.size == 1:
            return [value]
        wait_until(self._world.Ibarrier().Test)  # Ranks may be minutes apart while they load.
        return self._world.allgather(value)

    def post(self, message: object, rank: int, channel: Channel) -> None:
        """Send without waiting, so that two ranks posting to each other cannot deadlock."""
        self._sending.append(self._world.isend(message, rank, channel))
        while self._sending and self._sending[0].Test():
            self._sending.popleft()

    def has_message(self, rank: int, channel: Channel) -> bool:
        return self._world.Iprobe(rank, channel)

    def take(self, rank: int, channel: Channel) -> Any:
        wait_until(lambda: self.has_message(rank, channel))
        return self._world.recv(None, rank, channel)

    def flush(self) -> None:
        while self._sending:
            wait_until(self._sending.popleft().Test)

    def sum_over_stage(self, x: Floats) -> Floats:
        """Sums the values over the ranks of this stage, in place."""
        if self.mapping.layout.tp > 1:
            wait_until(self._stage.Iallreduce(self._in_place, x).Test)
        return x

    def sum_over_replica(self, x: Floats) -> Floats:
        wait_until(self._world.Iallreduce(self._in_place, x).Test)
        return x

    def join_columns(self, x: Floats) -> Floats:
        """Returns the [rows, width] of each rank of the stage, side by side."""
        if self.mapping.layout.tp == 1:
            return x
        parts = np.empty((self.mapping.layout.tp, *x.shape), np.float32)
        wait_until(self._stage.Iallgather(x, parts).Test)
        return np.concatenate(parts, axis=1)

    def broadcast_over_stage(self, x: Ints) -> Ints:
        """Gives every rank of the stage the values of its first rank, in place."""
        if self.mapping.layout.tp > 1:
            wait_until(self._stage.Ibcast(x).Test)
        return x

    def send_to_next_stage(self, x: Floats) -> None:
        wait_until(self._world.Isend(x, self.mapping.rank + self.mapping.layout.tp, Channel.HIDDEN).Test)

    def receive_from_previous_stage(self, shape: tuple[int, int]) -> Floats:
        x = np.empty(shape, np.float32)
        wait_until(self._world.Irecv(x, self.mapping.rank - self.mapping.layout.tp, Channel.HIDDEN).Test)
        return x
