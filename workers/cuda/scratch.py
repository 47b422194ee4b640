"""Where an engine keeps what lies between its kernels. Engines run one at a time, so all of them share one area."""

from collections.abc import Mapping
from itertools import accumulate

from shardline.workers.cuda.driver import Address

ALIGNMENT = 256


class Scratch:
    def __init__(self, sizes: Mapping[object, int]) -> None:
        padded = (-(-size // ALIGNMENT) * ALIGNMENT for size in sizes.values())
        *offsets, self.num_bytes = accumulate(padded, initial=0)
        self._offsets = dict(zip(sizes, offsets, strict=True))

    def at(self, area: Address) -> dict[object, Address]:
        return {key: area + offset for key, offset in self._offsets.items()}
