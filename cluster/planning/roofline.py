"""Estimates a replica's speed: each part of a step takes as long as its memory traffic or its arithmetic needs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from shardline.cluster.planning.gpus import GpuType
from shardline.cluster.planning.memory import RankMemory, ReplicaMemory
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.spec import MAX_DEFERRED, AttentionSpec, LatentSpec
from shardline.models.nn.weights import Weight
from shardline.models.quantization.formats import Fp8PerRow
from shardline.models.quantization.gpu_formats import GpuFp8Block
from shardline.models.quantization.policy import expert_matrices, weight_bytes
from shardline.models.sharding import Layout
from shardline.workers.settings import ReplicaSettings

# The model's constants. First, the shares of the data sheet's figures that each kind of work reaches.
MATMUL_BANDWIDTH = 0.72
FEW_TOKENS, FEW_TOKENS_BANDWIDTH = 32, 0.85
MATMUL_FLOPS = 0.57
ATTENTION_BANDWIDTH = 0.85
ATTENTION_FLOPS = 0.28
# Then costs that do not depend on the amount of work.
LAYER_SECONDS = 10e-6
STEP_SECONDS = 200e-6
SEND_SECONDS = 50e-6


@dataclass(frozen=True)
class StepWork:
    tokens: float
    sampled_rows: float
    context: float
    """The tokens that a row attends to, on average."""
    is_prefill: bool


@dataclass(frozen=True)
class MatmulCost:
    num_bytes: int
    operations: float
    """Those for one row. One in FP8 counts as half."""


class Stage:
    """A pipeline stage, which is as fast as the largest of its ranks."""

    def __init__(self, rank: RankMemory, gpu: GpuType) -> None:
        decoder, shard = Decoder(rank.shard), rank.shard
        self._rank, self._gpu = rank, gpu

        def cost(weights: Iterable[Weight]) -> MatmulCost:
            formats = {weight: rank.formats[weight] for weight in weights if not weight.is_on_host}
            in_fp8 = (gpu.has_fp8 and isinstance(each, Fp8PerRow | GpuFp8Block) for each in formats.values())
            sizes = (math.prod(weight.shape(shard)) for weight in formats)
            operations = sum(size if is_fp8 else 2 * size for size, is_fp8 in zip(sizes, in_fp8, strict=True))
            return MatmulCost(weight_bytes(shard, formats), operations)

        of_layers = [each for block in decoder.blocks for each in block.weights()]
        experts = set(expert_matrices(decoder)).intersection(of_layers)
        self._expert_cost, self._head_cost = cost(experts), cost([decoder.head] * shard.mapping.is_last_stage)
        self._dense_cost = cost(each for each in of_layers if each not in experts)
        mixers = [block.spec.mixer for block in decoder.blocks]
        self._attention_layers = [each for each in mixers if isinstance(each, AttentionSpec | LatentSpec)]

    def seconds(self, step: StepWork) -> float:
        shard = self._rank.shard
        hidden_bytes = step.tokens * shard.config.hidden_size * self._rank.element_bytes
        layer = 2 * self._all_reduce(hidden_bytes) + LAYER_SECONDS
        matmuls = self._matmul(self._dense_cost, step.tokens) + self._experts(step.tokens)
        if shard.mapping.is_last_stage:
            logits_bytes = step.sampled_rows * shard.config.vocab_size * self._rank.element_bytes
            gather = self._all_reduce(logits_bytes) / 2  # An all-gather is the second half of an all-reduce.
            finish = self._matmul(self._head_cost, step.sampled_rows) + gather
        else:
            finish = SEND_SECONDS + hidden_bytes / self._gpu.send_bandwidth
        return len(shard.layers) * layer + matmuls + self._attention(step) + finish + STEP_SECONDS

    def _experts(self, tokens: float) -> float:
        """Returns the experts' seconds if routing is even. Only the experts that some token chooses are read."""
        if (experts := self._rank.shard.config.experts) is None:
            return 0.0
        chosen = experts.per_token / experts.count
        used = 1 - math.pow(1 - chosen, tokens)
        return used * self._matmul(self._expert_cost, tokens * chosen / used)

    def _matmul(self, cost: MatmulCost, rows: float) -> float:
        share = FEW_TOKENS_BANDWIDTH if rows <= FEW_TOKENS else MATMUL_BANDWIDTH
        reading = cost.num_bytes / (self._gpu.bandwidth * share)
        return max(reading, cost.operations * rows / (self._gpu.flops * MATMUL_FLOPS))

    def _attention(self, step: StepWork) -> float:
        """Returns the mixers' seconds. A prompt's rows share the keys they read, and a decoding row reads its own.

        A decoding row also reads its recurrent states, and now and then writes them. Sparse attention counts as dense.
        """
        rank, shard, operations = self._rank, self._rank.shard, 0.0
        num_bytes = rank.state_bytes * (1 + 1 / (MAX_DEFERRED + 1))
        for spec in self._attention_layers:
            if isinstance(spec, LatentSpec):
                context, elements = step.context, spec.kv_rank + spec.rope_size
            else:
                context = min(step.context, spec.window or math.inf)
                elements = 2 * len(shard.own_heads(spec.num_kv_heads)) * spec.head_size
            num_bytes += context * elements * rank.kv_element_bytes
            operations += 4 * context * len(shard.heads) * spec.head_size
        if step.is_prefill:
            return step.tokens * operations / (self._gpu.flops * ATTENTION_FLOPS)
        return step.tokens * num_bytes / (self._gpu.bandwidth * ATTENTION_BANDWIDTH)

    def _all_reduce(self, num_bytes: float) -> float:
        tp = self._rank.shard.mapping.layout.tp
        if tp == 1:
            return 0.0
        bandwidth = self._gpu.link_bandwidth * self._gpu.link_share
        return self._gpu.all_reduce_seconds + 2 * (tp - 1) / tp * num_bytes / bandwidth


