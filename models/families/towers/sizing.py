"""The sizes that each family scales a picture to. They follow from its size alone, and so are known before decoding."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shardline.models.arrays import round_up

LONGEST_TILED_EDGE = 4096


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Fit:
    """What becomes of one picture. Each of its pieces goes through the tower by itself."""

    steps: tuple[Size, ...]
    """It is scaled to each of these in turn."""
    tile: int = 0
    """If this is not 0, the result is cut into squares of this side. A copy of the whole at that size follows them."""

    @property
    def corners(self) -> list[tuple[int, int]]:
        """The left and the top of each tile, row by row."""
        width, height = self.steps[-1]
        return [(x, y) for y in range(0, height, self.tile) for x in range(0, width, self.tile)] if self.tile else []

    @property
    def pieces(self) -> list[Size]:
        return [Size(self.tile, self.tile)] * (len(self.corners) + 1) if self.tile else [self.steps[-1]]


@dataclass(frozen=True)
class Square:
    side: int

    @property
    def max_area(self) -> int:
        """The most pixels that a piece has."""
        return self.side**2

    def fit(self, size: Size) -> Fit:
        return Fit((Size(self.side, self.side),))


@dataclass(frozen=True)
class Tiles:
    """The longer edge is scaled to a fixed length, and then both edges up to whole tiles."""

    longest_edge: int
    tile: int
    is_split: bool
    """Without this, the picture is squeezed into one tile."""

    @property
    def max_area(self) -> int:
        return self.tile**2

    def fit(self, size: Size) -> Fit:
        longer = min(self.longest_edge, LONGEST_TILED_EDGE)
        shorter = max(1, round_up(_shorter_edge(size, longer), 2))
        first = Size(longer, shorter) if size.width >= size.height else Size(shorter, longer)
        longer = round_up(max(first), self.tile)
        shorter = round_up(max(1, _shorter_edge(first, longer)), self.tile)
        if not self.is_split or longer == self.tile:
            return Fit((first, Size(self.tile, self.tile)))
        return Fit((first, Size(longer, shorter) if first.width >= first.height else Size(shorter, longer)), self.tile)


@dataclass(frozen=True)
class AreaRange:
    """The picture keeps about its own size, in multiples of `unit`, unless that puts its area out of range."""

    unit: int
    min_area: int
    max_area: int

    def fit(self, size: Size) -> Fit:
        unit, area = self.unit, math.prod(size)
        width, height = (round(edge / unit) * unit for edge in size)
        if width * height > self.max_area:
            width, height = (math.floor(edge / math.sqrt(area / self.max_area) / unit) * unit for edge in size)
        elif width * height < self.min_area:
            width, height = (math.ceil(edge * math.sqrt(self.min_area / area) / unit) * unit for edge in size)
        return _within(width, height, unit, self.max_area)


@dataclass(frozen=True)
class FixedArea:
    """The picture is scaled up or down to the most multiples of `unit` that fit in an area."""

    unit: int
    max_area: int

    def fit(self, size: Size) -> Fit:
        factor = math.sqrt(self.max_area / math.prod(size))
        width, height = (math.floor(factor * edge / self.unit) * self.unit for edge in size)
        return _within(width, height, self.unit, self.max_area)


Sizing = Square | Tiles | AreaRange | FixedArea


def _shorter_edge(size: Size, longer: int) -> int:
    """It rounds as the models' own processors do, since a pixel more or less can add a row of tiles."""
    ratio = size.width / size.height
    return int(longer / ratio if size.width >= size.height else longer * ratio)


def _within(width: int, height: int, unit: int, max_area: int) -> Fit:
    """A thin strip is widened to one unit, and its length then gives way."""
    shorter = max(min(width, height), unit)
    longer = max(min(max(width, height), max_area // shorter // unit * unit), unit)
    return Fit((Size(longer, shorter) if width >= height else Size(shorter, longer),))
