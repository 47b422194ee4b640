"""Checks the kernels around a draft's network at start. NumPy stands in for the network, and for accepting."""

from dataclasses import replace

import numpy as np

from shardline.models.arrays import Floats, Ints, cdiv
from shardline.workers.backends.cpu.drafting import guess
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.self_check.step import BUCKET, STARTS, StepTrial, step_trial
from shardline.workers.backends.cuda.speculation.passes import (
    DraftLogits,
    DraftPasses,
    Features,
    PassNetwork,
    RecordSender,
)
from shardline.workers.backends.cuda.speculation.shift import TokenShift
from shardline.workers.backends.cuda.step.slot_state import max_guesses
from shardline.workers.sampling.penalties import penalty_state
from shardline.workers.step_plan import DraftPlan

WIDTH = 24
ACCEPTED = np.array([0, 0, 0, 149, 37], np.int32)
"""In each entry of the trial's step, the row that is taken to be the last that holds."""


def check_shift(serving: LaunchContext) -> None:
    with step_trial(serving, serving.target.shard) as trial:
        plan, step, shift = trial.plan, trial.context.step, TokenShift(trial.context)
        drawn, following = trial.random.integers(100, size=(2, len(STARTS)), dtype=np.int32)
        features, copied = trial.normal(BUCKET, WIDTH), trial.value(np.zeros((BUCKET, WIDTH)))
        trial.gpu.write(step.sampled_ids, drawn)
        plan = replace(plan, sampled=plan.sampled[1::2], logprobs=None)
        source = trial.gpu.upload(features.astype(trial.element))
        shift.send(replace(plan, draft=DraftPlan(plan.slots[:0], 0, following)), source)
        shift.bind(BUCKET, trial.tensors[copied]["data"], WIDTH)()
        following[plan.sampled] = drawn[: len(plan.sampled)]
        runs = np.split(plan.token_ids, plan.first_rows[1:])
        expected = np.concatenate([np.append(run[1:], last) for run, last in zip(runs, following, strict=True)])
        _compare(trial, trial.gpu.read(step.at["tokens"], (len(expected), 3), np.int32)[:, 0], expected)
        trial.compare("drafting", trial.read(copied, BUCKET), features[: len(expected)], tolerance=0)


def check_passes(serving: LaunchContext, logits: DraftLogits, is_head: bool) -> None:
    with step_trial(serving, serving.target.shard) as trial:
        PassTrial(trial, logits, is_head).run()


class PassTrial:
    """Every entry of the trial's step drafts. The made-up network compares its inputs with what they should be."""

    def __init__(self, trial: StepTrial, logits: DraftLogits, is_head: bool) -> None:
        self._trial, self._shape, self._is_head = trial, logits, is_head
        context, plan, gpu = trial.context, trial.plan, trial.gpu
        rows, positions = plan.first_rows + ACCEPTED, plan.starts + ACCEPTED + 1
        newest = trial.random.integers(logits.size, size=len(rows), dtype=np.int32)
        context.stream.wait()
        gpu.write(context.step.at["drafting"], np.column_stack([plan.slots, rows, positions]))
        gpu.write(context.step.slots.last_sampled, newest)
        self._chains, self._positions = [plan.token_ids[rows], newest], positions
        """The ids so far, and the position of the last of them."""

        of_step = trial.normal(BUCKET, WIDTH)
        self._expected_features, self._input = of_step[rows], trial.value(np.zeros((len(rows), WIDTH)))
        self._output, source = (trial.tensors[trial.value(each)]["data"] for each in (of_step, of_step))
        features = Features(trial.tensors[self._input]["data"], source, self._output, WIDTH if is_head else 0)
        self._num_parts = cdiv(logits.size, logits.stride)
        self._logits = gpu.upload(np.zeros((self._num_parts, len(rows), logits.stride), trial.element))
        self._own = context.step.with_record(gpu, context.step.layout)
        networks = {len(rows): PassNetwork(BUCKET, self._network, self._logits)}
        self._passes = DraftPasses(context, RecordSender(context, self._own), networks, logits, features)

    def run(self) -> None:
        trial, slots = self._trial, self._trial.context.step.slots
        count = min(max_guesses(trial.context.target.settings), 2)
        self._passes.send(replace(trial.plan, draft=DraftPlan(trial.plan.sampled, count)), BUCKET)
        for _ in range(count):
            self._passes.bind(len(STARTS))()
        got = trial.gpu.read(slots.rounds, (len(STARTS),), slots.round_dtype)["guesses"][:, :count]
        _compare(trial, got, np.column_stack(self._chains[2:]))

    def _network(self) -> None:
        trial, num_entries = self._trial, len(STARTS)
        (before, newest), positions = self._chains[-2:], self._positions
        columns = [newest, positions - 1] if self._is_head else [before, positions - 1, newest, positions]
        expected = np.column_stack(columns).reshape(-1, 2)
        _compare(trial, trial.gpu.read(self._own.at["tokens"], (len(expected), 3), np.int32)[:, ::2], expected)
        if self._is_head:
            trial.compare("drafting", trial.read(self._input, num_entries), self._expected_features, tolerance=0)
        self._expected_features = trial.normal(num_entries, WIDTH)
        trial.gpu.write(self._output, self._expected_features.astype(trial.element))
        parts = trial.normal(self._num_parts, num_entries, self._shape.stride, spread=3.0)
        trial.gpu.write(self._logits, parts.astype(trial.element))
        self._positions = self._positions + 1
        self._chains.append(self._guesses(np.concatenate(parts, axis=1)[:, : self._shape.size]))

    def _guesses(self, logits: Floats) -> Ints:
        vocab_size, token_ids = self._trial.shard.config.vocab_size, self._shape.token_ids
        draws = zip(logits, self._trial.plan.admissions, self._positions.tolist(), strict=True)
        return np.array(
            [guess(row, token_ids, each.sampling, penalty_state(each, vocab_size), at) for row, each, at in draws],
            np.int32,
        )


def _compare(trial: StepTrial, got: Ints, expected: Ints) -> None:
    trial.compare("drafting", got.reshape(-1, 1), expected.reshape(-1, 1), tolerance=0)
