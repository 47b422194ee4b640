"""Decides the size of a pool that has `replicas: {min, max}`, from the load of its own replicas. Pure.

The marks for growing and for shrinking are far apart, and each must hold over a window of time that begins anew with
every change in the pool. So a pool that has just shrunk is not at once under pressure, and a new replica has its effect
before another is added.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from shardline.cluster.topology.pool import Scaling

LONG_QUEUE = 1.0
SHORT_QUEUE = 0.1
"""Waiting requests for each replica, on average."""
FULL_CACHE = 0.85
ROOMY = 0.5
"""The share of their KV blocks, and of `max_running`, that the remaining replicas may need after one has gone."""


@dataclass(frozen=True)
class Pressure:
    """On one serving replica at one moment."""

    running: int
    waiting: int
    kv_share: float
    slot_share: float


class Scaler:
    def __init__(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self._samples: deque[tuple[float, Pressure]] = deque()
        """Times, each with the sum over the serving replicas."""
        self._shape, self._since = (0, 0), 0.0

    def size(self, now: float, size: int, replicas: Sequence[Pressure]) -> int:
        """The size to have from now on. `replicas` are those of the `size` that serve."""
        scaling, serving = self._scaling, len(replicas)
        if (size, serving) != self._shape:
            self._shape, self._since = (size, serving), now
            self._samples.clear()
        if not replicas:
            return size
        self._samples.append((now, _total(replicas)))
        while self._samples[0][0] < now - max(scaling.up_after_s, scaling.down_after_s):
            self._samples.popleft()
        if serving == size and (window := self._window(now, scaling.up_after_s)) and (more := _growth(window, size)):
            return min(size + more, scaling.max)
        if size > scaling.min and (window := self._window(now, scaling.down_after_s)):
            return size - _can_spare_one(window, min(size - 1, serving))
        return size

    def _window(self, now: float, seconds: float) -> list[Pressure]:
        """Empty until the pool has been as it is for that long."""
        return [sample for at, sample in self._samples if at >= now - seconds] if now - self._since >= seconds else []


def _total(replicas: Sequence[Pressure]) -> Pressure:
    return Pressure(
        sum(each.running for each in replicas),
        sum(each.waiting for each in replicas),
        sum(each.kv_share for each in replicas),
        sum(each.slot_share for each in replicas),
    )


def _growth(window: Sequence[Pressure], size: int) -> int:
    """Enough replicas to run the queue, but at most as many again."""
    waiting, running = fmean(each.waiting for each in window), fmean(each.running for each in window)
    if waiting >= LONG_QUEUE * size:
        return min(size, math.ceil(size * waiting / max(1.0, running)))
    return int(fmean(each.kv_share for each in window) >= FULL_CACHE * size)


def _can_spare_one(window: Sequence[Pressure], remaining: int) -> bool:
    peak = max(max(each.kv_share, each.slot_share) for each in window)
    return peak <= ROOMY * remaining and fmean(each.waiting for each in window) <= SHORT_QUEUE * remaining
