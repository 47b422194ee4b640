"""The tensor operations that layers are written against. Each backend implements them once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from shardline.models.sharding import Axis, Shard

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Source:
    """A tensor in the checkpoint. Its axes are its sharding rule."""

    name: str
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Weight:
    """A tensor in a rank's memory: that rank's slices of `sources`, stacked along the first axis."""

    sources: tuple[Source, ...]

    def __hash__(self) -> int:
        """Every operation of every step looks a weight up, and hashing all of its fields showed in the profile."""
        return hash(self.sources[0].name)

    @classmethod
    def named(cls, name: str, *axes: Axis) -> "Weight":
        return cls((Source(name, axes),))

    def shape(self, shard: Shard) -> tuple[int, ...]:
        rows = sum(shard.width(source.axes[0]) for source in self.sources)
        return rows, *(shard.width(axis) for axis in self.sources[0].axes[1:])


class Arithmetic(Protocol[Tensor]):
    """What a TensorRT engine can compute. Every tensor is [tokens, width], and each row is computed by itself."""

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """x @ weight.T, for a weight of [out, in]."""

    def add_bias(self, x: Tensor, bias: Weight) -> Tensor: ...

    def rms_norm(self, x: Tensor, scale: Weight, eps: float) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def multiply(self, a: Tensor, b: Tensor) -> Tensor: ...

    def silu(self, x: Tensor) -> Tensor: ...


class Ops(Arithmetic[Tensor], Protocol[Tensor]):
    """Adds the external operations: an engine ends at each, and another begins after it."""

    def embed(self, table: Weight) -> Tensor:
        """The rows of the step's token ids; zeros for ids outside this rank's vocabulary."""

    def attention(self, qkv: Tensor, layer: int) -> Tensor:
        """Rotate queries and keys, append keys and values to the rank's `layer`-th cache, and attend causally."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the tensor-parallel group."""


def stack(names: Sequence[tuple[str, Axis]], *rest: Axis) -> Weight:
    """One weight from several that read the same input, so that one matmul serves them all."""
    return Weight(tuple(Source(name, (axis, *rest)) for name, axis in names))
