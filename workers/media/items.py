"""A picture or an encoder's input as an engine takes it, and its part in the hashes of a prefix."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class MediaItem:
    """What a tower reads in one go, such as a picture or a tile of one. Its output stands for a run of tokens.

    The input of an encoder-decoder is one too. Its offset is 0, and its length counts the encoder's rows.
    """

    digest: bytes
    """It is equal only for items that give the same output."""
    data: NDArray[Any]
    offset: int
    """The position of its first token. It has a part in the KV of every token from there on."""
    length: int
    columns: int = 1
    """How many of its tokens lie side by side."""

    @classmethod
    def of(cls, data: NDArray[Any], offset: int, length: int, columns: int = 1) -> "MediaItem":
        digest = sha256(repr((data.dtype, data.shape)).encode())
        digest.update(np.ascontiguousarray(data).data)
        return cls(digest.digest(), data, offset, length, columns)

    @property
    def end(self) -> int:
        return self.offset + self.length


def media_marks(media: Iterable[MediaItem], block_size: int) -> dict[int, bytes]:
    """Returns what a block's hash covers after its tokens, for each block in which items begin."""
    marks: dict[int, bytes] = {}
    for item in media:
        index, place = item.offset // block_size, np.int32(~item.offset)  # It is negative, and so unlike any token.
        marks[index] = marks.get(index, b"") + place.tobytes() + item.digest
    return marks
