"""Runs single operations through the kernel table on made-up operands, and compares their results with NumPy's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats
from shardline.models.errors import ShardlineError
from shardline.models.quantization.formats import NUMPY_DTYPES, Dense, Parts, Shape, WeightFormat
from shardline.models.quantization.random_weights import random_parts
from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Parameter, Value, cut
from shardline.workers.backends.cuda.graph.launch import DeviceTensor, Enqueue, LaunchContext
from shardline.workers.backends.cuda.kernel_table import lower

TOLERANCE = 0.03


class Trial:
    """What it allocates belongs to the context's GPU, which should be a scope."""

    def __init__(self, context: LaunchContext) -> None:
        self.context, self.gpu, self.shard = context, context.gpu, context.target.shard
        self.element, self.random = NUMPY_DTYPES[context.target.dtype], np.random.default_rng(0)
        self.tensors: dict[Operand, DeviceTensor] = {}
        self._weights: dict[Parameter, Floats] = {}

    @property
    def host_weights(self) -> Mapping[Any, Floats]:
        """The values of its parameters, as NumpyOps wants them."""
        return self._weights

    def normal(self, *shape: int, spread: float = 1.0) -> Floats:
        """Returns random numbers that the compute dtype holds exactly."""
        return (self.random.standard_normal(shape, np.float32) * spread).astype(self.element).astype(np.float32)

    def value(self, rows: NDArray[Any]) -> Value:
        self.tensors[value := Value(len(self.tensors), rows.shape[1])] = {
            "data": self.gpu.upload(rows.astype(self.element))
        }
        return value

    def weight(self, values: NDArray[Any]) -> Parameter:
        return self.weight_of(Dense(self.context.target.dtype), {"data": values.astype(self.element)})

    def random_weight(self, format: WeightFormat, shape: Shape, deviation: float = 1.0) -> Parameter:
        return self.weight_of(format, random_parts(format, shape, self.random, deviation))

    def weight_of(self, format: WeightFormat, parts: Parts) -> Parameter:
        values = format.dequantize(parts).astype(np.float32)
        parameter = Parameter(len(self.tensors), values.shape, format)
        self.tensors[parameter] = {role: self.gpu.upload(part) for role, part in parts.items()}
        self._weights[parameter] = values.T
        return parameter

    def bind(self, operation: Operation, num_tokens: int) -> Enqueue:
        call = cut([operation], [operation.result])
        schedule = lower(call.subgraph, self.context.target, num_tokens)
        tensors = [self.tensors[operand] for operand in call.operands]
        return schedule.bind(self.context, tensors, self.gpu.allocate(schedule.scratch.num_bytes))

    def run(self, name: str, shape: tuple[int, int], *arguments: object) -> Floats:
        """Returns the operation's result, which has this shape. What no kernel wrote is NaN."""
        result = self.value(np.full(shape, np.nan, self.element))
        self.bind(Operation(name, arguments, result), shape[0])()
        return self.read(result, shape[0])

    def read(self, value: Value, num_tokens: int) -> Floats:
        return self.gpu.read(self.tensors[value]["data"], (num_tokens, value.width), self.element).astype(np.float32)

    def compare(self, name: str, got: NDArray[Any], expected: NDArray[Any], tolerance: float = TOLERANCE) -> None:
        """Raises unless the first rows of `got` are close to those of `expected`."""
        errors = np.linalg.norm(got[: len(expected)] - expected, axis=1)
        if num_wrong := np.sum(~(errors <= tolerance * np.linalg.norm(expected, axis=1))):
            raise ShardlineError(
                f"The {name} kernel on {self.gpu.name} disagrees with NumPy in {num_wrong} of {len(expected)} rows in "
                f"{self.element}. This is a fault of Shardline's: report it, and serve this model with --device cpu."
            )
