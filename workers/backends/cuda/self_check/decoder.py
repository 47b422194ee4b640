"""Compares with NumPy, at start, every kernel of a decoder that is not dense, so that a wrong one never serves."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints, cdiv, runs
from shardline.models.nn.cache_spec import CacheKey, PagedSpec
from shardline.models.nn.ops import Key
from shardline.models.nn.spec import AttentionSpec, MoESpec
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.sampling import sample, score
from shardline.workers.backends.cpu.step_cache import CacheView, StepCache
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernel_table import KernelSelection
from shardline.workers.backends.cuda.kernels.embedding.launch import gather_head_rows
from shardline.workers.backends.cuda.kernels.moe.launch import MOST_GEMV_TOKENS_PER_EXPERT
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.kv_cache.dtype import to_kv_dtype
from shardline.workers.requests import SamplingParams
from shardline.workers.sampling.penalties import penalty_state
from shardline.workers.step_plan import IN_FLIGHT, Admission, LogprobsPlan, StepPlan

# The step has decodes and runs, within the window and past it, of which the longer ones take several blocks.
STARTS, LENGTHS, WINDOW = (0, 37, 230, 0, 90), (1, 1, 1, 150, 40), 70
SAMPLINGS = (
    SamplingParams(),
    SamplingParams(temperature=0.8, seed=1),
    SamplingParams(temperature=1.5, top_k=40, top_p=0.9, seed=2),
    SamplingParams(temperature=1.0, min_p=0.05, seed=3),
    SamplingParams(logit_bias=((1, 50.0),)),
)
BUCKET = MAX_CONTEXT = 256
# Neither is a whole number of any kernel's steps, and the first is more than any kernel has in flight.
EXPERT_HIDDEN, EXPERT_INTERMEDIATE = 584, 72


def check_decoder_kernels(serving: LaunchContext, selection: KernelSelection) -> None:
    """It leaves nothing behind on the GPU. The all-reduce has a check of its own, since it needs every rank."""
    target = serving.target
    operations = (subgraph.operations[0] for subgraph, _ in selection.schedules if not subgraph.is_dense)
    checks = dict.fromkeys(_check_for(each, target.shard.layers[0]) for each in operations if each.name != "all_reduce")
    small = replace(target.settings, max_running=len(STARTS), max_step_tokens=BUCKET, max_seq_len=MAX_CONTEXT)
    with closing(serving.gpu.scope()) as scope:
        trial = DecoderTrial(
            serving.on(scope, target.shard, replace(small, max_penalized=1, speculation=None, transfers_kv=False))
        )
        for name, *arguments in checks:
            getattr(trial, name)(*arguments)
        if target.shard.mapping.is_last_stage:
            trial.head_rows()
            trial.sampling()


def _check_for(operation: Operation, layer: int) -> tuple[Any, ...]:
    """Returns the name of a method of DecoderTrial, and its arguments. Layers that are alike give the same."""
    last = operation.arguments[-1]
    if isinstance(last, AttentionSpec):
        return "attention", replace(last, layer=layer, window=last.window and WINDOW)
    return (operation.name,) if operation.name == "embed" else (operation.name, last)


def reference_attention(
    shard: ModelShard, cache: NDArray[Any], table: Ints, plan: StepPlan, qkv: Floats, spec: AttentionSpec
) -> Floats:
    """Returns NumPy's attention over one layer's cache as a GPU holds it, and appends to that cache."""
    kept = PagedSpec(shard.config.num_kv_heads, shard.config.head_size, spec.window)
    views = {CacheKey(spec.layer): CacheView(kept, 0, cache.transpose(0, 3, 1, 2, 4))}
    return PagedAttention(shard, StepCache(views, table[None], plan))(qkv, spec)


class DecoderTrial(Trial):
    """One made-up step, with random inputs and weights, through the very cubins that will serve."""

    def __init__(self, context: LaunchContext) -> None:
        super().__init__(context)
        shard, settings = self.shard, context.target.settings
        self._qkv_width = (len(shard.heads) + 2 * len(shard.kv_heads)) * shard.config.head_size
        slots, blocks_each = np.arange(len(STARTS), dtype=np.int32), cdiv(MAX_CONTEXT, settings.block_size)
        table = self.random.permutation(len(slots) * blocks_each).astype(np.int32).reshape(len(slots), -1)
        self._tables = np.stack([table] * pool_layout(shard, settings).num_groups)
        in_flight = np.full_like(slots, IN_FLIGHT)
        self._plan = StepPlan(
            slots=slots,
            starts=np.array(STARTS, np.int32),
            lengths=np.array(LENGTHS, np.int32),
            token_ids=self.random.integers(-2, 6, sum(LENGTHS), np.int32).clip(min=-shard.vocabulary.start)
            + shard.vocabulary.start,
            sampled=slots,
            bucket=BUCKET,
            admissions=tuple(
                Admission(slot, each, slots[:0], 0, adapter=slot + 1, penalty_row=0 if each.adjusts_logits else None)
                for slot, each in enumerate(SAMPLINGS)
            ),
            new_blocks=np.array([(*place, block) for place, block in np.ndenumerate(self._tables)], np.int32),
            logprobs=LogprobsPlan(slots[:0], slots, in_flight, 1, slots, slots),
        )
        self._step = GpuStep(context.stream, context.step)
        self._step.send_inputs(self._plan)

    @property
    def _numpy(self) -> Any:
        """The operations that need no attention and no other rank."""
        absent = cast(Any, None)
        return NumpyOps(self.host_weights, self.shard, self._plan.token_ids, {}, absent, absent)

    def embed(self) -> None:
        """The step's ids lie at the start of the rank's vocabulary, or just before it."""
        table = self.weight(self.normal(6, hidden_size := self.shard.config.hidden_size))
        self.compare("embedding", self.run("embed", (BUCKET, hidden_size), table), self._numpy.embed(table))

    def look_up(self, key: Key) -> None:
        plan, table = self._plan, self.normal(MAX_CONTEXT, 24)
        rows = runs(plan.starts, plan.lengths) if key == "position" else np.repeat(plan.slots + 1, plan.lengths)
        self.compare(f"look-up by {key}", self.run("look_up", (BUCKET, 24), self.weight(table), key), table[rows])

    def qk_norm(self, eps: float) -> None:
        qkv = self.normal(BUCKET, self._qkv_width)
        scales = [self.weight(self.normal(self.shard.config.head_size)) for _ in range(2)]
        got = self.run("qk_norm", (BUCKET, self._qkv_width), self.value(qkv), *scales, eps)
        self.compare("head norm", got, self._numpy.qk_norm(qkv, *scales, eps))

    def attention(self, spec: AttentionSpec) -> None:
        shard, settings = replace(self.shard, layers=self.shard.layers[:1]), self.context.target.settings
        spec = replace(spec, scale=shard.config.head_size**-0.5)
        self.context.pool = pool = PoolMemory(self.gpu, shard, settings, self._tables[0].size)
        shape = (self._tables[0].size, 2, len(shard.kv_heads), settings.block_size, shard.config.head_size)
        cache, qkv = to_kv_dtype(self.normal(*shape), pool.kv_dtype), self.normal(BUCKET, self._qkv_width)
        self.gpu.write(pool.address, cache)
        expected = reference_attention(shard, cache.copy(), self._tables[0], self._plan, qkv[: sum(LENGTHS)], spec)
        got = self.run("attention", (BUCKET, expected.shape[1]), self.value(qkv), spec)
        self.compare("sliding-window attention" if spec.window else "attention", got, expected)

    def moe(self, spec: MoESpec) -> None:
        """The kernels take their widths as arguments, so narrow experts are checked in place of the real ones."""
        config, own = replace(self.shard.config, hidden_size=EXPERT_HIDDEN), len(self.shard.experts)
        assert config.experts is not None
        most_by_gemv = MOST_GEMV_TOKENS_PER_EXPERT * config.experts.count // spec.per_token
        narrow = replace(self.shard, config=config, expert_intermediate=range(EXPERT_INTERMEDIATE))
        settings = replace(self.context.target.settings, max_step_tokens=most_by_gemv + BUCKET)
        trial = Trial(self.context.on(self.gpu, narrow, settings))
        gate_up = trial.weight(trial.normal(own * 2 * EXPERT_INTERMEDIATE, EXPERT_HIDDEN, spread=EXPERT_HIDDEN**-0.5))
        down = trial.weight(trial.normal(own * EXPERT_HIDDEN, EXPERT_INTERMEDIATE))
        numpy = replace(self._numpy, weights=trial.host_weights)
        for name, size in (("experts' GEMV", most_by_gemv), ("experts' GEMM", settings.step_tokens)):
            x, scores = trial.normal(size, EXPERT_HIDDEN), trial.normal(size, config.experts.count)
            self.gpu.write(trial.context.step.at["counts"], np.array([size], np.int32))
            got = trial.run("moe", (size, EXPERT_HIDDEN), trial.value(x), trial.value(scores), gate_up, down, spec)
            self.compare(name, got, numpy.moe(x, scores, gate_up, down, spec))

    def head_rows(self) -> None:
        whole, num_rows = self.normal(BUCKET, 24), len(STARTS)
        gathered, source = self.value(np.zeros((num_rows, 24))), self.gpu.upload(whole.astype(self.element))
        gather_head_rows(self.context, num_rows, self.tensors[gathered]["data"], source, 24)()
        self.compare("row gather", self.read(gathered, num_rows), whole[self._plan.head_rows])

    def sampling(self) -> None:
        plan, shard, sampler = self._plan, self.shard, self.context.shared(Sampler)
        num_rows, vocab_size = len(STARTS), shard.config.vocab_size
        parts = self.normal(shard.mapping.layout.tp, num_rows, shard.vocabulary_stride, spread=3.0)
        on_device, logits = self.gpu.upload(parts.astype(self.element)), np.concatenate(parts, axis=1)[:, :vocab_size]
        sampler.sample(num_rows, on_device)
        self._step.fetch_result(plan, partial(sampler.report_logprobs, num_rows, on_device))
        self._step.end()
        got = self._step.result()
        draws = zip(logits, plan.admissions, plan.ends.tolist(), strict=True)
        drawn = np.array(
            [sample(row, each.sampling, penalty_state(each, vocab_size), end) for row, each, end in draws], np.int32
        )
        self.compare("sampling", got.token_ids[:, None], drawn[:, None], tolerance=0)
        assert got.scores is not None
        self.compare("logprobs", got.scores.logprobs[:, None] - 1, score(logits, drawn, 0).logprobs[:, None] - 1)
