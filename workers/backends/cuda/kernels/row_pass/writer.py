"""Writes the kernel of a row pass: a line for each operation, which calls the steps in row_pass.cu."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from shardline.models.layer_configs import Activation
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import FP8_GROUP, Operand, Operation, Parameter, Value
from shardline.workers.backends.cuda.runtime.nvrtc import ACTIVATIONS

WARP_GROUPS = tuple(ALIGNMENT << shift for shift in range(6))
"""Runs of so many columns lie within one warp, so they are reduced wherever a block's span begins."""
KERNEL = """
extern "C" __global__ void __launch_bounds__(MAX_THREADS) row_pass(int width, int span, {parameters}) {{
  Span own = {{width, span}};
  let_next_kernel_start();
  {body}
}}
EXPORT(row_pass, MAX_THREADS, 0)
"""


class RowTerm(NamedTuple):
    """A product with what is added to it. An FP8 product is first given the scales of its `fp8_weight`."""

    value: Value
    bias: Parameter | None = None
    addend: Value | None = None
    fp8_weight: Parameter | None = None


class PassWriter:
    """Operations become expressions on rows in registers. Rows that the pass does not make are all fetched first."""

    def __init__(self, operations: Sequence[Operation], width: int, stored: Collection[Value]) -> None:
        self.pointers: dict[tuple[Operand, str], str] = {}
        """The kernel's pointers in order, each for an operand and the role of its part, with its C++ type."""
        self.reads: dict[Operand, None] = {}
        """What it reads from memory."""
        self.writes: list[Value] = []
        self.spans: set[int] = set()
        """The numbers of columns that steps need a block to have."""
        self.groups: set[int] = set()
        """The runs of columns that steps reduce within a warp."""
        self._width = width
        self._held: dict[Value, str] = {}
        self._names: dict[str, str] = {}
        self._prefetches: list[str] = []
        self._fetches: list[str] = []
        self._steps: list[str] = []
        for operation in operations:
            self._add(operation, operation.result in stored)

    @property
    def code(self) -> str:
        parameters = ", ".join(f"{kind}* p{index}" for index, kind in enumerate(self.pointers.values()))
        lines = [*self._prefetches, "await_previous_kernel();", *self._fetches, *self._steps]
        return KERNEL.format(parameters=parameters, body="\n  ".join(lines))

    def _add(self, operation: Operation, is_stored: bool) -> None:
        result = operation.result
        if operation.name == "quantize":
            row, group = self._row(*operation.arguments), FP8_GROUP if result.form == "fp8_groups" else self._width
            parts = self._output(result, "unsigned char"), self._pointer(result, "scale", "float")
            within = self._reduce_over(group, in_warp=result.form == "fp8_groups")
            self._steps.append(f"own.quantize<{within}>({', '.join(parts)}, {row});")
            return
        name = self._define(self._steps, self._expression(operation))
        if result.width in (1, self._width):
            self._held[result] = name
        if is_stored and operation.name != "linear":
            self._steps.append(f"own.write({self._output(result)}, {name});")

    def _expression(self, operation: Operation) -> str:
        row, width = self._row, self._width
        match operation.name, operation.arguments:
            case "epilogue", (fp8_input, activation, term, *factors):
                first = f"activated<{_index(activation)}>({self._term(term, fp8_input)})"
                return " * ".join([first, *(f"({self._term(each, fp8_input)})" for each in factors)])
            case "linear", (x, (weight, bias, addend), activation):
                self._reduce_over(width)
                terms = ", ".join(self._input(each) if each else "nullptr" for each in (bias, addend))
                operands = f"{self._output(operation.result)}, {row(x)}, {self._prefetched(weight)}, {terms}"
                return f"own.project<{operation.result.width}, {_index(activation)}>({operands})"
            case "norm", (x, scale, bias, eps, addend):
                self._reduce_over(width)
                centred = f"own.centre({row(x)})" if bias else row(x)
                return self._sum(self._rms_norm(centred, scale, eps), bias, addend)
            case "group_norm", (x, scale, size, eps):
                group = self._reduce_over(size, in_warp=size in WARP_GROUPS)
                return self._rms_norm(row(x), scale, eps, group)
            case "centre", (x,):
                self._reduce_over(width)
                return f"own.centre({row(x)})"
            case "add", (x, addend, bias):
                return self._sum(row(x), bias, addend)
            case "multiply", (x, factor):
                return f"{row(x)} * {row(factor)}"
            case "scale", (x, multiplier):
                return f"{row(x)} * filled({_number(multiplier)})"
            case "scale_by", (x, multiplier):
                return f"{row(x)} * {self._fetch(f'filled(*{self._input(multiplier)})')}"
            case "soft_cap", (x, cap):
                return f"soft_cap({row(x)}, {_number(cap)})"
            case "columns", (x, span):
                return self._columns(x, span.start)
            case "join", parts:
                starts = accumulate((part.width for part in parts[:-1]), initial=0)
                placed = (f"own.placed({self._input(x)}, {x.width}, {at})" for x, at in zip(parts, starts, strict=True))
                return self._fetch(" + ".join(placed))
            case "read_streams", (streams, gates, _):
                firsts = range(0, streams.width, width)
                pairs = ([self._fetch(self._columns(each, at)) for each in (streams, gates)] for at in firsts)
                return " + ".join(f"{stream} * activated<SIGMOID>({gate})" for stream, gate in pairs)
            case "write_streams", (x, gates, _):
                copies = self._fetch(f"own.repeated({self._input(x)} + u64(blockIdx.x) * {x.width}, {x.width})")
                return f"{copies} * {row(gates)}" if gates else copies
            case "match_streams", (queries, keys, size):
                self._reduce_over(size)
                return f"own.match({row(queries)}, {row(keys)})"
        raise NotImplementedError(operation.name)

    def _rms_norm(self, row: str, scale: Parameter, eps: float, group: int = 0) -> str:
        """The scale is on its way during the reduction, which several norms of one row share."""
        factors = self._define(self._steps, self._vector(scale))
        inverse = self._define(self._steps, f"own.inverse_rms<{group}>({row}, {_number(eps)})")
        return f"{row} * {inverse} * {factors}"

    def _term(self, term: RowTerm, fp8_input: Value | None) -> str:
        product = self._row(term.value)
        if fp8_input and term.fp8_weight:
            scales = (self._input(each, "scale", "float") for each in (fp8_input, term.fp8_weight))
            product = f"own.rescale({product}, {', '.join(scales)})"
        return self._sum(product, term.bias, term.addend)

    def _sum(self, row: str, bias: Parameter | None, addend: Value | None) -> str:
        return " + ".join([row, *([self._vector(bias)] if bias else []), *([self._row(addend)] if addend else [])])

    def _reduce_over(self, size: int, in_warp: bool = False) -> int:
        """Notes a reduction over runs of `size` columns, and returns its step's GROUP."""
        (self.groups if in_warp else self.spans).add(size)
        return size if in_warp else 0

    def _row(self, value: Value) -> str:
        """Returns the name of a value in registers. Each column of a narrower one covers an equal run of the row."""
        if value not in self._held:
            pointer, is_whole = self._input(value), value.width == self._width
            self._held[value] = self._fetch(
                f"own.read({pointer})" if is_whole else f"own.spread({pointer}, {value.width})"
            )
        return self._held[value]

    def _columns(self, x: Value, first: int) -> str:
        return f"own.columns({self._input(x)}, {x.width}, {first})"

    def _vector(self, weight: Parameter) -> str:
        if weight.shape == (self._width,):
            return f"own.vector({self._prefetched(weight)})"
        return self._fetch(f"own.repeated({self._input(weight)}, {weight.shape[0]})")

    def _prefetched(self, weight: Parameter) -> str:
        """Weights do not depend on the kernel before, so they are on their way while it runs."""
        self._prefetches.append(f"own.prefetch({(pointer := self._input(weight))});")
        return pointer

    def _fetch(self, expression: str) -> str:
        return self._define(self._fetches, expression)

    def _define(self, lines: list[str], expression: str) -> str:
        """Returns the name of a row in registers, which is computed only once."""
        if expression not in self._names:
            self._names[expression] = f"row{len(self._names)}"
            lines.append(f"const Row {self._names[expression]} = {expression};")
        return self._names[expression]

    def _input(self, operand: Operand, role: str = "data", kind: str = "Element") -> str:
        self.reads[operand] = None
        return self._pointer(operand, role, f"const {kind}")

    def _output(self, value: Value, kind: str = "Element") -> str:
        self.writes.append(value)
        return self._pointer(value, "data", kind)

    def _pointer(self, operand: Operand, role: str, kind: str) -> str:
        self.pointers.setdefault((operand, role), kind)
        return f"p{list(self.pointers).index((operand, role))}"


def _index(activation: Activation | None) -> int:
    return ACTIVATIONS.index(activation)


def _number(value: float) -> str:
    return f"{float(value)!r}f"
