"""The tokens that a retiring step gives its requests, and which of them end one."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Index, Ints, as_index, ascending
from shardline.workers.requests import FinishReason, Request
from shardline.workers.scheduler.slots import Slots
from shardline.workers.step_plan import NON_FINITE, StepPlan, StepResult


class Draws(NamedTuple):
    """Some of a step's draws, in order, at their true positions."""

    indices: Ints
    slots: Index
    positions: Ints
    token_ids: Ints

    @classmethod
    def of(cls, plan: StepPlan, result: StepResult) -> "Draws":
        """Returns all draws of a step without guesses or slack."""
        return cls(ascending(len(plan.sampled)), as_index(plan.draw_slots), plan.draw_positions, result.token_ids)

    def where(self, is_kept: NDArray[np.bool_]) -> "Draws":
        return Draws(self.indices[is_kept], self.slots[is_kept], self.positions[is_kept], self.token_ids[is_kept])


class Ending(NamedTuple):
    reason: FinishReason
    error: str = ""


BROKEN = Ending("error", "The model's logits are not finite for this request.")


class Receiver:
    """Gives requests their new tokens, and advances their grammars."""

    def __init__(self, slots: Slots, vocab_size: int) -> None:
        self._slots = slots
        self._may_end = np.zeros(vocab_size - NON_FINITE, np.bool_)
        """The ids that end any request so far: a sieve, so that few tokens need a look at their request's own set."""
        self._may_end[NON_FINITE] = True

    def expect(self, request: Request) -> None:
        self._may_end[list(request.stop_token_ids)] = True

    def receive(self, draws: Draws) -> tuple[Draws, dict[int, Ending]]:
        """Returns the draws to deliver, and the slots that they end. Nothing follows the token that ends a request."""
        slots = self._slots
        if slots.leaving:
            draws = draws.where(slots.is_running[draws.slots])
        _, rows, positions, tokens = draws
        lengths = positions + 1
        slots.token_ids[rows, positions], slots.num_received[rows] = tokens, lengths
        endings: dict[int, Ending] = {}
        for index in ((lengths >= slots.may_end_from[rows]) | self._may_end.take(tokens)).nonzero()[0].tolist():
            slot, length = rows.item(index), lengths.item(index)
            if slot not in endings and (ending := self._ending(slot, tokens.item(index), length)):
                endings[slot], slots.num_received[slot] = ending, length - (ending is BROKEN)
        return draws.where(positions < slots.num_received[rows]) if endings else draws, endings

    def _ending(self, slot: int, token: int, length: int) -> Ending | None:
        """Advances the grammar by the last of a request's `length` tokens, and returns the ending if that is one."""
        sequence = self._slots.sequences[slot]
        if token == NON_FINITE:
            return BROKEN
        if grammar := sequence.grammar:
            was_complete = grammar.is_complete
            if not was_complete and token not in sequence.request.stop_token_ids:
                grammar.accept(token)
            if error := grammar.error or sequence.mask_errors.get(length - 1):
                return Ending("error", error)
            if was_complete:
                return Ending("stop")
        if token in sequence.request.stop_token_ids:
            return Ending("stop")
        return Ending("length") if length >= self._slots.max_length[slot] else None
