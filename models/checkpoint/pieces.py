"""Says where a rank's rows of a weight lie in the stored tensors, and cuts them into pieces that are read apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from shardline.models.arrays import Counts, Ints, cdiv
from shardline.models.nn.weights import Source, Weight
from shardline.models.quantization.formats import Shape
from shardline.models.sharding import ModelShard


class SourceRows(NamedTuple):
    source: Source
    of_source: slice
    """It counts from the first of the rank's rows of the source."""
    of_piece: slice


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a rank's weight. They may be a part of one large tensor, or span several small ones."""

    first_row: int
    shape: Shape
    contents: list[SourceRows]
    """Rows that none of these covers are padding or blank, and hold zeros."""

    @classmethod
    def whole(cls, shard: ModelShard, weight: Weight) -> Self:
        stacked = _stacked(shard, weight)
        contents = [SourceRows(source, slice(count), slice(top, top + count)) for source, top, count in stacked]
        return cls(0, weight.shape(shard), contents)

    @classmethod
    def cut(cls, shard: ModelShard, weight: Weight, piece_rows: int) -> list[Self]:
        """Returns the pieces that begin at each multiple of `piece_rows`, except those that hold only zeros."""
        num_rows, *rest = weight.shape(shard)
        pieces = [cls(row, (min(piece_rows, num_rows - row), *rest), []) for row in range(0, num_rows, piece_rows)]
        for source, top, count in _stacked(shard, weight):
            for piece in pieces[top // piece_rows : cdiv(top + count, piece_rows)]:
                first = piece.first_row
                start, stop = max(top, first), min(top + count, first + piece_rows)
                piece.contents.append(
                    SourceRows(source, slice(start - top, stop - top), slice(start - first, stop - first))
                )
        return [piece for piece in pieces if piece.contents]


def _stacked(shard: ModelShard, weight: Weight) -> Iterator[tuple[Source, int, int]]:
    """Yields each source that the rank reads anything of, with its first row in the weight and its number of rows."""
    top = 0
    for source in weight.sources:
        if (count := len(shard.span(source.axes[0]))) and not source.is_blank:
            yield source, top, count
        top += shard.width(source.axes[0])


def own_slices(shard: ModelShard, source: Source, rows: slice = slice(None)) -> tuple[slice, ...]:
    """Returns where these of a rank's rows lie in the whole tensor, with the axes in the order of `source.axes`.

    Where bands take turns, the slice of rows includes those of the other bands, and `own_rows` picks from it.
    """
    first, *rest = (shard.span(axis) for axis in source.axes)
    stored_rows = slice(_stored_row(source, first[rows].start), _stored_row(source, first[rows].stop - 1) + 1)
    return stored_rows, *(slice(span.start, span.stop) for span in rest)


def own_rows(shard: ModelShard, source: Source, rows: slice = slice(None)) -> slice | Ints:
    if source.rounds == 1:
        return slice(None)
    stored_rows: Ints = _stored_row(source, np.array(shard.span(source.axes[0])[rows], np.int32))
    stored_rows -= stored_rows[0]
    return stored_rows


def _stored_row(source: Source, row: Counts) -> Counts:
    each_round, above = source.axes[0].size // source.rounds, sum(axis.size for axis in source.above)
    return row // each_round * (source.full_shape[0] // source.rounds) + above // source.rounds + row % each_round
