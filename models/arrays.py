"""The array types and the integer arithmetic that every package uses."""

from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Index = NDArray[np.intp]
Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]
"""A picture of shape [height, width, 3], in RGB."""
Masks = NDArray[np.uint32]
"""Token masks of shape [rows, words]. Bit `id % 32` of word `id // 32` is set if the token is allowed."""


ELEMENT_BYTES = 2
"""The size of a bfloat16 or a float16, which a GPU computes in."""

Counts = TypeVar("Counts", int, Ints)


def cdiv(count: Counts, divisor: Counts | int) -> Counts:
    """Returns the quotient, rounded up."""
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return cdiv(count, multiple) * multiple


def as_index(values: Ints) -> Index:
    """Returns the values for repeated indexing. NumPy would cast them at each use, which costs five small look-ups."""
    return values.astype(np.intp)


@lru_cache(maxsize=16)
def repeated(value: int, count: int) -> Ints:
    """Returns `count` times the value. The array is shared and read-only, so that no step makes it anew."""
    return _read_only(np.full(count, value, np.int32))


@lru_cache(maxsize=16)
def ascending(count: int) -> Ints:
    """Returns range(count), in an array that is shared and read-only."""
    return _read_only(np.arange(count, dtype=np.int32))


def _read_only(values: Ints) -> Ints:
    values.flags.writeable = False
    return values


def runs(starts: Ints, lengths: Ints) -> Ints:
    """Returns range(start, start + length) for each pair, end to end."""
    ends = lengths.cumsum(dtype=np.int32)
    shifts: Ints = (starts - ends + lengths).astype(np.int32, copy=False).repeat(lengths)
    return np.arange(len(shifts), dtype=np.int32) + shifts
