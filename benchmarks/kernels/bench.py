"""What the kernel benchmarks share: a step's inputs, random operands and a timer."""

import statistics
from pathlib import Path
from typing import Literal

import numpy as np

from shardline.models.arrays import cdiv, runs
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.launch import Enqueue, LaunchContext
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.runtime.driver import Gpu, Stream
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.backends.cuda.weights import fill_random
from shardline.workers.requests import SamplingParams
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from shardline.workers.step_plan import Admission, StepPlan

BLOCK_SIZE, MAX_TOKENS, SLOTS, NUM_BLOCKS = 16, 8192, 1024, 1 << 15
# Launches in a row use different layers' caches and weights, as a model's do, so that none finds its data in L2.
LAYERS = 8


def shard_of(name: str) -> ModelShard:
    """Returns the whole of a model whose config is in benchmarks/."""
    return ModelShard.whole(Checkpoint(Path(__file__).parents[1] / name).config)


class Bench(Trial):
    def __init__(
        self, shard: ModelShard, kv_dtype: Literal["fp8"] | None = None, speculation: SpeculationSettings | None = None
    ) -> None:
        settings = ReplicaSettings(
            "", "cuda", max_running=SLOTS, max_step_tokens=MAX_TOKENS, kv_dtype=kv_dtype, speculation=speculation
        )
        super().__init__(LaunchContext(Stream(Gpu(0)), shard, settings))
        self._step = GpuStep(self.context.stream, self.context.step)

    def filled(self, count: int, deviation: float) -> int:
        address = self.gpu.allocate(2 * count)
        fill_random(self.context, address, count, address, 0.0, deviation)
        return address

    def begin(self, requests: int, start: int, length: int, sampling: SamplingParams) -> None:
        slots = np.arange(requests, dtype=np.int32)
        each = np.full(requests, cdiv(start + length, BLOCK_SIZE), np.int32)
        blocks = np.random.default_rng(0).permutation(NUM_BLOCKS)[: each.sum()]
        plan = StepPlan(
            slots=slots,
            starts=np.full_like(slots, start),
            lengths=np.full_like(slots, length),
            token_ids=np.zeros(requests * length, np.int32),
            sampled=slots,
            bucket=requests * length,
            admissions=tuple(Admission(slot, sampling, slots[:0], 0) for slot in range(requests)),
            new_blocks=np.stack([0 * blocks, np.repeat(slots, each), runs(0 * each, each), blocks], axis=1),
        )
        self._step.send_inputs(plan)

    def time(self, layers: list[Enqueue]) -> float:
        graph = self.context.stream.capture(in_order(layers))
        return statistics.median(self.context.stream.time(graph) for _ in range(9)) / LAYERS
