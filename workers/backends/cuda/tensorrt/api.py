"""Builds a subgraph into a TensorRT plan, and runs a plan.

TensorRT-RTX builds without a GPU, and compiles its kernels when a plan is loaded. The calls behind `IS_RTX` do that.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from itertools import count
from typing import Any

from shardline.models.config import DType
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.models.quantization.policy import MIN_FP8_COMPUTE_CAPABILITY
from shardline.workers.backends.cuda.graph.ir import Parameter, Subgraph
from shardline.workers.backends.cuda.runtime.disk_cache import CacheEntry
from shardline.workers.backends.cuda.runtime.driver import Address, Stream
from shardline.workers.backends.cuda.tensorrt.library import IS_RTX, LIBRARY, LOG, PORTABLE_CAPABILITIES, TARGETS, trt
from shardline.workers.backends.cuda.tensorrt.network_ops import NetworkOps

# Raise this when a change to this file or to network_ops.py would build a different plan from the same subgraph.
ENGINE_EPOCH = 2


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
        portable = [TARGETS[each] for each in PORTABLE_CAPABILITIES if each >= MIN_FP8_COMPUTE_CAPABILITY or not is_fp8]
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
