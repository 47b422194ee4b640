"""Compares a mixture of experts with NumPy at start."""

from dataclasses import replace

import numpy as np

from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.kernels.moe.launch import MOST_GEMV_TOKENS_PER_EXPERT
from shardline.workers.backends.cuda.self_check.step import BUCKET, Checks, StepTrial
from shardline.workers.backends.cuda.self_check.trial import Trial

# Neither is a whole number of any kernel's steps, and the first is more than any kernel has in flight.
EXPERT_HIDDEN, EXPERT_INTERMEDIATE = 584, 72


def check_moe(trial: StepTrial, operation: Operation) -> None:
    """The kernels take their widths as arguments, so narrow experts are checked in place of the real ones."""
    spec = operation.arguments[4]
    config, own = replace(trial.shard.config, hidden_size=EXPERT_HIDDEN), len(trial.shard.experts)
    assert config.experts is not None
    most_by_gemv = MOST_GEMV_TOKENS_PER_EXPERT * config.experts.count // spec.per_token
    narrow = replace(trial.shard, config=config, expert_intermediate=range(EXPERT_INTERMEDIATE))
    settings = replace(trial.context.target.settings, max_step_tokens=most_by_gemv + BUCKET)
    narrowed = Trial(trial.context.on(trial.gpu, narrow, settings))
    gate_up = narrowed.weight(narrowed.normal(own * 2 * EXPERT_INTERMEDIATE, EXPERT_HIDDEN, spread=EXPERT_HIDDEN**-0.5))
    down = narrowed.weight(narrowed.normal(own * EXPERT_HIDDEN, EXPERT_INTERMEDIATE))
    numpy = replace(trial.numpy, weights=narrowed.host_weights)
    for name, size in (("experts' GEMV", most_by_gemv), ("experts' GEMM", settings.step_tokens)):
        x, scores = narrowed.normal(size, EXPERT_HIDDEN), narrowed.normal(size, config.experts.count)
        trial.gpu.write(narrowed.context.step.at["counts"], np.array([size], np.int32))
        got = narrowed.run("moe", (size, EXPERT_HIDDEN), narrowed.value(x), narrowed.value(scores), gate_up, down, spec)
        trial.compare(name, got, numpy.moe(x, scores, gate_up, down, spec))


CHECKS: Checks = {"moe": check_moe}
