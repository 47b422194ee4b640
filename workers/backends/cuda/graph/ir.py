"""A traced program, as a sequence of calls of subgraphs.

A subgraph describes structure only, and takes its weights as parameters. Layers that look alike therefore give equal
subgraphs, and share their kernels and engines.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from shardline.models.arrays import cdiv
from shardline.models.config import DType
from shardline.models.nn.ops import (
    AttentionWeights,
    DenseOps,
    ExpertVectors,
    Projection,
    RecurrentWeights,
    SharedProjections,
    Tensor,
)
from shardline.models.nn.tower import DenseTowerOps
from shardline.models.nn.weights import Weight
from shardline.models.quantization.formats import FLOAT32, FP8_PER_ROW, Dense, PartSpec, Shape, WeightFormat

DENSE_OPERATIONS = tuple(name for name in (*vars(DenseOps), *vars(DenseTowerOps)) if not name.startswith("_"))
OPERAND_TUPLES = (Projection, AttentionWeights, ExpertVectors, SharedProjections, RecurrentWeights)
"""These arguments hold operands."""
FP8_GROUP = 128
"""In the form `fp8_groups`, so many columns of a row share a scale."""


@dataclass(frozen=True)
class Value:
    """An activation, [tokens, width]."""

    number: int
    width: int
    form: Literal["plain", "fp8", "fp8_groups", "product", "up_product", "gathered"] = "plain"
    """Kernels may keep a value in FP8 as well, or gathered into a weight's order of columns. They may also keep what it
    is made from: the raw products.
    """

    def parts(self, num_tokens: int, dtype: DType) -> dict[str, PartSpec]:
        shape = num_tokens, self.width
        if self.form == "fp8_groups":
            return FP8_PER_ROW.parts(shape) | {"scale": PartSpec((cdiv(self.width, FP8_GROUP), num_tokens), FLOAT32)}
        return (FP8_PER_ROW if self.form == "fp8" else Dense(dtype)).parts(shape)


@dataclass(frozen=True)
class Parameter:
    """Stands for a weight."""

    number: int
    shape: Shape
    format: WeightFormat


Operand = Value | Parameter


@dataclass(frozen=True)
class Operation:
    """A call of the method `name` of Ops, with operands in place of its tensors and weights."""

    name: str
    arguments: tuple[Any, ...]
    result: Value

    @property
    def is_dense(self) -> bool:
        return self.name in DENSE_OPERATIONS

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(_operands(self.arguments))


@dataclass(frozen=True)
class Subgraph:
    """Either a run of dense operations, or a single operation of another kind."""

    inputs: tuple[Value, ...]
    parameters: tuple[Parameter, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Value, ...]

    @property
    def is_dense(self) -> bool:
        return self.operations[0].is_dense

    @property
    def interface(self) -> tuple[Operand, ...]:
        return *self.inputs, *self.parameters, *self.outputs

    def replay(self, ops: DenseOps[Tensor], inputs: Sequence[Tensor], weights: Sequence[object]) -> list[Tensor]:
        """Computes the outputs with `ops`, which knows the parameters as `weights`."""
        bound: dict[Operand, Any] = dict(zip((*self.inputs, *self.parameters), (*inputs, *weights), strict=True))
        for operation in self.operations:
            bound[operation.result] = getattr(ops, operation.name)(*_substituted(operation.arguments, bound))
        return [bound[output] for output in self.outputs]


@dataclass(frozen=True)
class SubgraphCall:
    """A subgraph, applied to one layer's activations and weights."""

    subgraph: Subgraph
    inputs: tuple[Value, ...]
    parameters: tuple[Parameter, ...]
    outputs: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The caller's operands, in the order of the subgraph's interface."""
        return *self.inputs, *self.parameters, *self.outputs


@dataclass(frozen=True)
class Program:
    inputs: tuple[Value, ...]
    calls: tuple[SubgraphCall, ...]
    outputs: tuple[Value, ...]
    weights: Mapping[Parameter, Weight]

    @property
    def subgraphs(self) -> list[Subgraph]:
        return list(dict.fromkeys(call.subgraph for call in self.calls))

    def part(self, calls: Sequence[SubgraphCall]) -> "Program":
        """Returns a program of only these calls. What they read and do not make becomes its inputs."""
        made = [value for call in calls for value in call.outputs]
        inputs = dict.fromkeys(value for call in calls for value in call.inputs if value not in made)
        weights = {parameter: self.weights[parameter] for call in calls for parameter in call.parameters}
        return Program(tuple(inputs), tuple(calls), calls[-1].outputs, weights)


def cut(operations: Sequence[Operation], read_later: Container[Operand]) -> SubgraphCall:
    """Makes a subgraph of consecutive operations. Its outputs are the results that are `read_later`."""
    results = [operation.result for operation in operations]
    operands = dict.fromkeys(operand for operation in operations for operand in operation.operands)
    inputs = tuple(each for each in operands if isinstance(each, Value) and each not in results)
    parameters = tuple(each for each in operands if isinstance(each, Parameter))
    outputs = tuple(result for result in results if result in read_later)

    # The operands are numbered afresh, so that the subgraph says nothing of which layer it came from.
    own: tuple[Operand, ...] = (*inputs, *parameters, *results)
    local: dict[Operand, Any] = {operand: replace(operand, number=number) for number, operand in enumerate(own)}
    subgraph = Subgraph(
        inputs=_substituted(inputs, local),
        parameters=_substituted(parameters, local),
        operations=tuple(
            Operation(each.name, _substituted(each.arguments, local), local[each.result]) for each in operations
        ),
        outputs=_substituted(outputs, local),
    )
    return SubgraphCall(subgraph, inputs, parameters, outputs)


def _operands(arguments: Iterable[object]) -> Iterator[Operand]:
    for argument in arguments:
        if isinstance(argument, OPERAND_TUPLES):
            yield from _operands(argument)
        elif isinstance(argument, Operand):
            yield argument


def _substituted(arguments: Iterable[Any], bound: Mapping[Operand, Any]) -> tuple[Any, ...]:
    def substitute(argument: Any) -> Any:
        if isinstance(argument, OPERAND_TUPLES):
            return type(argument)(*map(substitute, argument))
        return bound[argument] if isinstance(argument, Operand) else argument

    return tuple(map(substitute, arguments))
