"""The made-up step on which a decoder's kernels are checked at start."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np

from shardline.models.arrays import cdiv
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.requests import SamplingParams
from shardline.workers.step_plan import IN_FLIGHT, Admission, LogprobsPlan, StepPlan

# The step has decodes and runs, of which the longer ones take several blocks.
STARTS, LENGTHS = (0, 37, 230, 0, 90), (1, 1, 1, 150, 40)
SAMPLINGS = (
    SamplingParams(),
    SamplingParams(temperature=0.8, seed=1),
    SamplingParams(temperature=1.5, top_k=40, top_p=0.9, seed=2),
    SamplingParams(temperature=1.0, min_p=0.05, seed=3),
    SamplingParams(logit_bias=((1, 50.0),)),
)
BUCKET = MAX_CONTEXT = 256
ROPE_RUNS = np.array([(0, 0, 0), (5, 5, 8), (101, 17, 0), (110, 26, 20), (150, 46, 0)], np.int32)
"""Each request has two pictures, for the kernels that take positions from its slot."""


class StepTrial(Trial):
    """One made-up step, with random inputs and weights, through the very cubins that will serve."""

    def __init__(self, context: LaunchContext) -> None:
        super().__init__(context)
        shard, settings = self.shard, context.target.settings
        slots, blocks_each = np.arange(len(STARTS), dtype=np.int32), cdiv(MAX_CONTEXT, settings.block_size)
        table = self.random.permutation(len(slots) * blocks_each).astype(np.int32).reshape(len(slots), -1)
        self.tables = np.stack([table] * pool_layout(shard, settings).num_groups)
        in_flight = np.full_like(slots, IN_FLIGHT)
        self.plan = StepPlan(
            slots=slots,
            starts=np.array(STARTS, np.int32),
            lengths=np.array(LENGTHS, np.int32),
            token_ids=self.random.integers(-2, 6, sum(LENGTHS), np.int32).clip(min=-shard.vocabulary.start)
            + shard.vocabulary.start,
            sampled=slots,
            bucket=BUCKET,
            admissions=tuple(
                Admission(
                    slot,
                    each,
                    slots[:0],
                    0,
                    adapter=slot,
                    penalty_row=0 if each.adjusts_logits else None,
                    rope_runs=ROPE_RUNS,
                )
                for slot, each in enumerate(SAMPLINGS)
            ),
            new_blocks=np.array([(*place, block) for place, block in np.ndenumerate(self.tables)], np.int32),
            logprobs=LogprobsPlan(slots[:0], slots, in_flight, 1, slots, slots),
        )
        self.step = GpuStep(context.stream, context.step)
        self.step.send_inputs(self.plan)

    @property
    def numpy(self) -> Any:
        """The operations that need no attention and no other rank."""
        absent = cast(Any, None)
        return NumpyOps(self.host_weights, self.shard, self.plan.token_ids, {}, absent, absent)


@contextmanager
def step_trial(serving: LaunchContext, shard: ModelShard) -> Iterator[StepTrial]:
    """Gives a trial with the serving context's cubins, and frees all that it has allocated afterwards."""
    sizes = replace(serving.target.settings, max_running=len(STARTS), max_step_tokens=BUCKET, max_seq_len=MAX_CONTEXT)
    with closing(serving.gpu.scope()) as scope:
        yield StepTrial(serving.on(scope, shard, replace(sizes, max_penalized=1, transfers_kv=False)))


Checks = Mapping[str, Callable[[StepTrial, Operation], None]]
"""By the name of an operation. Each is given one that will serve, and tries the same kernels on made-up operands."""