class Roofline:
    """One replica, under greedy requests that all have `isl` tokens in and `osl` out."""

    def __init__(self, memory: ReplicaMemory, gpu: GpuType, isl: int, osl: int) -> None:
        tp = memory.settings.layout.tp
        groups = [memory.ranks[start : start + tp] for start in range(0, len(memory.ranks), tp)]
        self._stages = [Stage(max(group, key=lambda rank: rank.weight_bytes), gpu) for group in groups]
        self._step_tokens, self._isl, self._osl = memory.settings.step_tokens, isl, osl
        self.max_running = memory.num_running(isl + osl) or 0

    def prefill_seconds(self, requests: int) -> float:
        """Returns the time for these prompts.

        One chunk passes every stage, and the rest follow at the slowest's pace.
        """
        chunks = math.ceil(requests * self._isl / self._step_tokens)
        step = StepWork(requests * self._isl / chunks, requests / chunks, self._isl / 2, is_prefill=True)
        times = [stage.seconds(step) for stage in self._stages]
        return sum(times) + (chunks - 1) * max(times)

    def inter_token_seconds(self, requests: int) -> float:
        """Returns the time between tokens, with the requests dealt to as many micro-batches as there are stages."""
        batches = min(len(self._stages), requests)
        step = StepWork(requests / batches, requests / batches, self._isl + self._osl / 2, is_prefill=False)
        times = [stage.seconds(step) for stage in self._stages]
        return max(sum(times), batches * max(times))

    def tokens_per_second(self, requests: int) -> float:
        """Returns output tokens a second, for requests that arrive together and run in waves of as many as fit."""
        waves, rest = divmod(requests, self.max_running)
        seconds = waves * self._wave_seconds(self.max_running) + (self._wave_seconds(rest) if rest else 0.0)
        return requests * self._osl / seconds

    def _wave_seconds(self, requests: int) -> float:
        return self.prefill_seconds(requests) + (self._osl - 1) * self.inter_token_seconds(requests)


def estimate_tokens_per_second(
    config: ModelConfig, layout: Layout, gpu: GpuType, requests: int, isl: int, osl: int
) -> float:
    """What `shardline bench` should report as output tok/s for one replica with default settings."""
    settings = ReplicaSettings(checkpoint="", device="cuda", layout=layout, max_seq_len=isl + osl)
    memory = ReplicaMemory(config, settings, gpu)
    if shortfall := memory.shortfall():
        raise InputError(f"{shortfall} Raise tp or pp.")
    return Roofline(memory, gpu, isl, osl).tokens_per_second(requests)
