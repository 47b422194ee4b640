"""The dense operations, written as layers of a TensorRT network."""

import math
from functools import reduce
from typing import Any

import numpy as np

from shardline.models.layer_configs import Activation
from shardline.models.nn.composed_ops import ComposedOps
from shardline.models.nn.ops import LEAST_MATCH
from shardline.models.quantization.fp8 import LARGEST
from shardline.workers.backends.cuda.tensorrt.library import trt


class NetworkOps(ComposedOps[Any]):
    """The operations of a subgraph, as layers of a strongly typed network. Weights arrive as network inputs."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._constants: list[object] = []  # TensorRT does not copy them.

    def matmul(self, x: Any, weight: Any) -> Any:
        if isinstance(weight, dict):
            return self._fp8_matmul(x, weight["data"], weight["scale"])
        if x.dtype == trt.float16:
            # TensorRT sums float16 products in float16, which doubles the error, unless it finds these casts to fuse.
            return self._cast(self.matmul(self._cast(x, trt.float32), self._cast(weight, trt.float32)), x.dtype)
        layer = self._network.add_matrix_multiply(x, trt.MatrixOperation.NONE, weight, trt.MatrixOperation.TRANSPOSE)
        return layer.get_output(0)

    def vector(self, weight: Any) -> Any:
        return weight

    def rms_norm(self, x: Any, scale: Any, eps: float) -> Any:
        return self.multiply(self._cast(self._normalise(self._cast(x, trt.float32), eps), x.dtype), scale)

    def layer_norm(self, x: Any, scale: Any, bias: Any, eps: float) -> Any:
        wide, wide_scale, wide_bias = (self._cast(each, trt.float32) for each in (x, scale, bias))
        normed = self._normalise(self._centre(wide), eps)
        return self._cast(self.sum(self.multiply(normed, wide_scale), wide_bias), x.dtype)

    def sum(self, a: Any, b: Any) -> Any:
        return self._network.add_elementwise(a, b, trt.ElementWiseOperation.SUM).get_output(0)

    def multiply(self, x: Any, factor: Any) -> Any:
        return self._network.add_elementwise(x, factor, trt.ElementWiseOperation.PROD).get_output(0)

    def scale(self, x: Any, multiplier: float) -> Any:
        return self._cast(self.multiply(self._cast(x, trt.float32), self._constant(multiplier)), x.dtype)

    def group_norm(self, x: Any, scale: Any, size: int, eps: float) -> Any:
        normed = self._cast(self._normalise(self._cast(self._reshape(x, size), trt.float32), eps), x.dtype)
        return self._reshape(self.multiply(self._reshape(normed, scale.shape[1]), scale), x.shape[1])

    def unit_norm(self, x: Any, size: int, eps: float) -> Any:
        normed = self._normalise(self._cast(self._reshape(x, size), trt.float32), eps)
        return self._reshape(self._cast(normed, x.dtype), x.shape[1])

    def clamp(self, x: Any, low: Any, high: Any) -> Any:
        raised = self._network.add_elementwise(x, low, trt.ElementWiseOperation.MAX).get_output(0)
        return self._network.add_elementwise(raised, high, trt.ElementWiseOperation.MIN).get_output(0)

    def join(self, *parts: Any) -> Any:
        layer = self._network.add_concatenation(list(parts))
        layer.axis = 1
        return layer.get_output(0)

    def average(self, x: Any, size: int, gain: float, centre: Any, spread: Any) -> Any:
        mean = self.scale(self._sum_of_runs(x, size), gain * size / x.shape[1])
        if centre is not None:
            centred = self.sum(mean, self.scale(self._cast(centre, trt.float32), -1.0))
            mean = self.multiply(centred, self._cast(spread, trt.float32))
        return self._cast(mean, x.dtype)

    def centre(self, x: Any) -> Any:
        return self._cast(self._centre(self._cast(x, trt.float32)), x.dtype)

    def soft_cap(self, x: Any, cap: float) -> Any:
        return self._cast(self.scale(self.tanh(self.scale(self._cast(x, trt.float32), 1 / cap)), cap), x.dtype)

    def columns(self, x: Any, span: range) -> Any:
        return self._network.add_slice(x, (0, span.start), (x.shape[0], len(span)), (1, 1)).get_output(0)

    def read_streams(self, streams: Any, gates: Any, count: int) -> Any:
        total = self._sum_of_runs(self.multiply(streams, self.sigmoid(gates)), streams.shape[1] // count)
        return self._cast(total, streams.dtype)

    def write_streams(self, x: Any, gates: Any, count: int) -> Any:
        factors = (self.columns(gates, range(index, index + 1)) for index in range(count))
        return self.join(*([x] * count if gates is None else (self.multiply(x, each) for each in factors)))

    def match_streams(self, queries: Any, keys: Any, size: int) -> Any:
        terms = self.multiply(*(self._cast(self._reshape(each, size), trt.float32) for each in (queries, keys)))
        products = self.scale(self._mean(terms), math.sqrt(size))
        bounded = self._network.add_elementwise(
            self._unary(products, "ABS"), self._constant(LEAST_MATCH), trt.ElementWiseOperation.MAX
        ).get_output(0)
        gates = self.sigmoid(self.multiply(self._unary(products, "SIGN"), self._unary(bounded, "SQRT")))
        filled = self.multiply(gates, self._constant(1.0, (1, size)))
        return self._reshape(self._cast(filled, queries.dtype), queries.shape[1])

    def activate(self, x: Any, activation: Activation) -> Any:
        return getattr(self, activation)(x)

    def sigmoid(self, x: Any) -> Any:
        return self._network.add_activation(x, trt.ActivationType.SIGMOID).get_output(0)

    def silu(self, x: Any) -> Any:
        return self.multiply(x, self.sigmoid(x))

    def relu2(self, x: Any) -> Any:
        positive = self._network.add_activation(x, trt.ActivationType.RELU).get_output(0)
        return self.multiply(positive, positive)

    def gelu(self, x: Any) -> Any:
        wide = self._cast(x, trt.float32)
        erf = self._unary(self.multiply(wide, self._constant(math.sqrt(0.5))), "ERF")
        return self._cast(self._gate(wide, erf), x.dtype)

    def gelu_tanh(self, x: Any) -> Any:
        wide, slope = self._cast(x, trt.float32), math.sqrt(2 / math.pi)
        bend = self.multiply(self.multiply(wide, wide), self._constant(0.044715 * slope))
        step = self.tanh(self.multiply(wide, self.sum(bend, self._constant(slope))))
        return self._cast(self._gate(wide, step), x.dtype)

    def tanh(self, x: Any) -> Any:
        return self._network.add_activation(x, trt.ActivationType.TANH).get_output(0)

    def _fp8_matmul(self, x: Any, weight: Any, scales: Any) -> Any:
        """TensorRT multiplies in FP8 only where the scales are constant, so the real ones are applied around it."""
        wide, columns, one = self._cast(x, trt.float32), 1 << 1, self._constant(1.0, shape=())
        sizes = self._unary(wide, "ABS")
        largest = self._network.add_reduce(sizes, trt.ReduceOperation.MAX, columns, True).get_output(0)
        scale = self.sum(self.multiply(largest, self._constant(1 / LARGEST)), self._constant(1e-30))
        scaled = self._network.add_elementwise(wide, scale, trt.ElementWiseOperation.DIV).get_output(0)
        quantized = self._network.add_quantize(scaled, one, trt.fp8).get_output(0)
        factors = (self._network.add_dequantize(each, one, trt.float32).get_output(0) for each in (quantized, weight))
        return self._cast(self.multiply(self.multiply(self.matmul(*factors), scale), scales), x.dtype)

    def _sum_of_runs(self, x: Any, size: int) -> Any:
        """Returns the sum of the runs of `size` columns, in float32."""
        wide = self._cast(x, trt.float32)
        return reduce(self.sum, (self.columns(wide, range(at, at + size)) for at in range(0, x.shape[1], size)))

    def _gate(self, wide: Any, step: Any) -> Any:
        """Returns nothing of `wide` where `step` is -1, and all of it where that is 1."""
        return self.multiply(self.multiply(wide, self._constant(0.5)), self.sum(step, self._constant(1.0)))

    def _normalise(self, wide: Any, eps: float) -> Any:
        padded = self.sum(self._mean(self.multiply(wide, wide)), self._constant(eps))
        root = self._unary(padded, "SQRT")
        return self._network.add_elementwise(wide, root, trt.ElementWiseOperation.DIV).get_output(0)

    def _centre(self, wide: Any) -> Any:
        return self._network.add_elementwise(wide, self._mean(wide), trt.ElementWiseOperation.SUB).get_output(0)

    def _unary(self, x: Any, operation: str) -> Any:
        return self._network.add_unary(x, getattr(trt.UnaryOperation, operation)).get_output(0)

    def _reshape(self, x: Any, width: int) -> Any:
        layer = self._network.add_shuffle(x)
        layer.reshape_dims = (math.prod(x.shape) // width, width)
        return layer.get_output(0)

    def _mean(self, x: Any) -> Any:
        columns = 1 << 1
        return self._network.add_reduce(x, trt.ReduceOperation.AVG, columns, True).get_output(0)

    def _constant(self, value: float, shape: tuple[int, ...] = (1, 1)) -> Any:
        self._constants.append(array := np.full(shape or 1, value, np.float32))
        return self._network.add_constant(shape, trt.Weights(array)).get_output(0)

    def _cast(self, x: Any, dtype: Any) -> Any:
        return self._network.add_cast(x, dtype).get_output(0)
