"""Continuous batching: which tokens of which requests each step computes.

A request's work is the tokens that are known and not yet scheduled. Decoding, chunked prefill, prefix hits, received KV
and recomputation after preemption are all that one difference, served from one token budget per step.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shardline.models.arrays import Ints, Masks, as_index, cdiv, repeated, runs
from shardline.workers.kv_cache.prefix import BlockHashes
from shardline.workers.requests import (
    EngineStats,
    Finish,
    FinishReason,
    Output,
    OutputExtra,
    Pull,
    Request,
    prefix_salt,
)
from shardline.workers.sampling.masks import Grammar
from shardline.workers.scheduler.admission import Admitter
from shardline.workers.scheduler.chunked_prefill import Chunker, deal
from shardline.workers.scheduler.draws import BROKEN, Draws, Receiver
from shardline.workers.scheduler.encoder_inputs import InputPlanner
from shardline.workers.scheduler.logprobs import plan_logprobs, report_logprobs
from shardline.workers.scheduler.masking import Masker
from shardline.workers.scheduler.media import NO_TOWER, MediaPlanner
from shardline.workers.scheduler.pacing import Pacer
from shardline.workers.scheduler.preemption import PreemptionPolicy
from shardline.workers.scheduler.queue import RequestQueue
from shardline.workers.scheduler.slots import NO_LOGPROBS, Sequence, Slots
from shardline.workers.scheduler.speculator import Speculator, StepSpeculation
from shardline.workers.step_plan import IN_FLIGHT, PROMPT_SCORING_ROWS, StepPlan, StepResult

_stats = lru_cache(maxsize=1)(EngineStats)
"""The load is asked for twice a step, and seldom changes between steps of decodes."""


class Scheduler:
    def __init__(
        self,
        slots: Slots,
        chunker: Chunker,
        vocab_size: int,
        num_stages: int,
        speculator: Speculator | None = None,
        media: MediaPlanner | InputPlanner | None = None,
    ) -> None:
        self.slots, self._cache, self._speculator = slots, slots.cache, speculator
        self._chunker, self._pacer, self._media = chunker, Pacer(slots), media
        self._buckets, self._vocab_size, self._num_stages = chunker.buckets, vocab_size, num_stages
        self._queue: RequestQueue[Sequence] = RequestQueue()
        self._policy = PreemptionPolicy(slots, self._queue)
        self._receiver, self._masker = Receiver(slots, vocab_size), Masker(slots, vocab_size)
        self._totals: Counter[str] = Counter()
        self._admitter = Admitter(slots, self._queue, self._policy, chunker, self._totals)

    def load(self) -> EngineStats:
        totals = {**self._totals, **self._speculator.totals} if self._speculator else self._totals
        return _stats(len(self.slots.sequences), len(self._queue.waiting), self._cache.blocks_in_use, **totals)

    def request_ids(self) -> list[int]:
        return [*self.slots.slot_of, *self._queue.waiting]

    def take_started(self) -> list[int]:
        """Returns the ids of the requests that have got their first slot since the last call."""
        return self._admitter.take_started()

    def add(self, request: Request, grammar: Grammar | None = None, loaded_adapter: int | None = None) -> Finish | None:
        """Queue a request, or end it at once if it cannot run. `loaded_adapter` is the slot that was given its own."""
        if finish := request.early_finish(self._vocab_size, self.slots.max_seq_len):
            return finish
        if (adapter := loaded_adapter or self.slots.adapter_numbers.get(request.adapter)) is None:
            return Finish(request.id, "error", error=f"This replica has no adapter named {request.adapter}.")
        if request.media and not self._media:
            return Finish(request.id, "error", error=NO_TOWER)
        if self._media and (refusal := self._media.refusal(request.media)):
            return Finish(request.id, "error", error=refusal)
        self._receiver.expect(request)
        hashes = BlockHashes(prefix_salt(request.adapter, request.cache_salt), request.media)
        self._queue.add(request, Sequence(request, grammar, hashes, adapter))
        return None

    def cancel(self, request_id: int) -> Finish | None:
        if request_id in self.slots.slot_of:
            return self._end(self.slots.slot_of[request_id], "cancelled")
        if request_id not in self._queue.waiting:
            return None
        self._queue.remove(request_id)
        return Finish(request_id, "cancelled")

    def withdraw(self, request_id: int) -> Request | None:
        """Takes a request out, to be added again later. One that is being moved, or is not here, gives None."""
        if (slot := self.slots.slot_of.get(request_id)) is not None and slot in self.slots.active():
            self._preempt(slot)
        if (sequence := self._queue.waiting.get(request_id)) is None:
            return None
        self._queue.remove(request_id)
        return sequence.request

    def schedule(self) -> StepPlan | None:
        """Returns the next step, or None if nothing can run until a step retires or something else is reported."""
        decodes, is_starved = self._make_room(ready := self._ready_decodes())
        if not is_starved or not len(decodes) or self._admitter.is_first_above_a_running_class():
            while blocked := self._admitter.admit(len(decodes)):
                if (victim := self._policy.outranked_by(blocked.request)) is not None:
                    # Blocks come free only as their steps retire. With none in flight, one pass finds all the room
                    # that the request needs, and preempts no more than that.
                    if self.slots.steps_to_wait(victim) or self.slots.leaving:
                        return None
                elif (victim := self._policy.over_its_share(blocked.request)) is None:
                    break
                self._preempt(victim)
                decodes = decodes[decodes != victim]
        widths = self._speculator.add_guesses(decodes) if self._speculator else repeated(1, len(decodes))
        if 0 < len(decodes) == len(self.slots.active()):
            return self._commit(decodes, widths, len(decodes))
        prefills, lengths = self._cut_prefills(widths)
        if not len(decodes) + len(prefills):
            # If this micro-batch was preempted whole, the next one has its turn.
            return self.schedule() if len(ready) and not self.slots.is_running[ready].any() else None
        return self._commit(np.concatenate([decodes, prefills]), np.concatenate([widths, lengths]), len(decodes))

    def masks(self, plan: StepPlan) -> Masks:
        """Returns a mask for each of the draws `plan.masked`. The earlier steps of those requests must have retired."""
        return self._masker.masks(plan)

    def retire(self, plan: StepPlan, result: StepResult, seconds: float | None = None) -> Output:
        """Applies the oldest step's result, which took `seconds`. Requests that left meanwhile get nothing."""
        slots, speculator = self.slots, self._speculator
        draws, ends = speculator.settle(plan, result, seconds) if speculator else (Draws.of(plan, result), plan.ends)
        draws, endings = self._receiver.receive(draws)
        finishes = [self._end(slot, *ending) for slot, ending in endings.items() if ending is BROKEN]
        extras: list[OutputExtra] = [*self._admitter.take_hits()]
        if plan.logprobs and result.scores:
            extras += report_logprobs(slots, plan.logprobs, result.scores, draws)
        # A request that has left, or is broken, counts as having computed nothing.
        num_computed = ends * slots.is_running[plan.slots] if slots.leaving else ends
        self._cache.cache_blocks(plan.slots, num_computed, slots.token_ids)
        if plan.block_copies is not None:
            self._cache.finish_copies()
        starved = self._cache.slide_windows(plan.slots, num_computed)
        finishes += [self._end(slot, *ending) for slot, ending in endings.items() if ending is not BROKEN]
        for slot in draws.slots[slots.hands_off[draws.slots]].tolist():
            if slots.is_running[slot]:
                slots.hold(slot)
        for slot in starved:
            if slots.is_running[slot]:
                self._preempt(slot)
        slots.on_step_retired()
        return Output(slots.request_ids[draws.slots], draws.token_ids, tuple(finishes), tuple(extras))

    def finish_pull(self, pull: Pull, has_arrived: bool) -> None:
        """Ends a pull.

        If the KV did not arrive, the request is admitted anew, as its windows have no blocks for the prompt.
        """
        self.slots.finish_pull(pull.slot)
        if self.slots.is_running[pull.slot]:
            self._totals["transfers_completed" if has_arrived else "transfers_failed"] += 1
            if not has_arrived:
                self._requeue(pull.slot).is_fallback = True

    def finish_load(self, slot: int, has_arrived: bool) -> None:
        """Ends a load from the tiers. After a failure the request is admitted anew, with what they still hold."""
        self.slots.finish_receiving(slot)
        if self.slots.is_running[slot]:
            self._totals["loads_completed" if has_arrived else "loads_failed"] += 1
            if has_arrived:
                self._admitter.report_hit(slot)
            else:
                self._requeue(slot)

    def _ready_decodes(self) -> Ints:
        slots = self.slots
        index = as_index(active := slots.active())
        num_scheduled = slots.num_scheduled[index]
        is_decoding = num_scheduled >= slots.num_admitted[index]
        ready: Ints = active[is_decoding & (num_scheduled < slots.num_known[index])]
        if self._num_stages > 1:
            # The last stage samples and the first embeds, so a request sits out until its token has come back.
            # Taking an equal share each step keeps one micro-batch in every stage.
            ready = ready[slots.num_known[ready] == slots.num_received[ready]]
            ready = ready[: cdiv(int(is_decoding.sum()), self._num_stages)]
        largest = self._buckets.largest
        return ready if len(ready) <= largest else self._policy.in_order(ready)[:largest]

    def _make_room(self, decodes: Ints) -> tuple[Ints, bool]:
        """Finds blocks for the decodes that need them. Returns those that can run, and whether blocks ran out."""
        slots, cache, is_starved = self.slots, self._cache, False
        index = as_index(decodes)
        if not len(full := decodes[slots.num_scheduled[index] >= cache.capacity[index]]):
            return decodes, is_starved
        for slot in full[slots.num_scheduled[full] == cache.capacity[full]].tolist():
            while slots.is_running[slot] and not cache.grow(slot):
                is_starved, owner = True, cache.owner_of(slot)
                # These blocks come back soon, and waiting for them beats preempting.
                if slots.leaving or ((offload := cache.parts[owner.index].offload) and offload.holds_idle_blocks):
                    break
                self._preempt(self._policy.last(owner))
        return decodes[slots.is_running[decodes] & (slots.num_scheduled[decodes] < cache.capacity[decodes])], is_starved

    def _preempt(self, slot: int) -> None:
        self._requeue(slot)
        self._totals["preemptions"] += 1

    def _requeue(self, slot: int) -> Sequence:
        sequence = self.slots.evict(slot)
        self._queue.requeue(sequence.request.id, sequence)
        return sequence

    def _cut_prefills(self, widths: Ints) -> tuple[Ints, Ints]:
        """Returns the prompts and their chunks' lengths, in a step whose decodes have `widths` tokens."""
        prefills = self._admitter.prefilling()
        pending = self.slots.pending(prefills)
        if not len(prefills):
            return prefills, pending
        num_decodes, is_scored = int(widths.sum()), self.slots.scores_prompt[prefills]
        pending[is_scored] = deal(pending[is_scored], PROMPT_SCORING_ROWS)
        starts, priorities = self.slots.num_scheduled[prefills], self.slots.priority[prefills]
        if (limits := self._cache.chunk_limits(prefills, starts)) is not None:
            pending = np.minimum(pending, limits)
        if self._media:
            pending = self._media.limit(prefills, starts, pending)
        # A prompt that was cut short above does not end in this step, and would hold up the others for many more.
        hurries_first = not self._queue.waiting and pending[0] == self.slots.pending(prefills[:1])[0]
        lengths = self._chunker.cut(starts, pending, priorities, num_decodes, self._pace_of, hurries_first)
        lengths = np.minimum(lengths, self._cache.capacity[prefills] - starts)
        if self._media:
            lengths = self._media.keep_whole(prefills, starts, lengths, num_decodes)
        return prefills[lengths > 0], lengths[lengths > 0]

    def _pace_of(self, priority: int) -> int | None:
        return self._pacer.pace(self._queue.num_waiting_from(priority))

    def _commit(self, rows: Ints, lengths: Ints, num_decodes: int) -> StepPlan:
        slots, speculator, index = self.slots, self._speculator, as_index(rows)
        starts = slots.num_scheduled[index]
        is_one_each = len(rows) == num_decodes and not speculator
        token_ids = slots.token_ids[(index, starts) if is_one_each else (index.repeat(lengths), runs(starts, lengths))]
        slots.num_scheduled[index] = ends = starts + lengths
        slots.on_step_planned(index)
        if len(rows) > num_decodes:
            self._totals["computed_prompt_tokens"] += int(np.clip(slots.prompt_length[rows] - starts, 0, lengths).sum())
        sampled = (slots.num_known[index] == ends).nonzero()[0]
        sampling = index[sampled]
        going_on = sampling[slots.num_known[sampling] < slots.max_known[sampling]]
        slots.token_ids[going_on, num_known := slots.num_known[going_on]] = IN_FLIGHT
        slots.num_known[going_on] = num_known + 1
        speculation = speculator.plan(rows, starts, lengths, num_decodes) if speculator else StepSpeculation()
        admissions = slots.take_admissions()
        plan = StepPlan(
            slots=rows,
            starts=starts,
            lengths=lengths,
            token_ids=token_ids,
            sampled=sampled.astype(np.int32),
            bucket=self._buckets.pad(len(token_ids)),
            admissions=admissions,
            new_blocks=self._cache.take_changes(),
            block_copies=self._cache.take_copies(rows, starts),
            media=self._media.plan(rows, starts, lengths, admissions) if self._media else None,
            num_guesses=speculation.num_guesses,
            slack=speculation.slack,
            draft=speculation.draft,
        )
        return self._with_masks_and_logprobs(plan) if np.count_nonzero(slots.needs_masks_or_logprobs[index]) else plan

    def _with_masks_and_logprobs(self, plan: StepPlan) -> StepPlan:
        slots, sampling = self.slots, plan.slots[plan.sampled]
        if np.count_nonzero(slots.num_received[sampling] < slots.masked_until[sampling]):
            plan = replace(plan, masked=self._masker.masked_draws(plan))
        if np.count_nonzero(slots.num_logprobs[plan.slots] != NO_LOGPROBS):
            plan = replace(plan, logprobs=plan_logprobs(slots, plan))
        return plan

    def _end(self, slot: int, reason: FinishReason, error: str = "") -> Finish:
        self._pacer.note_finish(slot)
        request_id = self.slots.remove(slot).request.id
        self._queue.remove(request_id)
        return Finish(request_id, reason, error=error)
