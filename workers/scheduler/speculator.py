"""Puts guesses into steps, and corrects the scheduler's counters by how many of them held.

A guess is a known token like any other, whose id may still be in flight. So the scheduler plans as if every guess held,
and its positions are upper bounds until the step retires. Since a draw depends only on the seed and the position, the
tokens are those that plain decoding gives, whether greedy or sampled.

Few requests speculate at a time, and the host's time counts most when there is one. So this loops over plain integers.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Ints, as_index
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.drafters import Decode, Drafter
from shardline.workers.scheduler.draws import Draws
from shardline.workers.scheduler.guess_policy import GuessPolicy, Opening, adaptive_policy
from shardline.workers.scheduler.slots import Slots
from shardline.workers.settings import SpeculationSettings
from shardline.workers.step_plan import IN_FLIGHT, DraftPlan, StepPlan, StepResult


class StepSpeculation(NamedTuple):
    """The fields of a StepPlan that speculation sets."""

    num_guesses: Ints | None = None
    slack: Ints | None = None
    draft: DraftPlan | None = None


class Speculator:
    def __init__(
        self, drafter: Drafter, slots: Slots, buckets: Buckets, settings: SpeculationSettings, max_rows: int
    ) -> None:
        """`max_rows` is the size up to which a step costs little more than one token's. Guesses may fill it."""
        self._drafter, self._slots, self._max_guesses = drafter, slots, settings.max_tokens
        self._step_tokens, self._max_rows = buckets.largest, min(max_rows, buckets.largest)
        self.policy = adaptive_policy(drafter, slots, buckets) if settings.adaptive else GuessPolicy()
        self._num_drafted: dict[int, int] = {}
        """For each slot whose last entry drafted, the guesses that its next entry may have."""
        self._slack: dict[int, int] = {}
        """For each slot that has any, its guesses in flight."""
        self._true_ends: dict[int, int] = {}
        """Where each slot's last speculating step left off."""
        self.totals: Counter[str] = Counter()
        """Counters named after fields of EngineStats."""
        slots.on_vacate.append(self._forget)

    def add_guesses(self, decodes: Ints) -> Ints:
        """Makes the guesses that these slots have drafted known, as far as they fit. Returns each one's tokens."""
        slots, lengths = self._slots, np.ones(len(decodes), np.int32)
        if not self._num_drafted:
            return lengths
        drafted = [(entry, slot) for entry, slot in enumerate(decodes.tolist()) if self._num_drafted.get(slot)]
        share = self._room(len(decodes)) // max(len(drafted), 1)
        for entry, slot in drafted:
            start = slots.num_scheduled.item(slot)
            count = min(self._num_drafted[slot], share, slots.max_length.item(slot) - start - 2)
            if (count := self._reserve(slot, start + 1 + count) - start - 1) > 0:
                if start >= slots.num_received.item(slot):
                    slots.token_ids[slot, start + 1 : start + 1 + count] = IN_FLIGHT
                slots.num_known[slot], lengths[entry] = start + 1 + count, 1 + count
        return lengths

    def plan(self, rows: Ints, starts: Ints, lengths: Ints, num_decodes: int) -> StepSpeculation:
        """Returns the speculation of a step whose entries have been committed. Its decodes come first."""
        slots, has_room = self._slots, 2 * len(self._slots.active()) <= self._max_rows
        is_guessing = self._num_drafted or self._slack
        if not num_decodes or not (is_guessing or (has_room and not self.policy.rests(rows[:num_decodes]))):
            return StepSpeculation(draft=self._drafter.plan(slots, rows, [], 0))
        decodes, guesses, slacks = list[Decode](), [0] * len(rows), [0] * len(rows)
        columns = rows[:num_decodes].tolist(), starts.tolist(), lengths.tolist()
        for entry, (slot, start, length) in enumerate(zip(*columns, strict=False)):
            guesses[entry], slacks[entry] = length - 1, (slack := self._slack.get(slot, 0))
            if length > 1:
                self._slack[slot] = slack + length - 1
            has_drafted = self._num_drafted.pop(slot, None) is not None
            # The next entry must have room for its first token, a guess and the draw after that.
            if has_room and start - slack + 3 < slots.max_length.item(slot):
                decodes.append(Decode(entry, slot, start - slack, start + length, has_drafted))
        draft = self._plan_draft(rows, decodes, num_decodes)
        return StepSpeculation(_unless_zero(guesses), _unless_zero(slacks), draft)

    def settle(self, plan: StepPlan, result: StepResult, seconds: float | None) -> tuple[Draws, Ints]:
        """Takes back the oldest step's guesses that did not hold. Returns the draws that count, and the true ends."""
        if seconds is not None:
            self.policy.note_time(plan, seconds)
        if plan.num_guesses is None and plan.slack is None:
            draws, ends = Draws.of(plan, result), plan.ends
            self._slots.cache.note_accepted(plan.slots, np.zeros(len(plan.slots), np.int32))
        else:
            draws, ends = self._accept(plan, result)
        # This is for requests that have left too: their states are cached under their tokens, and never under guesses.
        self._slots.token_ids[draws.slots, draws.positions] = draws.token_ids
        if plan.draft and plan.draft.count:
            self._store_guesses(plan, plan.draft, result, ends)
        return draws, ends

    def _plan_draft(self, rows: Ints, decodes: list[Decode], num_decodes: int) -> DraftPlan | None:
        slots, chosen, count = self._slots, list[Decode](), 0
        if decodes and (room := self._room(num_decodes)) >= len(decodes):
            opening = Opening(decodes, num_decodes, len(rows) > num_decodes, self._max_guesses, room)
            chosen, count = self.policy.choose(opening)
        # A network writes its cache for each guess that it drafts.
        chosen = [each for each in chosen if self._reserve(each.slot, each.end + count) == each.end + count]
        if (draft := self._drafter.plan(slots, rows, chosen, count)) and draft.count:
            self._num_drafted.update(dict.fromkeys(rows[draft.entries].tolist(), count))
        return draft

    def _accept(self, plan: StepPlan, result: StepResult) -> tuple[Draws, Ints]:
        slots, zeros, drawn = self._slots, [0] * len(plan.slots), result.token_ids.tolist()
        guesses, slacks = (zeros if each is None else each.tolist() for each in (plan.num_guesses, plan.slack))
        accepted = np.zeros_like(plan.slots)
        if result.num_accepted is not None:
            accepted[plan.sampled] = result.num_accepted
        rows, ends, counted, first = plan.slots.tolist(), plan.ends.tolist(), list[tuple[int, int, int, int]](), 0
        for entry in plan.sampled.tolist():
            slot, num_guessed, num_held = rows[entry], guesses[entry], accepted.item(entry)
            position = self._true_ends[slot] + 1 if slacks[entry] else ends[entry] - num_guessed
            counted += [(first + each, slot, position + each, drawn[first + each]) for each in range(1 + num_held)]
            self._true_ends[slot] = ends[entry] = position + num_held
            first += 1 + num_guessed
            if num_guessed:
                self._take_back(slot, num_guessed, num_held)
        slots.cache.note_accepted(plan.slots, accepted)
        indices, draw_slots, positions, token_ids = np.array(counted, np.int32).T
        return Draws(indices, as_index(draw_slots), positions, token_ids), np.array(ends, np.int32)

    def _take_back(self, slot: int, num_guessed: int, num_accepted: int) -> None:
        slots = self._slots
        if slack := self._slack.pop(slot) - num_guessed:
            self._slack[slot] = slack
        slots.num_scheduled[slot] = end = slots.num_scheduled.item(slot) - num_guessed + num_accepted
        slots.num_known[slot] = end + (end + 1 < slots.max_length.item(slot))
        slots.token_ids[slot, end] = IN_FLIGHT
        self.policy.note_round(slot, num_guessed, num_accepted)
        self.totals["guessed_tokens"] += num_guessed
        self.totals["accepted_tokens"] += num_accepted

    def _store_guesses(self, plan: StepPlan, draft: DraftPlan, result: StepResult, ends: Ints) -> None:
        """Puts each slot's new guesses after its last token, for its next entry or for that entry's masks."""
        assert result.guesses is not None
        slots = self._slots
        for row, entry in enumerate(draft.entries.tolist()):
            slot = plan.slots.item(entry)
            ahead = slots.token_ids[slot, ends.item(entry) + 1 :][: draft.count]
            ahead[:] = result.guesses[row, : len(ahead)]
            if slots.steps_to_wait(slot) > 1:
                slots.token_ids[slot, slots.num_scheduled.item(slot)] = IN_FLIGHT
            elif result.num_found is not None:
                self._num_drafted[slot] = result.num_found.item(row)

    def _room(self, num_decodes: int) -> int:
        """Returns how many guesses a step may have. Every running request has its row, and prompts keep their half."""
        num_active = len(self._slots.active())
        room = self._max_rows - num_active
        return min(room, (self._step_tokens - num_decodes) // 2) if num_active > num_decodes else room

    def _reserve(self, slot: int, length: int) -> int:
        """Returns how many of a slot's first `length` tokens have blocks. It takes no request's last spare block."""
        slots, length = self._slots, min(length, self._slots.max_seq_len)
        while (capacity := int(slots.cache.capacity.item(slot))) < length:
            if not slots.cache.grow(slot, spare=len(slots.sequences)):
                return capacity
        return length

    def _forget(self, slot: int) -> None:
        self._num_drafted.pop(slot, None)
        self._drafter.forget(slot)
        self.policy.forget(slot)


def _unless_zero(counts: list[int]) -> Ints | None:
    return np.array(counts, np.int32) if any(counts) else None
