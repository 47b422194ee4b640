"""Compares a mixture of experts with NumPy at start.

The kernels take their widths as arguments, so narrow experts are checked in place of the real ones. To keep the check
short, only a few of them differ, and the others repeat those.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from shardline.models.arrays import Floats, round_up
from shardline.models.nn.ops import ExpertVectors, SharedProjections
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import Shape, WeightFormat
from shardline.models.quantization.gpu_formats import GpuFp8Block
from shardline.models.quantization.random_weights import random_parts
from shardline.workers.backends.cpu.experts import ExpertArrays, SharedArrays, apply_experts, apply_shared, route
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter
from shardline.workers.backends.cuda.graph.launch import Addresses, LaunchContext
from shardline.workers.backends.cuda.kernel_table import select
from shardline.workers.backends.cuda.kernels.moe.launch import MoeFusedGemv, MoeGemv, MoeLaunch, MoeWgmma
from shardline.workers.backends.cuda.kernels.moe.operands import Mixture
from shardline.workers.backends.cuda.programs import TOKEN_BUCKETS
from shardline.workers.backends.cuda.self_check.step import BUCKET, Checks, StepTrial
from shardline.workers.backends.cuda.self_check.trial import TOLERANCE, Trial

OUTER_SIZE, INNER_SIZE = 544, 160
"""Neither is a whole number of any kernel's steps, and the first is more than any kernel has in flight."""
DISTINCT_EXPERTS = 5
FEW_TOKENS: dict[object, tuple[int, ...]] = {MoeFusedGemv: (1, 3), MoeGemv: (24,)}
FP8_TOLERANCE = 0.08
"""Rounding the inner rows to FP8 alone moves a result by about 3%, and by 6% at most."""


class MixtureTrial(Trial):
    """Random experts with the options and formats of a `moe` operation, and with the widths of the context's shard."""

    def __init__(self, context: LaunchContext, like: Operation) -> None:
        super().__init__(context)
        _, scores, gate_up, down, self.spec, vectors, shared = like.arguments
        self.num_experts, self._has_share = scores.width, bool(shared and shared.share)
        self.outer_size, inner_size = self.shard.config.hidden_size, len(self.shard.expert_intermediate)
        first, second = (inner_size, self.outer_size), (self.outer_size, inner_size)
        joined = ((1 + self.spec.is_gated) * inner_size, self.outer_size)
        self._matrices = self._repeated(gate_up.format, joined), self._repeated(down.format, second)
        self._vectors = vectors and vectors._make(
            [
                vectors.gate_up_bias and self._repeated(vectors.gate_up_bias.format, joined[:1]),
                vectors.down_bias and self._repeated(vectors.down_bias.format, second[:1]),
                *(each and self.random_weight(each.format, each.shape, 0.2) for each in vectors[2:]),
            ]
        )
        self._shared = shared and [
            each and self.random_weight(each.format, shape, shape[1] ** -0.5)
            for each, shape in ((shared.up, first), (shared.down, second), (shared.gate, first))
        ]

    def inputs(self, num_tokens: int) -> tuple[Floats, Floats, Floats]:
        """Returns rows that FP8 holds exactly, scores by which some experts get many, and a shared expert's shares."""
        x = fp8.values_of(fp8.quantize(self.normal(num_tokens, self.outer_size))[0])
        x *= 2.0 ** self.random.integers(-8, -5, (num_tokens, 1))
        scores = self.normal(num_tokens, self.num_experts) + self.normal(self.num_experts)
        scores = scores.astype(self.element).astype(np.float32)
        if self.spec.sigmoid_router:  # A GPU's sigmoid differs in the last bits, which must not decide a choice.
            bias, nudge = self.host_weights[self._vectors.choice_bias], self.normal(self.num_experts) * 1e-4
            one, other = (np.sort(route(scores, self.spec, bias + each)[0]) for each in (nudge, -nudge))
            is_clear = (one == other).all(axis=1)
            scores[~is_clear] = scores[is_clear.argmax()]
        return x, scores, self.normal(num_tokens, 1)

    def launch(self, row: type[MoeLaunch], x: Floats, scores: Floats, shares: Floats, count: int) -> Floats:
        """Returns what the row's kernels make of a step whose first `count` tokens are real."""
        share = self.value(shares) if self._has_share else None
        shared = self._shared and SharedProjections._make([*self._shared, share])
        arguments = (self.value(x), self.value(scores), *self._matrices, self.spec, self._vectors, shared)
        operation = Operation("moe", arguments, self.value(np.full(x.shape, np.nan)))
        self.gpu.write(self.context.step.at["counts"], np.array([count], np.int32))
        row(operation, self.context.target, len(x)).bind(self.context, Addresses(self.tensors))()
        return self.read(operation.result, len(x))

    def expected(self, x: Floats, scores: Floats, shares: Floats) -> Floats:
        own, values = self.shard.experts, self.host_weights.get
        weights = ExpertArrays._make(map(values, (*self._matrices, *(self._vectors or ExpertVectors()))))
        chosen, routed_shares = route(scores, self.spec, weights.choice_bias, weights.share_scale)
        distinct = np.where(np.isin(chosen, own), (chosen - own.start) % DISTINCT_EXPERTS, -1)
        shard = replace(self.shard, experts=range(DISTINCT_EXPERTS))
        total = apply_experts(shard, x, distinct, routed_shares, weights, self.spec)
        if self._shared:
            shared = SharedArrays._make([*map(values, self._shared), shares if self._has_share else None])
            total += apply_shared(x, shared, self.spec)
        return total

    def _repeated(self, format: WeightFormat, of_expert: Shape) -> Parameter:
        """Returns a weight for all own experts, whose `host_weights` are those of the distinct ones."""
        rows, *width = of_expert
        few = random_parts(format, (DISTINCT_EXPERTS * rows, *width), self.random, width[0] ** -0.5 if width else 0.5)
        parameter = Parameter(len(self.tensors), (len(self.shard.experts) * rows, *width), format)
        self._weights[parameter] = format.dequantize(few).astype(np.float32).T
        specs = format.parts(parameter.shape)
        self.tensors[parameter] = {role: self.gpu.allocate(spec.num_bytes) for role, spec in specs.items()}
        for role, spec in specs.items():
            self.context.stream.write_repeated(self.tensors[parameter][role], few[role], spec.shape[0])
        return parameter


def check_moe(trial: StepTrial, operation: Operation) -> None:
    target, config = trial.context.target, trial.shard.config
    assert config.experts is not None
    matmuls = Mixture(operation, trial.shard).matmuls
    blocks = (each.routed.format.block_rows for each in matmuls if isinstance(each.routed.format, GpuFp8Block))
    unit, start = max(blocks, default=1), trial.shard.expert_intermediate.start
    config = replace(config, hidden_size=round_up(OUTER_SIZE, unit), experts=replace(config.experts, latent_size=None))
    shard = replace(trial.shard, config=config, expert_intermediate=range(start, start + round_up(INNER_SIZE, unit)))
    narrow = MixtureTrial(trial.context.on(trial.gpu, shard, target.settings), operation)
    rows: list[Any] = [select(operation, target, size) for size in TOKEN_BUCKETS]
    for row in dict.fromkeys(rows):
        tolerance = FP8_TOLERANCE if row is MoeWgmma and matmuls[1].is_fp8 else TOLERANCE
        for count in FEW_TOKENS.get(row, (BUCKET,)):
            inputs = narrow.inputs(count)
            got = narrow.launch(row, *inputs, count)
            trial.compare(f"experts' {row.name}", got, narrow.expected(*inputs), tolerance)


CHECKS: Checks = {"moe": check_moe}
