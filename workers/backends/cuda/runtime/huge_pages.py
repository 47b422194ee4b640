"""Host memory that is quick to pin. The driver's own takes six times as long, which matters at tens of gigabytes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import cdiv, round_up

PAGE_BYTES = 2 << 20
PART_BYTES = 64 << 20
"""A thread touches this much at a time."""


def touched_huge_pages(num_bytes: int) -> NDArray[np.uint8]:
    """Returns at least so many zeros, in whole pages. NumPy asks the kernel for huge ones for any large array."""
    size = round_up(num_bytes, PAGE_BYTES)
    memory = np.empty(size + PAGE_BYTES, np.uint8)
    aligned = memory[-memory.ctypes.data % PAGE_BYTES :][:size]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda part: part.fill(0), np.array_split(aligned, cdiv(size, PART_BYTES))))
    return aligned
