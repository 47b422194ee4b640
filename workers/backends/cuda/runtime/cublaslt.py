"""The one module that calls cuBLASLt."""

from collections.abc import Callable
from ctypes import CDLL, byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from functools import cache
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from shardline.models.config import DType
from shardline.models.errors import ShardlineError
from shardline.workers.backends.cuda.runtime.driver import Address, Stream

SHRINK = 2.0**-18
"""Every FP8 product is multiplied by this, so that the largest fits float16. row_pass.cu undoes it."""
WORKSPACE_BYTES = 32 << 20
# These are from cublasLt.h and library_types.h.
FLOAT32, E4M3, ELEMENTS = 0, 28, {"float16": 2, "bfloat16": 14}
COMPUTE_FLOAT32, TRANSPOSE = 68, 1
TRANSPOSES_A, ACCUMULATES_FAST, MOST_WORKSPACE, REDUCTION_SCHEMES = 3, 25, 1, 3
REDUCES_IN_FLOAT32 = 2
EPILOGUE, BIAS_POINTER, ADDS_BIAS = 7, 8, 4
Algorithm = c_uint64 * 12
"""A cublasLtMatmulHeuristicResult_t, which begins with the algorithm."""

Matmul = Callable[[Address, Address, Address, Address], None]
"""Takes the addresses of the product, x, the weight and the bias, which is 0 unless the matmul was planned with one."""


@cache
def library() -> CDLL:
    try:
        return CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except DynamicLibNotFoundError:
        raise ShardlineError("cuBLAS is not installed. Install Shardline with a GPU extra.") from None


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cublasLt{name}")(*arguments):
        raise ShardlineError(f"cuBLASLt reported status {status} from {name}.")


class Cublas:
    """A cuBLASLt handle on one stream. Its matmuls run one at a time, and share a workspace."""

    def __init__(self, stream: Stream, dtype: DType) -> None:
        self._stream, self._gpu, self._element = stream, stream.gpu, ELEMENTS[dtype]
        self._workspace = c_void_p(self._gpu.allocate(WORKSPACE_BYTES))
        self._handle = self._create("")
        self.matmul = cache(self._plan)

    def _plan(
        self, num_tokens: int, num_outputs: int, width: int, is_fp8: bool, has_bias: bool, all_outputs: int = 0
    ) -> Matmul:
        """Plans x @ weight.T with a 16-bit result, which may be some columns of rows that have `all_outputs`.

        cuBLAS goes by columns, so it is asked for the transpose of that.
        """
        operation, preference = self._create("MatmulDesc", COMPUTE_FLOAT32, FLOAT32), self._create("MatmulPreference")
        self._set("MatmulDesc", operation, TRANSPOSES_A, c_int32(TRANSPOSE))
        self._set("MatmulPreference", preference, MOST_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        if has_bias:
            self._set("MatmulDesc", operation, EPILOGUE, c_int32(ADDS_BIAS))
        if is_fp8:
            self._set("MatmulDesc", operation, ACCUMULATES_FAST, c_int8(1))
        else:  # Left alone, a split-K algorithm may add its parts up in 16 bits.
            self._set("MatmulPreference", preference, REDUCTION_SCHEMES, c_int32(REDUCES_IN_FLOAT32))
        factor = E4M3 if is_fp8 else self._element
        of_weight, of_x = self._layout(factor, width, num_outputs), self._layout(factor, width, num_tokens)
        of_product = self._layout(self._element, num_outputs, num_tokens, all_outputs)
        algorithm, found, first = Algorithm(), c_int32(), (self._handle, operation)
        layouts = (of_weight, of_x, of_product, of_product)
        call("MatmulAlgoGetHeuristic", *first, *layouts, preference, 1, algorithm, byref(found))
        if not found.value:
            raise ShardlineError(
                f"cuBLASLt has no {'FP8 ' * is_fp8}matmul of {num_outputs} x {width} for {self._gpu.name}. "
                "Set tensorrt_only."
            )

        def enqueue(product: Address, x: Address, weight: Address, bias: Address) -> None:
            if has_bias:
                self._set("MatmulDesc", operation, BIAS_POINTER, c_void_p(bias))
            factors = (byref(c_float(SHRINK if is_fp8 else 1)), c_void_p(weight), of_weight, c_void_p(x), of_x)
            result = (c_void_p(product), of_product)
            how = (algorithm, self._workspace, c_size_t(WORKSPACE_BYTES), c_void_p(self._stream.handle))
            call("Matmul", *first, *factors, byref(c_float(0)), *result, *result, *how)

        return enqueue

    def _set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        call(f"{kind}SetAttribute", handle, attribute, byref(value), c_size_t(sizeof(value)))

    def _layout(self, element: int, rows: int, columns: int, stride: int = 0) -> c_void_p:
        return self._create("MatrixLayout", element, c_uint64(rows), c_uint64(columns), c_int64(stride or rows))

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        call(f"{kind}Create", byref(handle := c_void_p()), *arguments)
        self._gpu.own(handle, getattr(library(), f"cublasLt{kind}Destroy"))
        return handle
