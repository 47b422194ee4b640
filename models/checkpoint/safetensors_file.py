"""Finds the tensors of a safetensors file, and reads them.

They are read in large pieces and never mapped, because on a network disk each page fault is a round trip. They are not
buffered either. Python's buffer has the file system's block size, which may be megabytes, and any read fills it.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from shardline.models.errors import InputError, ShardlineError
from shardline.models.quantization.stored import STORED_DTYPES

LENGTH_BYTES = 8
"""The size of the number that opens a file, which is its header's length. Offsets count from the header's end."""
BAND_BYTES = 8 << 20
"""The size of one read, where rows have to be cut or converted."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor, as its file's header describes it."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    file_state: tuple[int, int]
    """The size and the modification time that the file had when its header was read."""

    def at(self, index: int) -> "StoredTensor":
        """Returns the tensor at one index of the first axis."""
        size, name = self.size // self.shape[0], f"{self.name}[{index}]"
        return replace(self, name=name, shape=self.shape[1:], offset=self.offset + index * size, size=size)

    def read(self, *slices: slice) -> NDArray[Any]:
        """Returns a part of the tensor, or all of it. The safetensors library cannot hand FP8 to NumPy."""
        sizes = (len(range(size)[each]) for size, each in zip(self.shape, slices, strict=False))
        result = np.empty((*sizes, *self.shape[len(slices) :]), STORED_DTYPES[self.dtype])
        self.read_into(np.atleast_1d(result), *slices)
        return result

    def read_into(self, result: NDArray[Any], rows: slice = slice(None), *others: slice) -> None:
        """Fills `result` with a part of the tensor, converted to the type of `result`.

        Whole rows of the stored type go straight into it. Anything else passes through a buffer, a band at a time.
        """
        first, row_shape, dtype = rows.start or 0, self.shape[1:], STORED_DTYPES[self.dtype]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        offset = self.offset + first * row_bytes
        with self._open() as file:
            if result.dtype == dtype and result.shape[1:] == row_shape and result.flags.c_contiguous:
                _fill(result, file, offset)
                return
            step = max(1, BAND_BYTES // row_bytes)
            buffer = np.empty((min(step, len(result)), *row_shape), dtype)
            for start in range(0, len(result), step):
                _fill(band := buffer[: len(result) - start], file, offset + start * row_bytes)
                result[start : start + step] = band[:, *others]

    def read_rows(self, rows: Sequence[int]) -> bytes:
        """Returns a few rows that lie far apart, as they are stored."""
        content = np.empty((len(rows), self.size // self.shape[0]), np.uint8)
        with self._open() as file:
            for row, values in zip(rows, content, strict=True):
                _fill(values, file, self.offset + row * values.nbytes)
        return content.tobytes()

    def read_bytes(self) -> bytes:
        """Returns the tensor as it is stored, whatever its type."""
        with self._open() as file:
            _fill(content := np.empty(self.size, np.uint8), file, self.offset)
        return content.tobytes()

    @contextmanager
    def _open(self) -> Iterator[int]:
        """Opens the file for one thread. If it has changed, the rank would hold a mixture under the old digests."""
        try:
            with self.path.open("rb", buffering=0) as file:
                yield file.fileno()
                has_changed = state_of(file.fileno()) != self.file_state
        except EOFError:  # A network disk may go on reporting the old size for a while.
            has_changed = True
        except OSError as error:
            raise ShardlineError(f"{self.path} cannot be read: {error.strerror}. Check it and its disk.") from None
        if has_changed:
            raise ShardlineError(f"{self.path} changed while it was being read. Start again once it is written.")


def _fill(array: NDArray[Any], file: int, offset: int) -> None:
    """One call may return fewer bytes than were asked for, and never returns more than 2 GB."""
    rest = array.reshape(-1).view(np.uint8).data
    while rest:
        if not (count := os.preadv(file, [rest], offset)):
            raise EOFError
        rest, offset = rest[count:], offset + count


def refuse_broken_link(path: Path) -> None:
    """Refuses a link whose target is gone, as in a snapshot that was copied out of the Hub's cache."""
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to {path.readlink()}, which is missing. Copy the folder with `cp -rL`.")


def state_of(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_size, status.st_mtime_ns


def read_header(path: Path) -> list[StoredTensor]:
    refuse_broken_link(path)
    if not path.is_file():
        raise InputError(f"{path} is missing. Weights are read from safetensors files only, never from pickles.")
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # The library checks the header against the file.
            header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
            start, state = file.tell(), state_of(file.fileno())
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Download or export it again, or in a git clone run `git lfs pull`."
        ) from None
    header.pop("__metadata__", None)
    return [
        StoredTensor(path, name, entry["dtype"], tuple(entry["shape"]), start + first, last - first, state)
        for name, entry in sorted(header.items())
        for first, last in [entry["data_offsets"]]
    ]
