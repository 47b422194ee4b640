"""The one module that imports TensorRT: it builds a subgraph into a plan, and runs a plan.

`tensorrt` is used where it is installed, else TensorRT-RTX. They share the network API. RTX builds without a GPU, and
compiles its kernels when a plan is loaded; the calls behind `IS_RTX` are for that.
"""

import logging
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from typing import Any

import numpy as np

from shardline.models.config import Activation, DType
from shardline.models.errors import ShardlineError
from shardline.models.nn.composed_ops import ComposedOps
from shardline.models.nn.ops import LEAST_MATCH
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.models.quantization.fp8 import LARGEST
from shardline.models.quantization.policy import MIN_FP8_COMPUTE_CAPABILITY
from shardline.workers.backends.cuda.graph.ir import Parameter, Subgraph
from shardline.workers.backends.cuda.runtime.disk_cache import CacheEntry
from shardline.workers.backends.cuda.runtime.driver import Address, Stream

IS_RTX = find_spec("tensorrt") is None
trt: Any = import_module("tensorrt_rtx" if IS_RTX else "tensorrt")
LIBRARY = f"{'TensorRT-RTX' if IS_RTX else 'TensorRT'} {trt.__version__}"
# Raise this when a change to this file would build a different plan from the same subgraph.
ENGINE_EPOCH = 2
_TARGETS = {int(each): each for each in trt.ComputeCapability.__members__.values()} if IS_RTX else {}
PORTABLE_CAPABILITIES = tuple(sorted(capability for capability in _TARGETS if capability >= 80))
"""The compute capabilities that a plan is for when it is built with no GPU."""

logger = logging.getLogger(__name__)


class Log(trt.ILogger):  # type: ignore[misc]
    """TensorRT's log. It reports a failure as None or False, and says why only here."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(message)
            logger.error("%s: %s", LIBRARY, message)

    def require(self, result: Any, doing: str) -> Any:
        if result is None or result is False:
            reason = self.errors[0] if self.errors else "no reason given"
            remedy = " (On a data-centre GPU, which it does not list, try the extra cu13-tensorrt.)" if IS_RTX else ""
            raise ShardlineError(f"{LIBRARY} failed to {doing}: {reason}{remedy}")
        return result


LOG = Log()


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


def _tensor_name(operand: int, role: str = "data") -> str:
    """Returns the network's name for a part of an operand, which is known by its place in the subgraph's interface."""
    return f"{role}{operand}"


_ONE_BUILD = threading.Lock()
"""Only RTX can build several plans at once, and only if all are for the current GPU."""
WORKSPACE_BYTES = 1 << 30
"""An engine's scratch memory is held for as long as it serves, and `tensorrt` would allow it the whole GPU."""


def plan_entry(subgraph: Subgraph, num_tokens: int, dtype: DType, gpu_name: str) -> CacheEntry:
    return CacheEntry("plans", ENGINE_EPOCH, LIBRARY, gpu_name, dtype, num_tokens, subgraph)


def build_plan(subgraph: Subgraph, num_tokens: int, dtype: DType, gpu_name: str | None) -> bytes:
    """Builds for the calling thread's GPU, which has this name. With None it builds for PORTABLE_CAPABILITIES."""
    builder = trt.Builder(LOG)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    places, ops = count(), NetworkOps(network)
    element = trt.bfloat16 if dtype == "bfloat16" else trt.float16
    inputs = [
        network.add_input(_tensor_name(next(places)), element, (num_tokens, value.width)) for value in subgraph.inputs
    ]

    def add_weight(parameter: Parameter) -> Any:
        """A vector becomes one row, which broadcasts over the tokens. So do the scales of an FP8 matrix."""
        place, shape = next(places), parameter.shape
        if parameter.format != FP8_PER_ROW:
            return network.add_input(_tensor_name(place), element, (1, *shape)[-2:])
        parts = {"data": (trt.fp8, shape), "scale": (trt.float32, (1, shape[0]))}
        return {role: network.add_input(_tensor_name(place, role), *part) for role, part in parts.items()}

    for output in subgraph.replay(ops, inputs, [*map(add_weight, subgraph.parameters)]):
        output.name = _tensor_name(next(places))
        network.mark_output(output)
    config = builder.create_builder_config()
    if IS_RTX:
        is_fp8 = any(each.format == FP8_PER_ROW for each in subgraph.parameters)
        portable = [
            _TARGETS[each] for each in PORTABLE_CAPABILITIES if each >= MIN_FP8_COMPUTE_CAPABILITY or not is_fp8
        ]
        targets = [trt.ComputeCapability.CURRENT] if gpu_name else portable
        config.num_compute_capabilities = len(targets)
        for index, target in enumerate(targets):
            config.set_compute_capability(target, index)
    with nullcontext() if IS_RTX and gpu_name else _ONE_BUILD, nullcontext() if IS_RTX else _timed(config, gpu_name):
        return bytes(LOG.require(builder.build_serialized_network(network, config), "build an engine"))


@contextmanager
def _timed(config: Any, gpu_name: str | None) -> Iterator[None]:
    """Gives a build its workspace and the timings of earlier builds, and afterwards adds its own to those."""
    entry = CacheEntry("tactic-timings", LIBRARY, gpu_name)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    config.set_timing_cache(timings := config.create_timing_cache(entry.read() or b""), ignore_mismatch=False)
    yield
    with entry.lock():  # Other ranks have added theirs meanwhile.
        timings.combine(config.create_timing_cache(entry.read() or b""), ignore_mismatch=False)
        entry.write(bytes(timings.serialize()))


class TensorRtEngine:
    """One subgraph at one token count, on the calling thread's GPU."""

    def __init__(self, subgraph: Subgraph, num_tokens: int, dtype: DType, gpu_name: str, plan: bytes | None) -> None:
        """Without a `plan`, one is taken from the cache, or built."""
        key = subgraph, num_tokens, dtype, gpu_name
        plan = plan or plan_entry(*key).read_or_make(lambda: build_plan(*key))
        self._runtime = trt.Runtime(LOG)
        self._engine = LOG.require(self._runtime.deserialize_cuda_engine(plan), "load an engine")
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = (
            self._compile(strategy, CacheEntry("plan-kernels", LIBRARY, gpu_name, sha256(plan).digest()))
            if IS_RTX
            else self._engine.create_execution_context(strategy)
        )
        self._context = LOG.require(context, "prepare an engine")
        self.scratch_bytes: int = self._engine.device_memory_size_v2

    def use_scratch(self, address: Address) -> None:
        """Engines run one at a time, so all of them share one area."""
        self._context.set_device_memory(address, self.scratch_bytes)

    def enqueue(self, tensors: Sequence[Mapping[str, Address]], stream: Stream) -> None:
        """`tensors` follow the subgraph's interface, and give the address of each part."""
        for place, parts in enumerate(tensors):
            for role, address in parts.items():
                self._context.set_tensor_address(_tensor_name(place, role), address)
        LOG.require(self._context.execute_async_v3(stream.handle), "run an engine")

    def close(self) -> None:
        """Releases each object before the one that made it."""
        self._context = self._config = self._kernels = self._engine = self._runtime = None

    def _compile(self, strategy: Any, entry: CacheEntry) -> Any:
        self._config = self._engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(strategy)
        self._kernels = self._config.create_runtime_cache()
        is_cached = (stored := entry.read()) is not None and self._kernels.deserialize(stored)
        self._config.set_runtime_cache(self._kernels)
        context = self._engine.create_execution_context(self._config)
        if context is not None and not is_cached:
            entry.write(bytes(self._kernels.serialize()))
        return context
