"""How a layer declares a weight: the checkpoint's tensors that it is made of, and how ranks split them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from shardline.models.sharding import Axis, ModelShard

Item = TypeVar("Item")


@dataclass(frozen=True)
class Source:
    """A tensor in the checkpoint, or a band of its rows. Its axes are its sharding rule."""

    name: str
    axes: tuple[Axis, ...]
    above: tuple[Axis, ...] = ()
    """The bands of rows that a fused tensor has ahead of this one."""
    below: tuple[Axis, ...] = ()
    is_transposed: bool = False
    """Whether it is stored with its axes the other way round."""
    offset: float = 0.0
    """This is added to every element as it is read."""
    rounds: int = 1
    """The bands of a fused tensor take turns this many times, each with an equal share of its rows."""
    is_table: bool = False
    """Whether its rows are looked up. Training can change a single one, as when a token is added."""
    is_on_host: bool = False
    """Whether a GPU leaves it in host memory. That suits a huge table, of which a token reads a few short rows."""
    joined: "Source | None" = None
    """Where it lies in a checkpoint that joins it with its like in one tensor."""
    expert: int | None = None
    """Its index in `joined`, if that has a further first axis over the experts."""
    is_blank: bool = False
    """Whether zeros stand in its place. It then has the name of another tensor of its shape."""
    stored_shape: tuple[int, ...] | None = None
    """The tensor's own shape, if its elements are read in order as another. A convolution is so read as a matrix."""

    @property
    def full_shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor, with the axes in the order of `axes`."""
        rows = sum(axis.size for axis in (*self.above, self.axes[0], *self.below))
        return rows, *(axis.size for axis in self.axes[1:])

    def as_stored(self, by_axis: tuple[Item, ...]) -> tuple[Item, ...]:
        """Returns sizes or slices in the order of the stored tensor's axes."""
        return by_axis[::-1] if self.is_transposed else by_axis


@dataclass(frozen=True)
class ExpertSources:
    """The same sources for each of these experts. They are made when asked for, since a plan needs only their sizes."""

    templates: tuple[Source, ...]
    """Their names have braces for the expert's number."""
    experts: range

    def __len__(self) -> int:
        return len(self.experts) * len(self.templates)

    def __getitem__(self, index: int) -> Source:
        template, expert = self.templates[index % len(self.templates)], self.experts[index // len(self.templates)]
        return Source(template.name.format(expert), template.axes, joined=template.joined, expert=expert)

    def __iter__(self) -> Iterator[Source]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class Weight:
    """A tensor in a rank's memory: that rank's slices of `sources`, stacked along the first axis."""

    sources: tuple[Source, ...] | ExpertSources

    def __hash__(self) -> int:
        """Every operation of every step looks a weight up, and hashing all of its fields showed in the profile."""
        return hash(self.sources[0].name)

    @classmethod
    def named(cls, name: str, *axes: Axis) -> "Weight":
        return cls((Source(name, axes),))

    @classmethod
    def table(cls, name: str, rows: Axis, columns: Axis) -> "Weight":
        return cls((Source(name, (rows, columns), is_table=True),))

    @property
    def is_on_host(self) -> bool:
        return self.sources[0].is_on_host

    def shape(self, shard: ModelShard) -> tuple[int, ...]:
        if isinstance(self.sources, ExpertSources):
            sources, copies = self.sources.templates, len(self.sources.experts)
        else:
            sources, copies = self.sources, 1
        rows = copies * sum(shard.width(source.axes[0]) for source in sources)
        return rows, *(shard.width(axis) for axis in sources[0].axes[1:])


class RoundedCopy(Weight):
    """A weight that a GPU keeps in FP8, for results that only guide guesses. It equals no plain weight."""
