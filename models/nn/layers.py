"""The layers that every family is made of, written once for every backend and layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.names import MlpNames, WeightNames
from shardline.models.families.registry import find_family
from shardline.models.layer_configs import Activation
from shardline.models.nn.lora import Lora, LoraRanks
from shardline.models.nn.ops import ExpertVectors, Ops, Projection, RecurrentWeights, RowOps, Tensor
from shardline.models.nn.spec import MlpSpec
from shardline.models.nn.weights import ExpertSources, Source, Weight
from shardline.models.sharding import Axis, ModelShard, Split

Names = TypeVar("Names")


class Band(NamedTuple):
    """A projection's name in the checkpoint, and the axis that its outputs run over."""

    name: str
    axis: Axis
    rounds: int = 1
    """The projections that are stored under its name take turns this many times."""


class Layer:
    def parts(self) -> Iterator[object]:
        """Yields its attributes, and the parts of the layers among them."""
        for part in vars(self).values():
            if isinstance(part, Layer):
                yield from part.parts()
            yield part

    def weights(self) -> Iterator[Weight]:
        for part in self.parts():
            if isinstance(part, Weight):
                yield part
            elif isinstance(part, ExpertVectors | RecurrentWeights):
                yield from filter(None, part)


@dataclass(frozen=True)
class Linear(Layer):
    weight: Weight
    bias: Weight | None
    lora: LoraRanks | None
    is_partial: bool
    """Whether its input is split between ranks, so that each rank computes a part of the sum."""

    def __call__(
        self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None = None, activation: Activation | None = None
    ) -> Tensor:
        if not self.is_partial:
            return ops.linear(x, self.projection(ops, x, residual), activation)
        assert activation is None
        total = ops.all_reduce(self.own_part(ops, x))
        return total if residual is None and self.bias is None else ops.add(total, residual, self.bias)

    def own_part(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        """Returns this rank's part of the sum, without the bias."""
        return ops.linear(x, self.projection(ops, x)._replace(bias=None))

    def projection(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None = None) -> Projection[Tensor]:
        return Projection(self.weight, self.bias, ops.lora(x, self.weight, residual) if self.lora else residual)


class Norm(Layer):
    def __init__(self, config: ModelConfig, name: str, axis: Axis | None = None) -> None:
        axis, self.eps = axis or Axis(config.hidden_size), config.norm_eps
        self.scale = Weight((Source(f"{name}.weight", (axis,), offset=config.norm_offset),))
        self.bias = Weight.named(f"{name}.bias", axis) if config.norm == "layer" else None
        self._centres = config.norm == "layer_without_bias"

    def __call__(self, ops: RowOps[Tensor], x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.norm(ops.centre(x) if self._centres else x, self.scale, self.bias, self.eps, residual)

    def by_group(self, ops: Ops[Tensor], x: Tensor, size: int) -> Tensor:
        return ops.group_norm(x, self.scale, size, self.eps)


class Scope:
    """Makes the parts of one of a model's numbered layers, from their names within it."""

    def __init__(
        self, shard: ModelShard, layer: int | None, lora: Lora | None = None, names: WeightNames | None = None
    ) -> None:
        """With no layer, it makes the parts outside the layers, from their whole names. A tower gives its `names`."""
        family = find_family(shard.config.architecture)
        self.shard, self.config, self.names = shard, shard.config, names or family.names
        self.hidden = Axis(shard.config.hidden_size)
        self.prefix = "" if layer is None else self.names.layer.format(layer) + "."
        self._is_transposed, self._lora = family.stores_transposed, lora

    def named(self, names: Names | None, field: str) -> Names:
        """Returns the names of a part that the config asks for, which a plug-in may have left out."""
        if names is None:
            raise InputError(f"The family of {self.config.architecture} must give '{field}' among its weights' names.")
        return names

    def norm(self, name: str, axis: Axis | None = None) -> Norm:
        return Norm(self.config, self.prefix + name, axis)

    def tensor(self, name: str, *axes: Axis) -> Weight:
        return Weight.named(self.prefix + name, *axes)

    def bands(self, outputs: Sequence[Band], *reads: Axis) -> list[Source]:
        """Returns the sources of projections that read the same input. Those of one name are stored fused."""
        sources = []
        for index, (name, axis, rounds) in enumerate(outputs):
            above, below = (
                tuple(other.axis for other in side if other.name == name)
                for side in (outputs[:index], outputs[index + 1 :])
            )
            path = f"{self.prefix}{name}.weight"
            sources.append(Source(path, (axis, *reads), above, below, self._is_transposed, rounds=rounds))
        return sources

    def fused(self, bands: Sequence[Source], has_bias: bool = False) -> Linear:
        """Makes one matmul of these bands."""
        weight = Weight(tuple(bands))
        lora = self._lora.ranks_on(weight) if self._lora else None
        return Linear(weight, bias_of(weight) if has_bias else None, lora, self.shard.splits(bands[0].axes[1]))

    def linear(self, name: str, writes: Axis, reads: Axis, has_bias: bool = False) -> Linear:
        return self.fused(self.bands([Band(name, writes)], reads), has_bias)


def bias_of(weight: Weight) -> Weight:
    def bias(source: Source) -> Source:
        name, joined = source.name.removesuffix("weight") + "bias", source.joined and bias(source.joined)
        return replace(source, name=name, axes=source.axes[:1], is_transposed=False, joined=joined)

    if isinstance(sources := weight.sources, ExpertSources):
        return Weight(replace(sources, templates=tuple(map(bias, sources.templates))))
    return Weight(tuple(map(bias, sources)))


class Mlp(Layer):
    """An MLP, which is gated if the family names a gate. Its names may be those of a shared expert."""

    def __init__(self, scope: Scope, spec: MlpSpec, names: MlpNames | None = None) -> None:
        names = names or MlpNames(scope.names.gate, scope.names.up, scope.names.down)
        inner = Axis(spec.intermediate_size, Split.INTERMEDIATE, padding=spec.padding)
        *gate, up = scope.bands([Band(name, inner) for name in (names.gate, names.up) if name], scope.hidden)
        self.activation = spec.activation
        self.gate_proj = scope.fused(gate, spec.has_bias) if gate else None
        self.up_proj = scope.fused([up], spec.has_bias)
        self.down_proj = scope.linear(names.down, scope.hidden, inner, spec.has_bias)

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None) -> Tensor:
        return self.down_proj(ops, self.activations(ops, x), residual)

    def activations(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.up_proj(ops, x, activation=self.activation)
        gate, up = self.gate_proj.projection(ops, x), self.up_proj.projection(ops, x)
        return ops.gated_linear(x, gate, up, self.activation)
