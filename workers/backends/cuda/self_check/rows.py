"""Compares the look-ups of a decoder with NumPy at start."""

from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.self_check.step import BUCKET, MAX_CONTEXT, Checks, StepTrial


def check_embed(trial: StepTrial, operation: Operation) -> None:
    """The step's ids lie at the start of the rank's vocabulary, or just before it."""
    table = trial.weight(trial.normal(6, hidden_size := trial.shard.config.hidden_size))
    trial.compare("embedding", trial.run("embed", (BUCKET, hidden_size), table), trial.numpy.embed(table))


def check_look_up(trial: StepTrial, operation: Operation) -> None:
    _, key = operation.arguments
    rows, table = trial.plan.positions, trial.normal(MAX_CONTEXT, 24)
    trial.compare(f"look-up by {key}", trial.run("look_up", (BUCKET, 24), trial.weight(table), key), table[rows])


CHECKS: Checks = {"embed": check_embed, "look_up": check_look_up}
