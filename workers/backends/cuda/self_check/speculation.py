"""Checks resolving, accepting and lookup on two made-up steps: one with known guesses, and one planned behind it."""

from dataclasses import replace
from functools import partial

import numpy as np

from shardline.models.arrays import Floats, Ints, runs
from shardline.workers.backends.cpu.lookup import look_up
from shardline.workers.backends.cpu.sampling import sample
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.self_check.step import BUCKET, SAMPLINGS, StepTrial
from shardline.workers.backends.cuda.speculation.lookup import LookupDrafter
from shardline.workers.backends.cuda.speculation.verifier import Verifier
from shardline.workers.requests import SamplingParams
from shardline.workers.sampling.penalties import penalty_state
from shardline.workers.step_plan import IN_FLIGHT, Admission, CatchUp, DraftPlan, StepPlan, StepResult

START = 40
PENALIZED = SamplingParams(presence_penalty=100.0)
"""Its request has the same logits at every position, so each draw shows which tokens have been counted."""


def check_speculation(trial: StepTrial, max_guesses: int) -> None:
    SpeculationTrial(trial, min(max_guesses, 3)).run()


class GuessingSteps:
    """Runs steps that speculate as a runner does, with given logits in place of a model."""

    def __init__(self, trial: StepTrial) -> None:
        self._trial, self._verifier = trial, Verifier(trial.context)
        self.lookup = LookupDrafter(trial.context) if trial.context.step.slots.histories else None
        self._verifier.capture()
        if self.lookup:
            self.lookup.capture()

    def run(self, plan: StepPlan, logits: Floats) -> StepResult:
        """`logits` is [draws, vocabulary]."""
        trial, shard, sampler = self._trial, self._trial.shard, self._trial.context.shared(Sampler)
        (num_rows, vocab_size), tp = logits.shape, shard.mapping.layout.tp
        padded = np.pad(logits, ((0, 0), (0, tp * shard.vocabulary_stride - vocab_size))).astype(trial.element)
        on_device = trial.gpu.upload(padded.reshape(num_rows, tp, -1).transpose(1, 0, 2))
        trial.step.send_inputs(plan)
        self._verifier.resolve()
        sampler.sample(num_rows, on_device)
        trial.step.fetch_result(plan, partial(sampler.report_logprobs, num_rows, on_device))
        self._verifier.accept()
        if self.lookup and plan.draft:
            self.lookup.look_up()
        trial.step.fetch_rounds(plan)
        trial.step.end()
        return trial.step.result()


class SpeculationTrial:
    """The reference is plain decoding, one token at a time. The last slot has the penalty, and all of its guesses hold.
    Each slot before it has one fewer that holds.
    """

    def __init__(self, trial: StepTrial, num_guesses: int) -> None:
        self._trial, self._num_guesses = trial, num_guesses
        self._slots = slots = trial.plan.slots
        self._holding = (slots + num_guesses + 1 - slots.size) % (num_guesses + 1)
        self._admissions = tuple(
            Admission(slot, each, slots[:0], 0, penalty_row=0 if each is PENALIZED else None)
            for slot, each in enumerate((*SAMPLINGS[: slots.size - 1], PENALIZED))
        )
        self._steps = GuessingSteps(trial)

    def run(self) -> None:
        trial, slots, holding, count = self._trial, self._slots, self._holding, self._num_guesses
        logits = trial.normal(slots.size, count + 2, trial.shard.config.vocab_size, spread=3.0)
        logits[-1] = logits[-1, 0]
        drawn = np.array([self._decode(*each) for each in zip(self._admissions, logits, strict=True)], np.int32)

        # All but the first request have said before what they are about to say.
        known = trial.random.integers(logits.shape[2], size=(slots.size, START + 1), dtype=np.int32)
        known[1:, 9], known[1:, 10 : 12 + count] = known[1:, START], drawn[1:]
        guesses = (drawn[:, :count] + (np.arange(count) == holding[:, None])) % logits.shape[2]
        catch_up = CatchUp(slots, 0 * slots, np.full_like(slots, START), known[:, :START].ravel())
        first = self._plan(START, np.column_stack([known[:, START], guesses]))
        draft = DraftPlan(slots, count, catch_up=catch_up)
        first_logits = logits[:, :-1].reshape(len(first.token_ids), -1)
        result = self._steps.run(replace(first, admissions=self._admissions, draft=draft), first_logits)
        assert result.num_accepted is not None and result.guesses is not None
        counts = np.arange(count + 1) <= holding[:, None]
        self._compare("accepting", result.num_accepted, holding)
        self._compare("sampling", result.token_ids[counts.ravel()], drawn[:, :-1][counts])
        if self._steps.lookup:
            found = (look_up(np.append(known[slot], drawn[slot, : holding[slot] + 1]), count) for slot in slots)
            self._compare("lookup", result.guesses, np.array([[0] * count if each is None else each for each in found]))

        second = self._plan(START + count + 1, np.full((slots.size, count + 1), IN_FLIGHT))
        next_logits = logits[slots, holding + 1].repeat(count + 1, axis=0)
        next_draws = self._steps.run(replace(second, slack=second.num_guesses), next_logits).token_ids
        self._compare_record(START + holding + 1, np.column_stack([drawn[slots, holding], result.guesses]), second)
        self._compare("accepting", next_draws[second.first_draws], drawn[slots, holding + 1])

    def _decode(self, admission: Admission, logits: Floats) -> list[int]:
        penalties, drawn = penalty_state(admission, logits.shape[1]), []
        for position, row in enumerate(logits, START + 1):
            drawn.append(sample(row, admission.sampling, penalties, position))
            penalties[drawn[-1]] += 1
        return drawn

    def _plan(self, start: int, token_ids: Ints) -> StepPlan:
        slots, each = self._slots, partial(np.full_like, self._slots)
        entries = slots, each(start), each(self._num_guesses + 1), token_ids.ravel().astype(np.int32)
        return StepPlan(*entries, slots, BUCKET, (), self._trial.plan.new_blocks, num_guesses=each(self._num_guesses))

    def _compare_record(self, starts: Ints, token_ids: Ints, plan: StepPlan) -> None:
        """Compares what the device has made of the plan with the step that truly starts there, and has these ids."""
        step = self._trial.context.step
        [record] = self._trial.gpu.read(step.inputs, (1,), step.layout.dtype)
        tokens = np.column_stack([token_ids.ravel(), plan.draw_slots, runs(starts, plan.lengths)])
        own = tokens[plan.rows_of(self._trial.shard.mapping.owner)]
        expected = {"tokens": tokens} | dict.fromkeys(step.layout.position_lists, own[:, 2:])
        for name, rows in (expected | ({"own_tokens": own} if step.layout.own_rows else {})).items():
            got = record[name].reshape(len(record[name]), -1)[: len(rows)]
            self._compare("resolving", got, np.broadcast_to(rows, got.shape))
        self._compare("resolving", record["entries"][: len(starts), 2], starts)

    def _compare(self, name: str, got: Ints, expected: Ints) -> None:
        self._trial.compare(name, got.reshape(-1, 1), expected.reshape(-1, 1), tolerance=0)
