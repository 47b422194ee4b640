"""Continuous batching: which tokens of which requests each step computes.

A request is its tokens known against its tokens scheduled. Decoding, chunked prefill, prefix hits and recomputation
after preemption are all that one difference, served from one token budget per step.
"""

from collections import OrderedDict

import numpy as np

from shardline.workers.buckets import Buckets
from shardline.workers.plan import IN_FLIGHT, NON_FINITE, StepPlan, runs
from shardline.workers.requests import Ending, FinishReason, Ints, Load, Output, Request
from shardline.workers.slots import Sequence, Slots


class Scheduler:
    def __init__(self, slots: Slots, buckets: Buckets, vocab_size: int, num_stages: int) -> None:
        self._slots, self._buckets, self._num_stages = slots, buckets, num_stages
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        # Ids that stop any request so far: a sieve, so that few tokens need a look at their request's own set.
        self._may_stop = np.zeros(vocab_size, np.bool_)
        self._prompt_tokens = self._cached_prompt_tokens = self._preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._slots.sequences or self._slots.leaving)

    def load(self) -> Load:
        return Load(
            running=len(self._slots.sequences),
            waiting=len(self._waiting),
            blocks_in_use=self._slots.pool.num_in_use,
            prompt_tokens=self._prompt_tokens,
            cached_prompt_tokens=self._cached_prompt_tokens,
            preemptions=self._preemptions,
        )

    def request_ids(self) -> list[int]:
        return [*self._slots.slot_of, *self._waiting]

    def add(self, request: Request) -> Ending | None:
        """Queue a request, or end it at once if it cannot run."""
        tokens, vocab_size, max_seq_len = request.token_ids, len(self._may_stop), self._slots.max_seq_len
        if request.prompt_length < 1:
            return Ending(request.id, "error", error="The prompt is empty.")
        if tokens.min() < 0 or tokens.max() >= vocab_size:
            return Ending(request.id, "error", error=f"Token ids must be from 0 to {vocab_size - 1}.")
        if request.prompt_length >= max_seq_len:
            return Ending(request.id, "error", error=f"The prompt leaves no room in a context of {max_seq_len} tokens.")
        if request.num_generated and tokens[-1] in request.stop_token_ids:
            return Ending(request.id, "stop")
        if request.num_generated >= request.max_tokens or len(tokens) >= max_seq_len:
            return Ending(request.id, "length")
        self._may_stop[[token for token in request.stop_token_ids if 0 <= token < vocab_size]] = True
        self._waiting[request.id] = Sequence(request)
        return None

    def cancel(self, request_id: int) -> Ending | None:
        if request_id in self._slots.slot_of:
            return self._end(self._slots.slot_of[request_id], "cancelled")
        return Ending(request_id, "cancelled") if self._waiting.pop(request_id, None) else None

    def schedule(self) -> StepPlan | None:
        """The next step, or None if nothing can run before one in flight has retired."""
        decodes, is_starved = self._make_room(self._ready_decodes())
        budget = self._buckets.largest - len(decodes)
        if not is_starved:
            self._admit(budget)
        prefills, lengths = self._share_prefill_budget(len(decodes))
        if not len(decodes) + len(prefills):
            return None
        return self._commit(np.concatenate([decodes, prefills]), np.concatenate([np.ones_like(decodes), lengths]))

    def retire(self, plan: StepPlan, sampled_ids: Ints) -> Output:
        """Apply the oldest step's result. Requests that left while it was in flight get nothing."""
        slots = self._slots
        rows, positions = plan.slots[plan.sampled], plan.ends[plan.sampled]
        broken = rows[slots.is_running[rows] & (sampled_ids == NON_FINITE)].tolist()
        endings = [self._end(slot, "error", "The model's logits are not finite for this request.") for slot in broken]
        live = slots.is_running[rows]
        rows, positions, tokens = rows[live], positions[live], sampled_ids[live]
        slots.token_ids[rows, positions] = tokens
        slots.num_received[rows] = positions + 1
        slots.publish(plan.slots, plan.ends)
        request_ids = slots.request_ids[rows]
        is_full = positions + 1 >= slots.max_length[rows]
        for index in np.flatnonzero(is_full | self._may_stop[tokens]).tolist():
            slot = int(rows[index])
            if tokens[index] in slots.sequences[slot].request.stop_token_ids:
                endings.append(self._end(slot, "stop"))
            elif is_full[index]:
                endings.append(self._end(slot, "length"))
        slots.land(plan.slots)
        return Output(request_ids, tokens, tuple(endings))

    def _pending(self, slots: Ints) -> Ints:
        return self._slots.num_known[slots] - self._slots.num_scheduled[slots]

    def _ready_decodes(self) -> Ints:
        running = self._slots.running()
        running = running[self._slots.num_scheduled[running] >= self._slots.num_admitted[running]]
        ready = running[self._pending(running) == 1]
        if self._num_stages > 1:
            # The last stage samples and the first embeds, so a request sits out until its token has come back.
            # Taking an equal share each step keeps one micro-batch in every stage.
            ready = ready[self._slots.num_known[ready] == self._slots.num_received[ready]]
            ready = ready[: -(-len(running) // self._num_stages)]
        return ready[: self._buckets.largest]

    def _make_room(self, decodes: Ints) -> tuple[Ints, bool]:
        """Find a block for each decode that needs one. Returns those that can run, and whether blocks ran out."""
        slots, is_starved = self._slots, False
        for slot in decodes[slots.num_scheduled[decodes] == slots.capacity[decodes]].tolist():
            is_starved |= not slots.pool.num_free
            # Blocks of leaving slots come back within a step: waiting for them beats preempting.
            while slots.is_running[slot] and not slots.pool.num_free and not slots.leaving:
                self._preempt_newest()
            if slots.is_running[slot] and slots.pool.num_free:
                slots.grow(slot)
        return decodes[slots.is_running[decodes] & (slots.num_scheduled[decodes] < slots.capacity[decodes])], is_starved

    def _preempt_newest(self) -> None:
        sequence = self._slots.evict(next(reversed(self._slots.sequences)))
        self._waiting[sequence.request.id] = sequence
        self._waiting.move_to_end(sequence.request.id, last=False)
        self._preemptions += 1

    def _prefilling(self) -> Ints:
        running = self._slots.running()
        return running[self._slots.num_scheduled[running] < self._slots.num_admitted[running]]

    def _admit(self, budget: int) -> None:
        """Admit in order of arrival until the step is full. Prompts longer than a step do not count as filling it."""
        if not self._waiting:
            return
        pending = self._pending(self._prefilling())
        demand = int(pending[pending <= self._buckets.largest].sum())
        while self._waiting and demand < budget:
            sequence = next(iter(self._waiting.values()))
            if (slot := self._slots.admit(sequence)) is None:
                return
            del self._waiting[sequence.request.id]
            num_cached = int(self._slots.num_scheduled[slot])
            uncached = len(sequence.request.token_ids) - num_cached
            demand += uncached if uncached <= self._buckets.largest else 0
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = min(num_cached, sequence.request.prompt_length)
                self._prompt_tokens += sequence.request.prompt_length
                self._cached_prompt_tokens += sequence.num_cached_tokens

    def _share_prefill_budget(self, num_decodes: int) -> tuple[Ints, Ints]:
        """The oldest prompt is sure of half the budget, so none starves; the rest goes to the shortest first."""
        prefills = self._prefilling()
        pending = self._pending(prefills)
        if not len(prefills):
            return prefills, pending
        budget = self._buckets.fit(num_decodes, int(pending.sum()))
        assured = np.zeros_like(pending)
        assured[0] = min(pending[0], -(-budget // 2))
        rest = pending - assured
        order = np.argsort(rest, kind="stable")
        rest[order] = np.diff(np.minimum(np.cumsum(rest[order]), budget - assured[0]), prepend=0)
        lengths = assured + rest
        return prefills[lengths > 0], lengths[lengths > 0]

    def _commit(self, rows: Ints, lengths: Ints) -> StepPlan:
        slots = self._slots
        starts = slots.num_scheduled[rows]
        token_ids = slots.token_ids[np.repeat(rows, lengths), runs(starts, lengths)]
        slots.num_scheduled[rows] += lengths
        slots.steps_in_flight[rows] += 1
        sampled = np.flatnonzero(self._pending(rows) == 0).astype(np.int32)
        going_on = rows[sampled]
        going_on = going_on[slots.num_known[going_on] + 1 < slots.max_length[going_on]]
        slots.token_ids[going_on, slots.num_known[going_on]] = IN_FLIGHT
        slots.num_known[going_on] += 1
        bucket = self._buckets.pad(len(token_ids))
        return StepPlan(rows, starts, lengths, token_ids, sampled, bucket, *slots.take_changes())

    def _end(self, slot: int, reason: FinishReason, error: str = "") -> Ending:
        sequence = self._slots.remove(slot)
        return Ending(sequence.request.id, reason, sequence.num_cached_tokens or 0, error)
