"""Adds guesses to a step of decodes, and keeps those that the model bears out.

Each guess is one more entry of the plan, which samples like any other. A guess holds if the entry before it sampled
just that token. Since a draw depends only on the seed and the position, the tokens are those that plain decoding
gives, whether greedy or sampled, and the ranks need to know nothing of speculation.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from shardline.models.arrays import Ints, runs
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.drafter import Drafter, DraftRequest
from shardline.workers.scheduler.logprobs import logprobs_of_rows, plan_logprobs
from shardline.workers.scheduler.slots import Slots
from shardline.workers.step_plan import NON_FINITE, StepPlan, StepResult

FIRST_NUM_DRAFT_TOKENS = 3
LONGEST_REST = 16


@dataclass
class DraftStats:
    """How guessing has gone for the request in a slot."""

    request_id: int
    num_draft_tokens: int = FIRST_NUM_DRAFT_TOKENS
    """How many guesses to make next."""
    misses: int = 0
    """Rounds in a row in which no guess held."""
    rests_until: int = 0

    def note(self, length: int, num_guessed: int, num_accepted: int) -> None:
        self.num_draft_tokens = (
            2 * num_guessed + 1 if num_accepted == num_guessed else max(num_accepted + 1, self.num_draft_tokens // 2)
        )
        self.misses = 0 if num_accepted else self.misses + 1
        self.rests_until = length + min(2**self.misses // 4, LONGEST_REST)


class Speculator:
    def __init__(
        self, drafter: Drafter, slots: Slots, buckets: Buckets, vocab_size: int, max_guesses: int, max_rows: int
    ) -> None:
        """`max_rows` is the size up to which a step costs little more than one token's. Guesses fill it."""
        self._drafter, self._slots, self._buckets, self._vocab_size = drafter, slots, buckets, vocab_size
        self._max_guesses, self._max_rows = max_guesses, min(max_rows, buckets.largest)
        self._draft_stats: dict[int, DraftStats] = {}
        self._unsettled: set[StepPlan] = set()
        self.totals: Counter[str] = Counter()
        """Counters named after fields of EngineStats."""

    def wants_to_wait(self) -> bool:
        """Returns whether the steps in flight should retire before another is planned.

        Guesses follow from the token before them, so on a single stage speculation takes the place of overlap.
        """
        slots = self._slots
        return bool(self._unsettled) or any(
            slots.steps_in_flight[slot] and self._drafter.may_propose(self._received(slot))
            for slot in self._candidates()
        )

    def extend(self, plan: StepPlan) -> StepPlan:
        """Returns a newly committed plan with guesses added. The requests that get any sit out until it is settled."""
        slots, candidates = self._slots, self._candidates()
        if len(plan.token_ids) > len(plan.sampled):
            return plan
        share = (self._max_rows - len(plan.slots)) // len(plan.slots)
        draft_requests = {
            entry: DraftRequest(slots.sequences[slot].request, self._received(slot), count)
            for entry, slot in enumerate(plan.slots.tolist())
            if slot in candidates
            and plan.ends[entry] == slots.num_received[slot]
            and (count := self._allowance(slot, share)) > 0
        }
        token_ids = [[token] for token in plan.token_ids.tolist()]
        for entry, guessed in zip(
            draft_requests, self._drafter.propose(list(draft_requests.values()), slots.slot_of), strict=True
        ):
            token_ids[entry] += self._take(int(plan.slots[entry]), guessed)
        lengths = np.array([len(tokens) for tokens in token_ids], np.int32)
        if lengths.max() == 1:
            return plan
        extended = self._with_entries(plan, lengths, np.concatenate(token_ids, dtype=np.int32))
        self._unsettled.add(extended)
        return extended

    def settle(self, plan: StepPlan, result: StepResult) -> tuple[StepPlan, StepResult]:
        """Returns the step as if only the guesses that held had been made."""
        if plan not in self._unsettled:
            return plan, result
        self._unsettled.remove(plan)
        slots, drawn = self._slots, result.token_ids
        # A guess whose own logits are broken is dropped too, to fail the request in a step of its own.
        holds = (plan.token_ids == np.roll(drawn, 1)) & (drawn != NON_FINITE)
        kept: list[int] = []
        for entries in np.split(np.arange(len(drawn)), np.flatnonzero(np.diff(plan.slots)) + 1):
            first, *guesses = entries.tolist()
            accepted, slot = list(takewhile(holds.__getitem__, guesses)), int(plan.slots[first])
            kept += [first, *accepted]
            if guesses and slots.is_running[slot]:
                slots.num_scheduled[slot] = end = int(plan.ends[kept[-1]])
                slots.num_known[slot] = end + 1
                self._stats_of(slot).note(end + 1, len(guesses), len(accepted))
                self.totals.update(guessed_tokens=len(guesses), accepted_tokens=len(accepted))
        logprobs, scores = logprobs_of_rows(plan.logprobs, result.scores, kept)
        columns = {name: getattr(plan, name)[kept] for name in ("slots", "starts", "lengths", "token_ids")}
        settled = replace(plan, **columns, sampled=plan.sampled[: len(kept)], logprobs=logprobs)
        return settled, StepResult(drawn[kept], scores)

    def _candidates(self) -> set[int]:
        """Returns the slots that may get guesses. There are none under load, or while a prompt is being computed.

        A mask or a penalty follows from the token before, on the host or the device, so such requests get no guesses.
        """
        slots = self._slots
        active = slots.active()
        if 2 * len(active) > self._max_rows or (slots.num_scheduled[active] < slots.num_admitted[active]).any():
            return set()
        free = active[(slots.num_received[active] >= slots.masked_until[active]) & ~slots.hands_off[active]]
        return {
            slot
            for slot in free.tolist()
            if not slots.sequences[slot].request.sampling.adjusts_logits
            and slots.num_received[slot] >= self._stats_of(slot).rests_until
        }

    def _allowance(self, slot: int, share: int) -> int:
        """Returns the most guesses for a slot. The token that ends a request by its length is left to a plain step."""
        before_last = int(self._slots.max_length[slot] - self._slots.num_received[slot]) - 2
        return min(share, self._max_guesses, self._stats_of(slot).num_draft_tokens, before_last)

    def _take(self, slot: int, guessed: Ints) -> list[int]:
        """Returns the guesses before one that would end the request, as far as there are blocks to spare for them."""
        slots, cache = self._slots, self._slots.cache
        stops, length = slots.sequences[slot].request.stop_token_ids, int(slots.num_received[slot])
        taken = list(takewhile(lambda token: 0 <= token < self._vocab_size and token not in stops, guessed.tolist()))
        while cache.capacity[slot] < length + len(taken):
            if not cache.grow(slot, spare=len(slots.sequences)):
                break
        if taken := taken[: cache.capacity[slot] - length]:
            slots.num_scheduled[slot] = slots.num_known[slot]
        return taken

    def _with_entries(self, plan: StepPlan, lengths: Ints, token_ids: Ints) -> StepPlan:
        rows, starts, ones = np.repeat(plan.slots, lengths), runs(plan.starts, lengths), np.ones_like(token_ids)
        sampled = np.arange(len(rows), dtype=np.int32)
        return StepPlan(
            rows,
            starts,
            ones,
            token_ids,
            sampled,
            bucket=self._buckets.pad(len(rows)),
            admissions=plan.admissions,
            new_blocks=np.concatenate([plan.new_blocks, self._slots.cache.take_changes()]),
            masked=(np.cumsum(lengths, dtype=np.int32) - lengths)[plan.masked],
            logprobs=plan_logprobs(self._slots, rows, starts, ones, sampled),
            media=plan.media and plan.media.with_guesses(lengths),
        )

    def _received(self, slot: int) -> Ints:
        return self._slots.token_ids[slot, : self._slots.num_received[slot]]

    def _stats_of(self, slot: int) -> DraftStats:
        request_id = int(self._slots.request_ids[slot])
        if slot not in self._draft_stats or self._draft_stats[slot].request_id != request_id:
            self._draft_stats[slot] = DraftStats(request_id)
        return self._draft_stats[slot]
