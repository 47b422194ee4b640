"""Runs the networks that draft with NumPy: a model's own head, or a draft model. The GPU makes the same guesses."""

from dataclasses import replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.nn.draft_heads import DraftHead
from shardline.workers.backends.cpu.network import CpuNetwork
from shardline.workers.backends.cpu.sampling import sample
from shardline.workers.backends.cpu.slot_state import CpuSlotState
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.requests import SamplingParams
from shardline.workers.sampling.penalties import PenaltyState
from shardline.workers.speculation.draft_model import DraftCheckpoint
from shardline.workers.speculation.passes import catch_up_plan, next_token_ids, pass_plan
from shardline.workers.step_plan import StepPlan

NEVER = np.float32(-1e30)
"""The logit of a token that a draft does not have."""


class CpuDrafter(Protocol):
    """It runs on every rank of the last stage, and all of them must come to the same guesses."""

    def draft(self, plan: StepPlan, drawn: Ints, num_accepted: Ints) -> tuple[Ints, Ints | None]:
        """Follows an exact plan's draws. Returns the `guesses` and `num_found` of its result."""


def guess(
    logits: Floats, token_ids: Ints | None, sampling: SamplingParams, penalties: PenaltyState | None, position: int
) -> int:
    """Draws as the model will, with the same noise. Logits that are not finite give a valid id all the same.

    `token_ids` has the model's id for each logit, if they are not in the model's order. Penalties are then left out.
    """
    if token_ids is not None:
        logits, own, penalties = np.full(token_ids.max() + 1, NEVER), logits, None
        logits[token_ids] = own
    return max(0, sample(logits, sampling, None if penalties is None else penalties[: len(logits)], position))


class Accepted(NamedTuple):
    """For each drafting entry, the last of its rows that holds, and the token that this row drew."""

    slots: Ints
    rows: Ints
    token_ids: Ints
    positions: Ints

    @classmethod
    def of(cls, plan: StepPlan, drawn: Ints, num_accepted: Ints) -> Self:
        assert plan.draft is not None
        draws = (plan.first_draws + num_accepted)[plan.sampled.searchsorted(plan.draft.entries)]
        return cls(plan.draw_slots[draws], plan.head_rows[draws], drawn[draws], plan.draw_positions[draws])

    def guesses(self, state: CpuSlotState, logits: Floats, index: int, token_ids: Ints | None = None) -> list[int]:
        """Returns each entry's guess of this index, from its row of `logits`."""
        rows = zip(logits, self.slots.tolist(), (self.positions + 1 + index).tolist(), strict=True)
        return [guess(row, token_ids, *state.sampling_of(slot), position) for row, slot, position in rows]


class CpuHeadDrafter:
    """A CpuDrafter. Its first pass has all of the step's rows, and so fills the head's cache."""

    features: Floats
    """Those of the model, which the runner leaves here in each step."""

    def __init__(
        self, head: DraftHead, token_ids: Ints | None, network: CpuNetwork, state: CpuSlotState, group: MpiGroup
    ) -> None:
        self._head, self._token_ids, self._network, self._state, self._group = head, token_ids, network, state, group

    def draft(self, plan: StepPlan, drawn: Ints, num_accepted: Ints) -> tuple[Ints, None]:
        assert plan.draft is not None
        head, accepted = self._head, Accepted.of(plan, drawn, num_accepted)
        ops = replace(self._network.ops_for(plan), token_ids=next_token_ids(plan, drawn))
        hidden = head.forward(ops, self.features)[accepted.rows]
        guesses = np.empty((len(hidden), plan.draft.count), np.int32)
        for index in range(plan.draft.count):
            if index:
                own = pass_plan(plan, accepted.positions + (index - 1), guesses[:, index - 1, None], len(hidden))
                ops = self._network.ops_for(own)
                hidden = head.forward(ops, head.features(ops, hidden))
            logits = self._group.join_columns(head.logits(ops, hidden))[:, : head.config.vocab_size]
            guesses[:, index] = accepted.guesses(self._state, logits, index, self._token_ids)
        return guesses, None


class CpuModelDrafter:
    """A CpuDrafter, once its network has a cache."""

    def __init__(self, draft: DraftCheckpoint, state: CpuSlotState) -> None:
        self._decoder, self._vocab_size, self._state = draft.decoder, draft.vocab_size, state
        self.network = CpuNetwork(draft.settings, draft.decoder, draft.reader, draft.group)

    def draft(self, plan: StepPlan, drawn: Ints, num_accepted: Ints) -> tuple[Ints, None]:
        draft = plan.draft
        assert draft is not None and draft.new_blocks is not None
        self.network.add_blocks(draft.new_blocks)
        if catch_up := draft.catch_up:
            self._decoder.forward(self.network.ops_for(catch_up_plan(catch_up, len(catch_up.token_ids))), None)
        accepted = Accepted.of(plan, drawn, num_accepted)
        guesses = np.empty((len(draft.entries), draft.count), np.int32)
        # The token before the newest is unread if the request has just caught up, or if all of its guesses held.
        starts, unread = accepted.positions - 1, np.column_stack([plan.token_ids[accepted.rows], accepted.token_ids])
        for index in range(draft.count):
            ops = self.network.ops_for(own := pass_plan(plan, starts, unread, unread.size))
            logits = self._decoder.logits(ops, self._decoder.forward(ops, None)[own.head_rows])
            guesses[:, index] = accepted.guesses(self._state, logits[:, : self._vocab_size], index)
            starts, unread = own.ends, guesses[:, index, None]
        return guesses, None


class CpuBroadcastDrafter:
    """A CpuDrafter that gives every rank of the stage the guesses of the first. Only that one has a `drafter`."""

    def __init__(self, group: MpiGroup, drafter: CpuDrafter | None = None) -> None:
        self._group, self._drafter = group, drafter

    def draft(self, plan: StepPlan, drawn: Ints, num_accepted: Ints) -> tuple[Ints, None]:
        assert plan.draft is not None
        guesses = np.empty((len(plan.draft.entries), plan.draft.count), np.int32)
        if self._drafter:
            guesses, _ = self._drafter.draft(plan, drawn, num_accepted)
        return self._group.broadcast_over_stage(guesses), None
