"""Compares the recurrent kernels with NumPy at start."""

from typing import Any

import numpy as np

from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.ops import RecurrentWeights
from shardline.models.nn.spec import RecurrentSpec
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.kernels.recurrent.launch import RecurrentArguments
from shardline.workers.backends.cuda.self_check.states import StateStep, StateTrial, guessing_steps
from shardline.workers.backends.cuda.self_check.step import BUCKET, Checks, StepTrial
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.recurrent_work import LARGEST_STEPPED_BUCKET

# Each kernel starts a state, and goes on from another's, and from a token that was deferred.
STEPS = (
    StateStep(BUCKET, (1, 70)),
    StateStep(LARGEST_STEPPED_BUCKET, (1, 1)),
    StateStep(BUCKET, (20, 2)),
    StateStep(LARGEST_STEPPED_BUCKET, (1, 3)),
)


def random_recurrent_weights(trial: Trial, spec: RecurrentSpec, is_delta: bool) -> Any:
    """Returns RecurrentWeights of parameters. They decay slowly enough for a token to depend on earlier chunks."""
    num_groups = len(trial.shard.own_heads(spec.num_groups))
    num_heads = num_groups * spec.heads_per_group
    width = num_heads * spec.value_size
    channels = 2 * num_groups * spec.key_size + width

    def weight(mean: float, *shape: int) -> Any:
        return trial.weight(mean + trial.normal(*shape, spread=0.5))

    common = weight(0, channels, 1, spec.conv_size), weight(-4, num_heads), weight(0, num_heads)
    if is_delta:
        return RecurrentWeights(*common, weight(1, spec.value_size))
    return RecurrentWeights(*common, weight(1, width), weight(0, channels), weight(1, num_heads))


def check_recurrence(step_trial: StepTrial, operation: Operation) -> None:
    _, weights, spec, *_, to_rates = RecurrentArguments(*operation.arguments)
    trial = StateTrial.beside(step_trial, CacheKey(spec.layer))
    made_up = {weights: random_recurrent_weights(trial, spec, is_delta=operation.name == "delta_rule")}
    if to_rates:
        made_up[to_rates] = trial.weight(trial.normal(*to_rates.shape, spread=to_rates.shape[1] ** -0.5))
    arguments = [made_up.get(each, each) for each in operation.arguments]
    num_heads = operation.result.width // spec.value_size
    for step in (*STEPS, *guessing_steps(spec.max_guesses, LARGEST_STEPPED_BUCKET, BUCKET)):
        results = trial.run_beside_numpy(step, operation.name, operation.result.width, arguments)
        # A token whose query is at right angles to its key has little but rounding, so heads are compared, not tokens.
        got, expected = (np.stack(np.hsplit(each, num_heads)) for each in results)
        trial.compare(operation.name.replace("_", " "), got.reshape(num_heads, -1), expected.reshape(num_heads, -1))


CHECKS: Checks = dict.fromkeys(("delta_rule", "selective_scan"), check_recurrence)
