"""Large GEMMs: cuBLASLt multiplies, and row passes do all that comes before and after.

The passes also apply FP8's scales, so that cuBLASLt needs no feature of one GPU.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from shardline.models.arrays import ELEMENT_BYTES, cdiv, round_up
from shardline.models.quantization.gpu_formats import BLOCK_ROWS
from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, Launch, LaunchContext, Target
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kernels.common.formats import format_defines, packed_pointers
from shardline.workers.backends.cuda.kernels.gemm.operands import (
    RUN_COLUMNS,
    input_of,
    is_fp8,
    needs_decoding,
    tiled_refusal,
)
from shardline.workers.backends.cuda.kernels.row_pass.launch import RowPass
from shardline.workers.backends.cuda.kernels.row_pass.writer import RowTerm
from shardline.workers.backends.cuda.runtime.cublaslt import Cublas
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

MOST_WIDENED_BYTES = 192 << 20
"""A larger weight, such as a head, is widened in slabs of rows."""
WIDENED_ROWS = 8
"""A block of widen.cu takes this many."""


@dataclass(frozen=True)
class CublasGemm(Launch):
    """One product, `x @ weight.T + bias`. The class is a row of the kernel table."""

    name: ClassVar[str] = "cuBLASLt"
    target: Target
    num_tokens: int
    x: Value
    weight: Parameter
    product: Value
    bias: Parameter | None = None

    @staticmethod
    def refusal(operation: Operation, target: Target, num_tokens: int) -> str | None:
        if needs_decoding(operation, target):
            return "it takes 16-bit weights, or FP8 with a scale for each row on a GPU that has FP8"
        return tiled_refusal(operation, target)

    @classmethod
    def lower(cls, operation: Operation, target: Target, num_tokens: int) -> list[Launch]:
        (_, *projections, activation), result = operation.arguments, operation.result
        x, launches = input_of(operation, target, num_tokens, "fp8" if is_fp8(operation, target) else None)
        fp8_input, product_of = x if x.form == "fp8" else None, partial(cls, target, num_tokens, x)
        products = (replace(result, form="product"), replace(result, form="up_product"))
        terms = [
            RowTerm(product, each.bias, each.addend, each.weight if fp8_input else None)
            for each, product in zip(projections, products, strict=False)
        ]
        if not (activation or fp8_input or projections[0].addend):  # A bias alone is not worth a pass.
            return [*launches, product_of(projections[0].weight, result, projections[0].bias)]
        launches += [product_of(each.weight, term.value) for each, term in zip(projections, terms, strict=True)]
        return [*launches, RowPass.epilogue(target, num_tokens, terms, fp8_input, activation, result)]

    @property
    def reads(self) -> tuple[Operand, ...]:
        return self.x, self.weight, *filter(None, [self.bias])

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.product,)

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        cublas = context.shared(_open_cublas)
        matmul = cublas.matmul(self.num_tokens, *self.weight.shape, self.x.form == "fp8", bool(self.bias))
        return partial(matmul, at(self.product), at(self.x), at(self.weight), at(self.bias))


class WidenedGemm(CublasGemm):
    """The same with a packed weight, which is first written out in 16 bits."""

    name = "widening for cuBLASLt"

    @staticmethod
    def refusal(operation: Operation, target: Target, num_tokens: int) -> str | None:
        return tiled_refusal(operation, target) if needs_decoding(operation, target) else "it takes packed weights"

    def sources(self) -> list[KernelSource]:
        return [self.target.source("gemm/widen.cu", **format_defines(self.weight.format))]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (num_rows, width), widen = self.weight.shape, context.kernel(self.sources()[0], "widen")
        num_slabs = cdiv(num_rows * width * ELEMENT_BYTES, MOST_WIDENED_BYTES)
        slab_rows = min(round_up(cdiv(num_rows, num_slabs), BLOCK_ROWS), num_rows)
        wide, steps = context.shared(WidenedWeights).room(slab_rows * width * ELEMENT_BYTES), list[Enqueue]()
        for first in range(0, num_rows, slab_rows):
            rows = min(slab_rows, num_rows - first)
            grid = rows // WIDENED_ROWS, cdiv(width, RUN_COLUMNS)
            matmul = context.shared(_open_cublas).matmul(self.num_tokens, rows, width, False, bool(self.bias), num_rows)
            steps.append(partial(widen, context.stream, grid, wide, *packed_pointers(at, self.weight), first, width))
            product, bias = (at(each) + first * ELEMENT_BYTES if each else 0 for each in (self.product, self.bias))
            steps.append(partial(matmul, product, at(self.x), wide, bias))
        return in_order(steps)


class WidenedWeights:
    """The room in which one weight at a time is widened. Launches that were bound before it grew keep the old room."""

    def __init__(self, context: LaunchContext) -> None:
        self._gpu, self._address, self._size = context.gpu, 0, 0

    def room(self, num_bytes: int) -> Address:
        if num_bytes > self._size:
            self._address, self._size = self._gpu.allocate(num_bytes), num_bytes
        return self._address


def _open_cublas(context: LaunchContext) -> Cublas:
    return Cublas(context.stream, context.target.dtype)
