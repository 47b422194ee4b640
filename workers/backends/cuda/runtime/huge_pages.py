"""Host memory that is quick to pin. The driver's own takes six times as long, which matters at tens of gigabytes."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import cdiv, round_up

PAGE_BYTES = 2 << 20
PART_BYTES = 64 << 20
"""A thread touches this much at a time."""


def touched_huge_pages(num_bytes: int) -> NDArray[np.uint8]:
    """Returns at least so many zeros, in whole pages.

    They are mapped, since the heap can lie so low that a launch would take an address in it for a count.
    """
    size = round_up(num_bytes, PAGE_BYTES)
    mapping = mmap.mmap(-1, size + PAGE_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel may be built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    aligned = memory[-memory.ctypes.data % PAGE_BYTES :][:size]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda part: part.fill(0), np.array_split(aligned, cdiv(size, PART_BYTES))))
    return aligned
