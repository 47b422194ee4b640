"""TensorRT's row of the kernel table, and the engines of a rank: one for each subgraph and size of step."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from shardline.models.quantization.formats import FP8_PER_ROW, Dense
from shardline.models.quantization.policy import MIN_FP8_COMPUTE_CAPABILITY
from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Subgraph, SubgraphCall, Value
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, Launch, LaunchContext, Target
from shardline.workers.backends.cuda.tensorrt.api import TensorRtEngine

EngineKey = tuple[Subgraph, int]
"""A subgraph and its number of tokens."""


class TensorRt:
    """TensorRT's row of the kernel table. Consecutive operations that it takes share one launch."""

    name = "TensorRT"

    def refusal(self, operation: Operation, target: Target, num_tokens: int) -> str | None:
        formats = {each.format for each in operation.operands if not isinstance(each, Value)}
        if FP8_PER_ROW in formats and target.capability < MIN_FP8_COMPUTE_CAPABILITY:
            return "it takes FP8 weights only on a GPU that has FP8"
        return None if formats <= {Dense(target.dtype), FP8_PER_ROW} else "it takes 16-bit and FP8 weights"


@dataclass(frozen=True)
class TensorRtLaunch(Launch):
    call: SubgraphCall
    num_tokens: int

    @property
    def key(self) -> EngineKey:
        return self.call.subgraph, self.num_tokens

    @property
    def reads(self) -> tuple[Operand, ...]:
        return *self.call.inputs, *self.call.parameters

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.call.outputs

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        tensors = [at.tensors[operand] for operand in self.call.operands]
        return partial(context.shared(TensorRtEngines).engines[self.key].enqueue, tensors, context.stream)


class TensorRtEngines:
    def __init__(self, context: LaunchContext) -> None:
        self._gpu, self._dtype = context.gpu, context.target.dtype
        self.engines: dict[EngineKey, TensorRtEngine] = {}

    def load(
        self, wanted: Sequence[EngineKey], plans: Mapping[EngineKey, bytes], progress: Callable[[str], None]
    ) -> None:
        """Loads every engine that the rank will run. Those not among `plans` come from the cache, or are built."""
        gpu = self._gpu
        with ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=gpu.activate) as pool:
            loading = {key: pool.submit(TensorRtEngine, *key, self._dtype, gpu.name, plans.get(key)) for key in wanted}
            for key, engine in loading.items():
                self.engines[key] = gpu.own(engine.result(), TensorRtEngine.close)
                progress(f"building engines ({len(self.engines)} of {len(wanted)})")
        scratch = gpu.allocate(max((engine.scratch_bytes for engine in self.engines.values()), default=0))
        for each in self.engines.values():
            each.use_scratch(scratch)
