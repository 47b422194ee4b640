"""Compares the copies on either side of data-parallel attention with NumPy at start."""

import numpy as np

from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.self_check.step import BUCKET, Checks, StepTrial


def check_row_copy(trial: StepTrial, operation: Operation) -> None:
    x, rows = trial.normal(BUCKET, operation.result.width), trial.plan.rows_of(trial.shard.mapping.owner)
    packed, expected = np.arange(len(rows)), np.zeros_like(x)
    targets, sources = (packed, rows) if operation.name == "take_own_rows" else (rows, packed)
    expected[targets] = x[sources]
    trial.compare("row copy", trial.run(operation.name, (BUCKET, x.shape[1]), trial.value(x)), expected, tolerance=0)


CHECKS: Checks = dict.fromkeys(("take_own_rows", "place_own_rows"), check_row_copy)
