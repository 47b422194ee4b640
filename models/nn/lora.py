"""LoRA adapters, many in one batch. A rank has numbered slots for them, and `ops.lora` applies each token's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardline.models.nn.weights import Weight

LoraRanks = tuple[tuple[int, ...], ...]
"""The highest rank that each slot has room for, on each source of a weight. It is 0 for a source that is left alone."""


class LoraBand(NamedTuple):
    """What an adapter adds to the columns of a product that one source makes: `x @ shrink.T @ expand.T`.

    Where x is split between ranks, so is the sum inside the adapter, and the same all-reduce completes both.
    """

    first_column: int
    shrink: NDArray[Any]
    """[rank, in]"""
    expand: NDArray[Any]
    """[columns, rank], with the adapter's scale."""

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + len(self.expand))


AdapterMatrices = Mapping[Weight, Sequence[LoraBand]]
"""A rank's share of one adapter, by the weight that it adapts."""
LoadedAdapters = dict[int, AdapterMatrices]
"""The adapter in each slot, counted from 1."""


@dataclass(frozen=True)
class Lora:
    """The room for adapters that a model is built with."""

    ranks: Sequence[Mapping[str, int]]
    """Each slot's highest ranks, by the name of the tensor that they change."""

    def ranks_on(self, weight: Weight) -> LoraRanks | None:
        """Returns None if no slot may change the weight."""
        ranks = tuple(tuple(own.get(source.name, 0) for source in weight.sources) for own in self.ranks)
        return ranks if any(map(any, ranks)) else None
