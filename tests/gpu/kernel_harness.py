"""The kernels of a step, with no model around them."""

from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
from ml_dtypes import finfo

from shardline.models.arrays import cdiv
from shardline.models.nn.spec import attention_spec
from shardline.models.quantization.fp8 import E4M3
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.self_check.attention import reference_attention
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
        self.cache_dtype = E4M3 if settings.get("kv_dtype") else self.element
        self.tolerance = 0.012 if dtype == "bfloat16" else 0.002
        self.numpy = NumpyOps(self.host_weights, shard, None, {}, None, None)

    @cached_property
    def step(self):
        return GpuStep(self.stream, self.context.step)

    def begin(self, plan):
        self.stream.wait()
        self.step.send_inputs(plan)

    def check_ragged_attention(self, window=None):
        self.check_attention([(0, 1)], 1, window)
        self.check_attention([(1500, 1)], 1, window)
        self.check_attention([(15, 1), (16, 1), (0, 5), (333, 6), (64, 1)], 16, window)
        self.check_attention([(60, 20), (0, 11)], 32, window)
        self.check_attention(
            [(0, 1), (17, 1), (3000, 1), (0, 2), (0, 257), (63, 65), (700, 130), (128, 1), (31, 33)], 512, window
        )
        self.check_attention([(int(start), 1) for start in self.random.integers(0, 200, 250)], 256, window)
        self.check_attention([(int(start), 2) for start in self.random.integers(0, 100, 60)], 128, window)

    def check_attention(self, entries, bucket, window=None, first_block=0, value_spread=1):
        """Blocks are scattered, and every cell that holds no token, or is in a page behind the window, holds NaN."""
        shard, size, head_size = self.shard, self.block_size, self.shard.config.head_size
        counts = [cdiv(start + length, size) for start, length in entries]
        tables = np.split(self.random.permutation(sum(counts)), np.cumsum(counts)[:-1])
        cache = np.full((sum(counts), 2, len(shard.kv_heads), size, head_size), np.nan, self.cache_dtype)
        dense_table = np.zeros((len(entries), max(counts)), np.int32)
        for slot, ((start, _), table) in enumerate(zip(entries, tables, strict=True)):
            at = np.arange(max(0, start + 1 - window) // 16 * 16 if window else 0, start)
            cache[table[at // size], :, :, at % size] = self.normal(len(at), 2, len(shard.kv_heads), head_size)
            dense_table[slot, : len(table)] = table
        plan = plan_of(entries, bucket, [table + first_block for table in tables])
        qkv = self.normal(bucket, (len(shard.heads) + 2 * len(shard.kv_heads)) * head_size)
        qkv[:, -len(shard.kv_heads) * head_size :] *= value_spread
        qkv = qkv.astype(self.element)
        qkv[len(plan.token_ids) :] = np.nan
        host_cache = cache.copy()
        spec = replace(attention_spec(shard.config, 0), window=window, scale=head_size**-0.5)
        expected = reference_attention(
            shard, host_cache, dense_table, plan, qkv[: len(plan.token_ids)].astype(np.float32), spec
        )

        pool = self.gpu.allocate(first_block * cache[0].nbytes + cache.nbytes)
        self.context.pool = SimpleNamespace(layer=lambda _: pool)
        self.gpu.write(used := pool + first_block * cache[0].nbytes, cache)
        self.begin(plan)
        for _ in range(2):  # The second run finds what the first left in the split counters.
            got = self.run("attention", (bucket, expected.shape[1]), self.value(qkv), spec)[: len(expected)]
            errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
            assert errors.max() < self.tolerance, (entries[:9], np.flatnonzero(~(errors < self.tolerance)))
        written = self.gpu.read(used, cache.shape, self.cache_dtype).astype(np.float32)
        wanted = host_cache.astype(np.float32)
        # A key that lies between two cells may fall to either, by the last bit of a sine.
        np.testing.assert_allclose(written, wanted, atol=0.002, rtol=float(finfo(self.cache_dtype).eps))
        assert np.mean((written != wanted) & ~np.isnan(wanted)) < 0.01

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
