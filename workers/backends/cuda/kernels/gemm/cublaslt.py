"""Large GEMMs: cuBLASLt multiplies, and row passes do all that comes before and after.

The passes also apply FP8's scales, so that cuBLASLt needs no feature of one GPU.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, Launch, LaunchContext, Target
from shardline.workers.backends.cuda.kernels.gemm.operands import input_of, is_fp8, tiled_refusal
from shardline.workers.backends.cuda.kernels.row_pass.launch import RowPass
from shardline.workers.backends.cuda.kernels.row_pass.writer import RowTerm
from shardline.workers.backends.cuda.runtime.cublaslt import Cublas


@dataclass(frozen=True)
class CublasGemm(Launch):
    """One product, `x @ weight.T`. The class is a row of the kernel table."""

    name: ClassVar[str] = "cuBLASLt"
    num_tokens: int
    x: Value
    weight: Parameter
    product: Value

    @staticmethod
    def refusal(operation: Operation, target: Target, num_tokens: int) -> str | None:
        return tiled_refusal(operation, target)

    @classmethod
    def lower(cls, operation: Operation, target: Target, num_tokens: int) -> list[Launch]:
        (_, *projections, activation), result = operation.arguments, operation.result
        x, launches = input_of(operation, target, num_tokens)
        fp8_input = x if is_fp8(operation) else None
        products = (replace(result, form="product"), replace(result, form="up_product"))
        terms = [
            RowTerm(product, each.bias, each.addend, each.weight if fp8_input else None)
            for each, product in zip(projections, products, strict=False)
        ]
        if not activation and not any(terms[0][1:]):
            return [cls(num_tokens, x, projections[0].weight, result)]
        launches += [cls(num_tokens, x, each.weight, term.value) for each, term in zip(projections, terms, strict=True)]
        return [*launches, RowPass.epilogue(target, num_tokens, terms, fp8_input, activation, result)]

    @property
    def reads(self) -> tuple[Operand, ...]:
        return self.x, self.weight

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.product,)

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        matmul = context.shared(_open_cublas).matmul(self.num_tokens, *self.weight.shape, self.x.form == "fp8")
        return partial(matmul, at(self.product), at(self.x), at(self.weight))


def _open_cublas(context: LaunchContext) -> Cublas:
    return Cublas(context.stream, context.target.dtype)
