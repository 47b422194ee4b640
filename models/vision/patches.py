"""The order in which a tower takes a picture's patches, and what it needs to know of each.

The patches of a token are neighbours in that order, so a connector merges them by reading several rows as one. The
tokens of a window are neighbours too, so attention within windows is attention within runs of rows.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.families.towers.spec import AxialRope, PatchFormat, PositionTable, Vision

NUM_TAPS = 4


@dataclass(frozen=True, eq=False)
class PatchOrder:
    places: Ints
    """[patches, 2]: the row and the column of each patch."""
    tokens: Ints
    """For each token in the tower's order, its index in the prompt's, which is row by row."""
    windows: Ints
    """The number of patches in each window."""
    taps: Ints
    """[patches, NUM_TAPS]: the rows of the table of positions that are summed, each times its share."""
    shares: Floats

    @classmethod
    def of(cls, vision: Vision, height: int, width: int) -> "PatchOrder":
        merge, shape = vision.merge, (height // vision.token_side, width // vision.token_side)
        cells = np.indices(shape, np.int32).reshape(2, -1).T
        windows = (cells // (vision.window or max(shape))) @ (shape[1], 1)
        tokens = np.argsort(windows, kind="stable").astype(np.int32)
        places = (cells[tokens, None] * merge + np.indices((merge, merge), np.int32).reshape(2, -1).T).reshape(-1, 2)
        lengths = np.unique_counts(windows).counts.astype(np.int32) * merge**2
        return cls(places, tokens, lengths, *_taps(vision.positions, places))


class Pairs(NamedTuple):
    """For each pair of a head that turns: its two dimensions, its column of `places`, and its radians per patch."""

    first: Ints
    second: Ints
    axes: Ints
    frequencies: Floats


def rotated_pairs(rope: AxialRope, head_size: int) -> Pairs:
    quarter, pairs = head_size // 4, np.arange(head_size // 2, dtype=np.int32)
    part, within = np.divmod(pairs, quarter)
    frequencies = (rope.theta ** -(within / quarter)).astype(np.float32)
    if rope.in_halves:
        return Pairs(pairs + part * quarter, pairs + (part + 1) * quarter, 1 - part, frequencies)
    return Pairs(pairs, pairs + 2 * quarter, part, frequencies)


def pixel_sources(patches: PatchFormat) -> Ints:
    """Returns [numbers of a row, 3]: the row, the column and the channel within its patch that each is made from."""
    size = patches.size
    if patches.channels_last:
        return np.indices((size, size, 3), np.int32).reshape(3, -1).T
    repeated = np.indices((3, patches.frames or 1, size, size), np.int32).reshape(4, math.prod(patches.shape))
    return repeated[[2, 3, 0]].T


def _taps(table: PositionTable | None, places: Ints) -> tuple[Ints, Floats]:
    taps, shares = np.zeros((len(places), NUM_TAPS), np.int32), np.zeros((len(places), NUM_TAPS), np.float32)
    if table and table.by_axis:
        taps[:, :2], shares[:, :2] = places[:, ::-1] + (0, table.side), 1
    elif table:  # The interpolation is bilinear, with the corners of the grid at those of the picture.
        at = places * (table.side - 1) / np.maximum(places.max(axis=0), 1)
        for tap, corner in enumerate(np.ndindex(2, 2)):
            near = np.floor(at) + corner
            taps[:, tap] = np.minimum(near, table.side - 1) @ (table.side, 1)
            shares[:, tap] = (1 - abs(at - near)).prod(axis=1)
    return taps, shares
