"""Compares an n-gram table's look-up and convolution with NumPy at start.

The table's sizes are arguments, so a small one tries the very cubins that will serve.
"""

from dataclasses import replace

import numpy as np

from shardline.models.nn.embeddings import head_columns
from shardline.models.nn.spec import NgramSpec
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.workers.backends.cpu.ngrams import ngram_rows
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.self_check.states import StateStep, StateTrial, guessing_steps
from shardline.workers.backends.cuda.self_check.step import Checks, StepTrial

HEAD_ROWS, NUM_IDS, BUCKET = 23, 8, 48


def check_embed_ngrams(step_trial: StepTrial, operation: Operation) -> None:
    serving, spec = operation.arguments
    trial = StateTrial.beside(step_trial, spec.tokens_key)
    head_rows = tuple(range(HEAD_ROWS, HEAD_ROWS + len(spec.table.head_rows)))
    spec = replace(spec, table=replace(spec.table, head_rows=head_rows, boundary_token=1))
    values, own = trial.normal(sum(head_rows), serving.shape[1]), trial.shard.span(head_columns(spec.table))
    if serving.format == FP8_PER_ROW:
        table = trial.weight_of(FP8_PER_ROW, dict(zip(("data", "scale"), fp8.quantize(values), strict=True)))
    else:
        table = trial.weight(values)
    for step in _steps(spec):
        ids = trial.random.integers(0, NUM_IDS, sum(step.lengths), np.int32)
        expected = np.zeros((len(ids), len(head_rows), spec.table.head_size), np.float32)
        expected[..., own.start : own.stop] = trial.host_weights[table].T[ngram_rows(trial.begin(step, ids), ids, spec)]
        got = trial.run("embed_ngrams", (BUCKET, operation.result.width), table, spec)
        trial.compare("n-gram look-up", got, expected.reshape(len(ids), -1))


def check_dilated_conv(step_trial: StepTrial, operation: Operation) -> None:
    x, _, spec = operation.arguments
    trial = StateTrial.beside(step_trial, spec.conv_key)
    taps = trial.weight(trial.normal(x.width, spec.table.conv_size))
    for step in _steps(spec):
        trial.compare("dilated convolution", *trial.run_beside_numpy(step, "dilated_conv", x.width, (x, taps, spec)))


def _steps(spec: NgramSpec) -> list[StateStep]:
    """Runs that are shorter and longer than a state start one, and go on from one."""
    plain = [StateStep(BUCKET, lengths) for lengths in ((1, 20), (2, 1), (20, 9), (1, 5))]
    return plain + guessing_steps(spec.max_guesses, BUCKET, BUCKET)


CHECKS: Checks = {"embed_ngrams": check_embed_ngrams, "dilated_conv": check_dilated_conv}
