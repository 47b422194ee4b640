"""Times the collectives of a replica's steps, with the library that its backend uses, on ranks that load no model."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from shardline.models.arrays import ELEMENT_BYTES
from shardline.models.sharding import RankMapping
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.settings import RankPlacement, ReplicaSettings

SMALL_BYTES = 8 << 10
"""One token's hidden state, in a model of width 4,096."""
LARGE_BYTES = 16 << 20
SMALL_REPEATS = 20
ROUNDS = 4
"""The fastest counts, so the first may be spent on connecting."""


@dataclass(frozen=True)
class CollectiveSpeeds:
    """The speeds of a replica's slowest stage. A figure is None if the layout has no such collective."""

    all_reduce_us: float | None = None
    all_reduce_gbps: float | None = None
    """The bus bandwidth of a large all-reduce: what each rank of a ring would have to send."""
    send_gbps: float | None = None
    """From a stage to the next, for a message that each of its ranks holds."""


class CollectiveTimer(Protocol):
    """Each method returns the seconds that its work took on this rank."""

    def all_reduce(self, num_bytes: int, repeats: int) -> float: ...

    def send(self) -> float:
        """Sends LARGE_BYTES to the next stage."""

    def receive(self) -> float: ...


class MpiTimer:
    def __init__(self, group: MpiGroup) -> None:
        self._group, self._values = group, np.zeros(LARGE_BYTES // 4, np.float32)

    def all_reduce(self, num_bytes: int, repeats: int) -> float:
        values = self._values[: num_bytes // self._values.itemsize]
        return _time(lambda: [self._group.sum_over_stage(values) for _ in range(repeats)])

    def send(self) -> float:
        return _time(lambda: self._group.send_to_next_stage(self._values))

    def receive(self) -> float:
        return _time(lambda: self._group.receive_from_previous_stage((1, len(self._values))))


class NcclTimer:
    """As in a step, all-reduces run in a CUDA graph and sends run outside one."""

    def __init__(self, group: MpiGroup, settings: ReplicaSettings, placement: RankPlacement) -> None:
        from shardline.workers.backends.cuda.runtime.driver import Gpu, Stream
        from shardline.workers.backends.cuda.runtime.nccl import Collectives, MessageSizes, configure_nccl

        configure_nccl(settings, placement)
        self._stream = Stream(Gpu(placement.gpu))
        self._buffer = self._stream.gpu.allocate(LARGE_BYTES)
        with group.under_deadline("NCCL's start"):
            self._collectives = Collectives(self._stream, group, "bfloat16")
        counts, mapping = [LARGE_BYTES // ELEMENT_BYTES], group.mapping
        received, sent = ([] if is_end else counts for is_end in (mapping.is_first_stage, mapping.is_last_stage))
        self._collectives.warm(MessageSizes([], [], received, sent))

    def all_reduce(self, num_bytes: int, repeats: int) -> float:
        def enqueue() -> None:
            for _ in range(repeats):
                self._collectives.all_reduce(self._buffer, self._buffer, num_bytes // ELEMENT_BYTES)

        replay = self._stream.warm_and_capture(enqueue)
        replay()  # The ranks finish capturing at different times, and this brings them together again.
        return self._stream.time(replay)

    def send(self) -> float:
        return self._time_transfer(self._collectives.send_to_next_stage)

    def receive(self) -> float:
        return self._time_transfer(self._collectives.receive_from_previous_stage)

    def _time_transfer(self, transfer: Callable[[int, int], None]) -> float:
        def transfer_and_wait() -> None:
            transfer(self._buffer, LARGE_BYTES // ELEMENT_BYTES)
            self._collectives.wait()

        return _time(transfer_and_wait)


def time_collectives(settings: ReplicaSettings, mapping: RankMapping, placement: RankPlacement) -> CollectiveSpeeds:
    """Every rank of the replica calls this, and gets the same figures. Its process cannot load a model afterwards."""
    group, tp, pp = MpiGroup(mapping, placement), mapping.layout.tp, mapping.layout.pp
    timer: CollectiveTimer = MpiTimer(group) if settings.device == "cpu" else NcclTimer(group, settings, placement)

    def seconds(name: str, run: Callable[[], float]) -> float:
        rounds = []
        for _ in range(ROUNDS):
            with group.under_deadline(name):
                own = run()
            rounds.append(max(group.gather(own)))
        return min(rounds)

    def send_seconds(stage: int) -> float:
        run = {stage: timer.send, stage + 1: timer.receive}.get(mapping.pp_rank, lambda: 0.0)
        return seconds(f"a send from stage {stage} to stage {stage + 1}", run)

    latency = bandwidth = send = None
    if tp > 1:
        small = seconds("a small all-reduce", partial(timer.all_reduce, SMALL_BYTES, SMALL_REPEATS))
        large = seconds("a large all-reduce", partial(timer.all_reduce, LARGE_BYTES, 1))
        latency, bandwidth = 1e6 * small / SMALL_REPEATS, 2 * (tp - 1) / tp * 8 * LARGE_BYTES / large / 1e9
    if pp > 1:
        send = 8 * LARGE_BYTES / max(map(send_seconds, range(pp - 1))) / 1e9
    return CollectiveSpeeds(latency, bandwidth, send)


def _time(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
