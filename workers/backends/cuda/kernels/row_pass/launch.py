"""Launches row_pass.cu, and fuses passes that follow each other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import ClassVar, NamedTuple

from shardline.models.arrays import cdiv, round_up
from shardline.models.config import Activation
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, Launch, LaunchContext, Rows, Target
from shardline.workers.backends.cuda.runtime.nvrtc import ACTIVATIONS, KernelSource

TURNS, MAX_THREADS = 4, 1024
MAX_ROW = TURNS * MAX_THREADS * ALIGNMENT
"""A norm or quantising needs its whole row in one block, which holds this many elements."""
FEW_ROWS = 256
"""Up to this many rows leave the GPU part empty, so a row is spread over twice the threads."""


class RowNorm(NamedTuple):
    scale: Parameter
    bias: Parameter | None
    eps: float


class RowTerm(NamedTuple):
    """A row with what is added to it. If it is an FP8 product, it is first given the scales of its `fp8_weight`."""

    value: Value
    bias: Parameter | None = None
    addend: Value | None = None
    fp8_weight: Parameter | None = None


@dataclass(frozen=True)
class RowPass(Launch):
    """The stages of row_pass.cu, in their order. The class is a row of the kernel table."""

    name: ClassVar[str] = "row pass"
    target: Target
    num_tokens: int
    source: RowTerm
    fp8_input: Value | None = None
    """If the source is an FP8 product, this is the input of its matmul, which has the tokens' scales."""
    activation: Activation | None = None
    factor: RowTerm | None = None
    multiplier: float | None = None
    inner_norm: RowNorm | None = None
    residual: Value | None = None
    output: Value | None = None
    norm: RowNorm | None = None
    normed: Value | None = None
    quantized: Value | None = None

    @staticmethod
    def refusal(operation: Operation, target: Target, num_tokens: int) -> str | None:
        if (width := operation.result.width) % ALIGNMENT:
            return f"a row of {width} is not a multiple of {ALIGNMENT}"
        return f"a row of {width} is longer than {MAX_ROW}" if operation.name == "norm" and width > MAX_ROW else None

    @classmethod
    def lower(cls, operation: Operation, target: Target, num_tokens: int) -> list[Launch]:
        row_pass, result = partial(cls, target, num_tokens), operation.result
        match operation.name, operation.arguments:
            case "norm", (x, scale, bias, eps, None):
                return [row_pass(RowTerm(x), norm=RowNorm(scale, bias, eps), normed=result)]
            case "norm", (x, scale, bias, eps, addend):
                return [row_pass(RowTerm(x), inner_norm=RowNorm(scale, bias, eps), residual=addend, output=result)]
            case "add", (x, addend, bias):
                return [row_pass(RowTerm(x, bias, addend), output=result)]
            case "multiply", (x, factor):
                return [row_pass(RowTerm(x), factor=RowTerm(factor), output=result)]
            case "scale", (x, multiplier):
                return [row_pass(RowTerm(x), multiplier=multiplier, output=result)]
        raise NotImplementedError(operation.name)

    @property
    def has_epilogue(self) -> bool:
        return any((*self.source[1:], self.activation, self.factor, self.multiplier is not None))

    @property
    def stages(self) -> list[int]:
        used = (self.has_epilogue, self.inner_norm, self.norm, self.quantized)
        return [stage for stage, is_used in enumerate(used) if is_used]

    @property
    def reads(self) -> tuple[Operand, ...]:
        terms = (*self.source, self.fp8_input, *(self.factor or ()), self.residual)
        norms = (each for norm in (self.inner_norm, self.norm) if norm for each in (norm.scale, norm.bias))
        return tuple(filter(None, (*terms, *norms)))

    @property
    def writes(self) -> tuple[Value, ...]:
        return tuple(filter(None, (self.output, self.normed, self.quantized)))

    def sources(self) -> list[KernelSource]:
        given = {f"HAS_{name.upper()}": bool(operand) for name, (operand, _) in self._pointers().items()}
        activation = ACTIVATIONS.index(self.activation)
        return [
            self.target.source("row_pass/row_pass.cu", ACTIVATION=activation, HAS_EPILOGUE=self.has_epilogue, **given)
        ]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        kernel, width = context.kernel(self.sources()[0], "row_pass", pdl=True), self.source.value.width
        turns = TURNS // 2 if self.num_tokens <= FEW_ROWS else TURNS
        threads = min(round_up(cdiv(width, turns * ALIGNMENT), 32), MAX_THREADS)
        pointers = (at(operand, role) for operand, role in self._pointers().values())
        epsilons = (norm.eps if norm else 0.0 for norm in (self.inner_norm, self.norm))
        numbers = (width, 1.0 if self.multiplier is None else self.multiplier, *epsilons)
        return partial(
            kernel, context.stream, (self.num_tokens, cdiv(width, MAX_ROW)), *pointers, *numbers, threads=threads
        )

    def _pointers(self) -> dict[str, tuple[Operand | None, str]]:
        """Returns the kernel's pointers in order, by name, each as an operand and the role of its part."""
        source, factor, inner, norm = self.source, self.factor, self.inner_norm, self.norm
        return {
            "source": (source.value, "data"),
            "token_scales": (self.fp8_input, "scale"),
            "source_scales": (source.fp8_weight, "scale"),
            "bias": (source.bias, "data"),
            "addend": (source.addend, "data"),
            "factor": (factor.value if factor else None, "data"),
            "factor_scales": (factor.fp8_weight if factor else None, "scale"),
            "factor_bias": (factor.bias if factor else None, "data"),
            "factor_addend": (factor.addend if factor else None, "data"),
            "inner_scale": (inner.scale if inner else None, "data"),
            "inner_bias": (inner.bias if inner else None, "data"),
            "residual": (self.residual, "data"),
            "output": (self.output, "data"),
            "norm_scale": (norm.scale if norm else None, "data"),
            "norm_bias": (norm.bias if norm else None, "data"),
            "normed": (self.normed, "data"),
            "quantized": (self.quantized, "data"),
            "quantized_scales": (self.quantized, "scale"),
        }


def fuse_row_passes(launches: Sequence[Launch], outputs: Sequence[Value]) -> list[Launch]:
    """Joins each pass to the one before it, if it reads that one's result and uses only later stages.

    A value that nothing else reads is then never stored.
    """
    readers = Counter([*outputs, *(operand for launch in launches for operand in launch.reads)])
    fused: list[Launch] = []
    for launch in launches:
        if fused and (joined := _joined(fused[-1], launch, readers)):
            fused[-1] = joined
        else:
            fused.append(launch)
    return fused


def _joined(first: Launch, second: Launch, readers: Counter[Operand]) -> RowPass | None:
    if not isinstance(first, RowPass) or not isinstance(second, RowPass):
        return None
    is_read_elsewhere = readers[second.source.value] > 1
    if second.source.value != first.writes[-1] or second.stages[0] <= first.stages[-1]:
        return None
    if second.output and is_read_elsewhere:
        return None  # There is only one `output` to store.
    if not is_read_elsewhere:
        first = replace(first, normed=None) if first.normed else replace(first, output=None)
    later = {field.name: getattr(second, field.name) for field in fields(second) if field.default is None}
    return replace(first, **{name: value for name, value in later.items() if value is not None})


ROWS: Rows = dict.fromkeys(("norm", "add", "multiply", "scale"), (RowPass,))
