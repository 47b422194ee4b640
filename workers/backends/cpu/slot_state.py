"""What the CPU remembers of each slot from step to step: its sampling, its true length and its next tokens."""

import numpy as np

from shardline.models.arrays import Floats, Ints, Masks, runs
from shardline.workers.backends.cpu.sampling import sample
from shardline.workers.requests import SamplingParams
from shardline.workers.sampling.penalties import MAX_COUNT, PenaltyState, penalty_state
from shardline.workers.settings import ReplicaSettings
from shardline.workers.step_plan import IN_FLIGHT, Admission, StepPlan


class CpuSlotState:
    def __init__(self, settings: ReplicaSettings, vocab_size: int) -> None:
        self._vocab_size, max_guesses = vocab_size, settings.speculation.max_tokens if settings.speculation else 0
        self.admissions: dict[int, Admission] = {}
        self._penalties: dict[int | None, PenaltyState] = {}
        self._lengths = np.zeros(settings.num_slots, np.int32)
        self._next_tokens = np.zeros((settings.num_slots, 1 + max_guesses), np.int32)
        """For each slot, its last draw and the guesses after it."""

    def admit(self, admission: Admission) -> None:
        self.admissions[admission.slot] = admission
        if admission.penalty_row is not None:
            self._penalties[admission.penalty_row] = penalty_state(admission, self._vocab_size)

    def resolve(self, plan: StepPlan) -> StepPlan:
        """Returns the plan with its true starts and ids."""
        starts = plan.starts if plan.slack is None else np.where(plan.slack, self._lengths[plan.slots], plan.starts)
        token_ids, unknown = plan.token_ids.copy(), plan.token_ids == IN_FLIGHT
        slots, offsets = plan.token_slots, runs(np.zeros_like(starts), plan.lengths)
        token_ids[unknown] = self._next_tokens[slots[unknown], offsets[unknown]]
        return plan.made_exact(starts, token_ids)

    def draw(self, plan: StepPlan, logits: Floats, masks: Masks | None) -> tuple[Ints, Ints]:
        """Returns an exact plan's draws, and the guesses that held in each entry that samples.

        Rows after a guess that did not hold are not drawn, so penalties count only the tokens that stay.
        """
        mask_of = {} if masks is None else dict(zip(plan.masked.tolist(), masks, strict=True))
        drawn, num_accepted = np.zeros_like(plan.draw_slots), np.zeros_like(plan.sampled)
        for index, (first, count) in enumerate(zip(plan.first_draws.tolist(), plan.num_draws.tolist(), strict=True)):
            admission = self.admissions[slot := int(plan.draw_slots[first])]
            guesses = plan.token_ids[plan.head_rows[first + 1 : first + count]].tolist()
            for row, guess in enumerate([*guesses, None], first):
                position = int(plan.draw_positions[row])
                drawn[row] = token = self._draw(admission, logits[row], position, mask_of.get(row))
                self._lengths[slot], self._next_tokens[slot, 0], num_accepted[index] = position, token, row - first
                if token != guess or token in admission.stop_token_ids:
                    break
        return drawn, num_accepted

    def sampling_of(self, slot: int) -> tuple[SamplingParams, PenaltyState | None]:
        admission = self.admissions[slot]
        return admission.sampling, self._penalties.get(admission.penalty_row)

    def keep_guesses(self, slots: Ints, guesses: Ints) -> None:
        self._next_tokens[slots, 1 : 1 + guesses.shape[1]] = guesses

    def _draw(self, admission: Admission, logits: Floats, position: int, mask: Masks | None) -> int:
        penalties = self._penalties.get(admission.penalty_row)
        token = sample(logits, admission.sampling, penalties, position, mask)
        if penalties is not None and token >= 0 and penalties[token] & MAX_COUNT < MAX_COUNT:
            penalties[token] += 1
        return token
