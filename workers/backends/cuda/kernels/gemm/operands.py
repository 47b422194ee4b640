"""What the GEMMs ask of the weights and the input of a `linear` or a `gated_linear`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.quantization.formats import FP8_PER_ROW, Dense, WeightFormat
from shardline.models.quantization.gpu_formats import Gpu4Bit
from shardline.models.quantization.policy import MIN_FP8_COMPUTE_CAPABILITY
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    Launch,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.kernels.common.formats import packed_pointers
from shardline.workers.backends.cuda.kernels.row_pass.launch import MAX_ROW, RowPass
from shardline.workers.backends.cuda.runtime.nvrtc import ACTIVATIONS, KernelSource
from shardline.workers.backends.cuda.runtime.signature import Argument
from shardline.workers.backends.cuda.runtime.tma import tensor_map

Fp8Form = Literal["fp8", "fp8_groups"]
RUN_COLUMNS = 128 * ALIGNMENT
"""A block of act_order.cu or widen.cu takes this many columns."""
MULTIPROCESSORS = 132
"""The size of a tile is chosen without a GPU, for this many."""


@dataclass(frozen=True)
class OwnGemm(OperationLaunch):
    """One of our kernels, which computes the whole operation once its input is in the form that it takes."""

    ends_subgraph: bool = False
    """Whether it is the last launch of its subgraph. A wgmma GEMM then holds the next one back."""

    @classmethod
    def fp8_form(cls, operation: Operation, target: Target) -> Fp8Form | None:
        return None

    @classmethod
    def lower(cls, operation: Operation, target: Target, num_tokens: int) -> list[Launch]:
        x, before = input_of(operation, target, num_tokens, cls.fp8_form(operation, target))
        return [*before, cls(replace(operation, arguments=(x, *operation.arguments[1:])), target, num_tokens)]

    @property
    def gate_and_up(self) -> tuple[Any, Any]:
        """The kernels always take two projections. An operation that is not gated gives its only one twice."""
        _, *projections, _ = self.operation.arguments
        return projections[0], projections[-1]

    def source(self, file: str, **defines: int) -> KernelSource:
        is_gated, activation = self.operation.name == "gated_linear", ACTIVATIONS.index(self.operation.arguments[-1])
        return self.target.source(f"gemm/{file}", IS_GATED=is_gated, ACTIVATION=activation, **defines)


class MmaGemm(OwnGemm):
    """An mma GEMM for a few tokens, which decodes its weights in registers."""

    def operands(self, at: Addresses) -> list[Argument]:
        """Returns the kernel's first arguments: the output, the input, and the pointers of both projections."""
        x, both = self.operation.arguments[0], self.gate_and_up
        terms = (term for each in both for term in (*packed_pointers(at, each.weight), at(each.bias), at(each.addend)))
        return [at(self.operation.result), at(x), *terms]


class PanelGemm(OwnGemm):
    """A wgmma GEMM whose weights need no decoding: TMA copies them and the tokens to shared memory as they are."""

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.capability != 90:
            return "it needs Hopper"
        if needs_decoding(operation, target):
            return "it takes 16-bit weights, or FP8 with a scale for each row"
        return tiled_refusal(operation, target)

    @classmethod
    def fp8_form(cls, operation: Operation, target: Target) -> Fp8Form | None:
        return "fp8" if is_fp8(operation, target) else None

    @property
    def element_bytes(self) -> int:
        """The size of a weight, and of an input."""
        return 1 if is_fp8(self.operation, self.target) else ELEMENT_BYTES

    def operands(self, at: Addresses, box_tokens: int, box_rows: int) -> list[Argument]:
        """Returns the kernel's first arguments: the output, the three tensor maps, and what completes the products."""
        x, both = self.operation.arguments[0], self.gate_and_up
        tokens = tensor_map(at(x), (self.num_tokens, x.width), box_tokens, self.element_bytes)
        weights = (tensor_map(at(each.weight), each.weight.shape, box_rows, self.element_bytes) for each in both)
        terms = (term for each in both for term in (at(each.weight, "scale"), at(each.bias), at(each.addend)))
        return [at(self.operation.result), tokens, *weights, at(x, "scale"), *terms]


def mark_last(launches: list[Launch]) -> list[Launch]:
    """Tells a GEMM that ends its subgraph so."""
    *earlier, last = launches
    return [*earlier, replace(last, ends_subgraph=True) if isinstance(last, OwnGemm) else last]


@dataclass(frozen=True)
class ActOrder(Launch):
    """Puts an input's columns in the order of a weight's."""

    target: Target
    num_tokens: int
    x: Value
    weight: Parameter
    gathered: Value

    @property
    def reads(self) -> tuple[Operand, ...]:
        return self.x, self.weight

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.gathered,)

    def sources(self) -> list[KernelSource]:
        return [self.target.source("gemm/act_order.cu")]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        kernel, width = context.kernel(self.sources()[0], "gather_columns", pdl=True), self.x.width
        pointers = at(self.gathered), at(self.x), at(self.weight, "order")
        return partial(kernel, context.stream, (self.num_tokens, cdiv(width, RUN_COLUMNS)), *pointers, width)


def format_of(operation: Operation) -> WeightFormat:
    format: WeightFormat = operation.arguments[1].weight.format
    return format


def num_rows_of(operation: Operation) -> int:
    """Returns the rows of its weights together."""
    return operation.result.width * len(operation.arguments[1:-1])


def is_fp8(operation: Operation, target: Target) -> bool:
    """Returns whether its weights have a scale for each row, and the GPU can multiply in FP8."""
    return format_of(operation) == FP8_PER_ROW and target.capability >= MIN_FP8_COMPUTE_CAPABILITY


def needs_decoding(operation: Operation, target: Target) -> bool:
    """Returns whether tensor cores cannot take its weights as they are, with one scale for each row at most."""
    return not isinstance(format_of(operation), Dense) and not is_fp8(operation, target)


def format_refusal(operation: Operation, target: Target) -> str | None:
    _, *projections, _ = operation.arguments
    first, *others = {each.weight.format for each in projections}
    if others or (isinstance(first, Dense) and first.dtype != target.dtype):
        return f"it takes weights that are all {target.dtype} or all in one quantised format"
    return None


def tiled_refusal(operation: Operation, target: Target) -> str | None:
    """Returns why a GEMM cannot run it that works on whole vectors, and multiplies FP8 weights by an FP8 input."""
    x, result = operation.arguments[0], operation.result
    if x.width % ALIGNMENT or result.width % ALIGNMENT:
        return f"a weight of {result.width} x {x.width} is not in multiples of {ALIGNMENT}"
    if is_fp8(operation, target) and x.width > MAX_ROW:
        return f"an FP8 input of {x.width} is longer than {MAX_ROW}"
    return format_refusal(operation, target)


def input_of(
    operation: Operation, target: Target, num_tokens: int, fp8_form: Fp8Form | None
) -> tuple[Value, list[Launch]]:
    """Returns the input as the weights want it, and the launches that make it. A gate and its `up` have one order."""
    x, weight = operation.arguments[0], operation.arguments[1].weight
    if fp8_form:
        return (quantized := replace(x, form=fp8_form)), [RowPass.quantize(target, num_tokens, x, quantized)]
    if isinstance(weight.format, Gpu4Bit) and weight.format.has_order:
        return (gathered := replace(x, form="gathered")), [ActOrder(target, num_tokens, x, weight, gathered)]
    return x, []
