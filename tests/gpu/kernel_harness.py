"""The kernels of a step, with no model around them."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.shapes import plan_of

NO_HISTORY = np.empty(0, np.int32)


class KernelHarness(Trial):
    def __init__(self, stream, shard, dtype="bfloat16", block_size=16, num_slots=256, **settings):
        options = {"block_size": block_size, "max_running": num_slots, "max_step_tokens": 2048} | settings
        super().__init__(LaunchContext(stream, shard, ReplicaSettings("", "cuda", dtype=dtype, **options)))
        self.stream, self.block_size = stream, block_size
        self.tolerance = 0.012 if dtype == "bfloat16" else 0.002
        self.numpy = NumpyOps(self.host_weights, shard, None, {}, None, None)

    @cached_property
    def step(self):
        return GpuStep(self.stream, self.context.step)

    def begin(self, plan):
        self.stream.wait()
        self.step.send_inputs(plan)

    def sample(self, logits, admissions=(), positions=None, masks=None, **changes):
        """`logits` is [rows, vocabulary]. Padding columns hold infinity, which no kernel may read."""
        tp, stride, rows = self.shard.mapping.layout.tp, self.shard.vocabulary_stride, len(logits)
        padded = np.full((rows, tp * stride), np.inf, self.element)
        padded[:, : logits.shape[1]] = logits
        plan = plan_of([(position - 1, 1) for position in positions or [5] * rows], admissions=admissions)
        self.begin(plan := replace(plan, **changes))
        if masks is not None:
            self.step.send_masks(masks)
        on_device = self.gpu.upload(padded.reshape(rows, tp, stride).transpose(1, 0, 2))
        sampler = self.context.shared(Sampler)
        sampler.sample(rows, on_device)
        self.step.fetch_result(plan, partial(sampler.report_logprobs, rows, on_device))
        self.step.end()
        self.scores = self.step.result().scores
        return self.step.result().token_ids
