"""Launches row passes, and fuses those that share a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, Self

from shardline.models.arrays import cdiv, round_up
from shardline.models.layer_configs import Activation
from shardline.models.quantization.formats import Dense
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, Launch, LaunchContext, Target
from shardline.workers.backends.cuda.kernels.row_pass.writer import PassWriter, RowTerm
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

TURNS, LONG_ROW_TURNS, MAX_THREADS = 2, 4, 1024
MAX_ROW = LONG_ROW_TURNS * MAX_THREADS * ALIGNMENT
"""A norm or quantising needs its whole row in one block, which holds this many elements."""
FREE_SPAN = 4096
"""A block takes this many columns where no step needs a whole row."""
MAX_POINTERS = 29
"""A kernel's signature has room for so many."""


@dataclass(frozen=True)
class RowPass(Launch):
    """Operations on rows of one width, in one kernel. The class is a row of the kernel table.

    Beside the dense operations it knows `epilogue` and `quantize`, with which other rows complete their matmuls.
    """

    name: ClassVar[str] = "row pass"
    target: Target
    num_tokens: int
    width: int
    operations: tuple[Operation, ...]
    unread: frozenset[Value] = frozenset()
    """The results that nothing reads afterwards, which are not stored."""

    @staticmethod
    def refusal(operation: Operation, target: Target, num_tokens: int) -> str | None:
        width = _width(operation)
        if operation.name == "linear" and operation.result.width >= ALIGNMENT:
            return f"it takes fewer than {ALIGNMENT} outputs"
        if any(isinstance(each, Parameter) and each.format != Dense(target.dtype) for each in operation.operands):
            return "it takes 16-bit weights"
        for size in (width, *_offsets(operation)):
            if size % ALIGNMENT:
                return f"{size} columns are not a multiple of {ALIGNMENT}"
        span = max(PassWriter([operation], width, ()).spans, default=0)
        return f"a row of {span} is longer than {MAX_ROW}" if span > MAX_ROW else None

    @classmethod
    def lower(cls, operation: Operation, target: Target, num_tokens: int) -> list[Launch]:
        return [cls(target, num_tokens, _width(operation), (operation,))]

    @classmethod
    def epilogue(
        cls,
        target: Target,
        num_tokens: int,
        terms: Sequence[RowTerm],
        fp8_input: Value | None,
        activation: Activation | None,
        result: Value,
    ) -> Self:
        """Activates the first term, and multiplies it by the second if there is one.

        If the terms are FP8 products, `fp8_input` is the input of their matmuls, which has the tokens' scales.
        """
        return cls(target, num_tokens, result.width, (Operation("epilogue", (fp8_input, activation, *terms), result),))

    @classmethod
    def quantize(cls, target: Target, num_tokens: int, x: Value, quantized: Value) -> Self:
        """The form of `quantized` says whether a scale is for a row or for a group of its columns."""
        return cls(target, num_tokens, x.width, (Operation("quantize", (x,), quantized),))

    @cached_property
    def _writer(self) -> PassWriter:
        return PassWriter(self.operations, self.width, {each.result for each in self.operations} - self.unread)

    @property
    def reads(self) -> tuple[Operand, ...]:
        return tuple(self._writer.reads)

    @property
    def writes(self) -> tuple[Value, ...]:
        return tuple(self._writer.writes)

    def followed_by(self, other: "RowPass") -> "RowPass | None":
        """Returns one pass for both, if they share a value and one kernel can do them."""
        own = (each for each in (*self.reads, *self.writes) if isinstance(each, Value))
        if self.width != other.width or set(own).isdisjoint(other.reads):
            return None
        both = replace(self, operations=self.operations + other.operations)
        writer = both._writer
        spans_agree = len(writer.spans) <= 1 and all(
            span == self.width or span % group == 0 for span in writer.spans for group in writer.groups
        )
        reads_own_result = not set(both.writes).isdisjoint(both.reads)  # Other blocks may not have written it yet.
        return both if spans_agree and not reads_own_result and len(writer.pointers) <= MAX_POINTERS else None

    @property
    def _span(self) -> int:
        return max(self._writer.spans, default=min(self.width, FREE_SPAN))

    @property
    def _turns(self) -> int:
        """A block that filled a multiprocessor would leave it idle while it reduces, so long rows take more turns."""
        return TURNS if self._span <= TURNS * MAX_THREADS // 2 * ALIGNMENT else LONG_ROW_TURNS

    @property
    def _threads(self) -> int:
        return round_up(cdiv(self._span, self._turns * ALIGNMENT), 32)

    def sources(self) -> list[KernelSource]:
        bound = MAX_THREADS // 2 if self._turns == TURNS else MAX_THREADS  # Fewer threads get more registers.
        source = self.target.source("row_pass/row_pass.cu", TURNS=self._turns, MAX_THREADS=bound)
        return [replace(source, appendix=self._writer.code)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        kernel, span = context.kernel(self.sources()[0], "row_pass", pdl=True), self._span
        grid, pointers = (self.num_tokens, cdiv(self.width, span)), (at(*each) for each in self._writer.pointers)
        return partial(kernel, context.stream, grid, self.width, span, *pointers, threads=self._threads)


def _width(operation: Operation) -> int:
    """Returns the width of the row that the pass goes over."""
    value: Value = operation.arguments[0] if operation.name == "linear" else operation.result
    return value.width


def _offsets(operation: Operation) -> tuple[int, ...]:
    """Returns the numbers of columns by which it steps within a row."""
    match operation.name, operation.arguments:
        case "columns", (x, span):
            return x.width, span.start
        case "join", parts:
            return tuple(part.width for part in parts)
        case ("group_norm", (_, _, size, _)) | ("match_streams", (_, _, size)):
            return (size,)
        case "write_streams", (x, *_):
            return (x.width,)
    return ()


def fuse_row_passes(launches: Sequence[Launch], outputs: Sequence[Value]) -> list[Launch]:
    """Joins passes that share a value, even across other launches. A value that nothing else reads is not stored."""
    fused: list[Launch] = []
    for launch in launches:
        if not isinstance(launch, RowPass):
            fused.append(launch)
        elif not any(launch.writes[0] in each.writes for each in fused):  # Several matmuls may quantise one input.
            _add_pass(fused, launch)
    read = {*outputs, *(operand for launch in fused for operand in launch.reads)}
    return [
        replace(each, unread=frozenset(each.writes) - read) if isinstance(each, RowPass) else each for each in fused
    ]


def _add_pass(launches: list[Launch], new: RowPass) -> None:
    """Appends the pass, and joins it with each earlier one that it can move up to, or that can move down to it."""
    place = len(launches)
    launches.append(new)
    for index in reversed(range(place)):
        earlier, between = launches[index], launches[index + 1 : place]
        if not isinstance(earlier, RowPass) or not (both := earlier.followed_by(new)):
            continue
        if not any(_feeds(each, new) for each in between):
            launches[index : place + 1], place, new = [both, *between], index, both
        elif not any(_feeds(earlier, each) for each in between):
            launches[index : place + 1], place, new = [*between, both], place - 1, both


def _feeds(first: Launch, second: Launch) -> bool:
    return not set(first.writes).isdisjoint(second.reads)
