"""The requests that hold KV blocks. What every step reads lives in arrays, indexed by slot."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from shardline.models.arrays import Index, Ints, Masks
from shardline.workers.kv_cache.data_parallel import CacheManager
from shardline.workers.kv_cache.prefix import BlockHashes
from shardline.workers.media.items import MediaItem
from shardline.workers.media.rope_runs import rope_runs
from shardline.workers.requests import Held, Pull, Request
from shardline.workers.sampling.masks import Grammar, TokenFilter
from shardline.workers.step_plan import MAX_STOP_IDS, Admission

NO_LOGPROBS = -1


@dataclass(eq=False)
class Sequence:
    """What is kept of a request from submission to ending, through any preemption."""

    request: Request
    grammar: Grammar | None
    hashes: BlockHashes
    adapter: int = 0
    """The number of its adapter, as in `Admission`."""
    was_evicted: bool = False
    has_reported_hit: bool = False
    is_fallback: bool = False
    """Whether its KV should have come from a prefill replica, and did not."""
    all_but_stops: Masks | None = None
    """The mask that forbids its stop tokens, made when `min_tokens` first needs it."""
    token_filter: TokenFilter | None = None
    mask_errors: dict[int, str | None] = field(default_factory=dict)
    """The grammar's error, if any, at each position of its latest masks. After a guess, only a copy meets it."""

    @cached_property
    def media(self) -> list[MediaItem]:
        """Its items, with the salt in their digests. A hit in the cache of their outputs shows in the latency too."""
        return [replace(item, digest=item.digest + self.request.cache_salt.encode()) for item in self.request.media]


class Slots:
    """The running requests. A slot outlives its request for as long as a step or a transfer may use its blocks."""

    def __init__(self, cache: CacheManager, max_seq_len: int, penalty_rows: int, adapters: Iterable[str] = ()) -> None:
        self.cache, self.max_seq_len, count = cache, max_seq_len, len(cache.capacity)
        self.adapter_numbers: dict[object, int] = {name: number for number, name in enumerate((None, *adapters))}
        self.token_ids = np.zeros((count, max_seq_len), np.int32)
        self.request_ids = np.zeros(count, np.int64)
        self.is_running = np.zeros(count, np.bool_)
        self.priority = np.zeros(count, np.int64)
        self.prompt_length = np.zeros(count, np.int32)
        self.num_admitted = np.zeros(count, np.int32)
        """Tokens that the request came with. It prefills until they are scheduled, and decodes from then on."""
        self.num_cached = np.zeros(count, np.int32)
        """Those of them that the prefix cache had, and that other requests may hold too."""
        self.num_received = np.zeros(count, np.int32)
        """Tokens whose ids the host has."""
        self.num_known = np.zeros(count, np.int32)
        """Tokens to compute KV for: those received, and those being sampled that will not end the request.

        This and the next count the guesses in flight as if all held.
        """
        self.num_scheduled = np.zeros(count, np.int32)
        """Tokens whose KV exists, or will once the steps in flight have run."""
        self.max_length = np.zeros(count, np.int32)
        self.max_known = np.zeros(count, np.int32)
        """The limit of `num_known`. The last token is never computed, nor any after a prompt that is handed off."""
        self.may_end_from = np.zeros(count, np.int32)
        """From this length on, any token may end it. That is its `max_length`, unless it has a grammar."""
        self.may_stop = np.zeros(count, np.bool_)
        """Whether a token can end it before `max_length`."""
        self.masked_until = np.zeros(count, np.int32)
        """Tokens at earlier positions are drawn under a mask."""
        self.num_logprobs = np.zeros(count, np.int32)
        self.needs_masks_or_logprobs = np.zeros(count, np.bool_)
        self.scores_prompt = np.zeros(count, np.bool_)
        self.hands_off = np.zeros(count, np.bool_)
        self.is_fallback = np.zeros(count, np.bool_)
        self._is_parked = np.zeros(count, np.bool_)
        """Whether its blocks are being received, or held for another replica to pull."""
        self._last_step = np.zeros(count, np.int64)
        """The latest step that it is part of. Steps are counted from 1, and retire in order."""
        self._num_planned_steps = self._num_retired_steps = 0
        self.sequences: dict[int, Sequence] = {}
        """The request in each running slot, oldest first."""
        self.slot_of: dict[int, int] = {}
        """The slot of each running request, by its id."""
        self.leaving: set[int] = set()
        """Slots that wait only for a step to retire. All others in the steps in flight are running."""
        self.receiving: set[int] = set()
        """Slots whose blocks are being pulled from another replica, or loaded from the tiers."""
        self.leases: dict[int, Held] = {}
        """The blocks behind each lease.

        Other threads read this, so a lease is taken out before its blocks are freed.
        """
        self.on_vacate: list[Callable[[int], None]] = []
        """These are told of each slot that has become free."""
        self._free = list(range(count))
        self._free_penalty_rows = list(reversed(range(penalty_rows)))
        self._penalty_row_of: dict[int, int] = {}
        self._active: Ints | None = None
        """What `active` returns, kept until a slot starts, stops or is parked."""
        self._new_pulls: list[Pull] = []
        self._admissions: dict[int, Admission] = {}

    @property
    def has_penalty_row(self) -> bool:
        return bool(self._free_penalty_rows)

    def active(self) -> Ints:
        """Returns the running slots that can be scheduled or preempted, oldest first."""
        if self._active is None:
            running = np.fromiter(self.sequences, np.int32, len(self.sequences))
            self._active = running[~self._is_parked[running]]
        return self._active

    def pending(self, slots: Ints) -> Ints:
        """Returns how many tokens of each slot are known and not yet scheduled."""
        return self.num_known[slots] - self.num_scheduled[slots]

    def steps_to_wait(self, slot: int) -> int:
        """Returns how many steps have to retire before none uses the slot."""
        return max(self._last_step.item(slot) - self._num_retired_steps, 0)

    def admit(self, sequence: Sequence) -> int | None:
        """Gives a request a slot and blocks, or returns None if they do not fit. Its penalty row must be free."""
        for slot in self.cache.slots_to_try(self._free, sequence.request.token_ids, sequence.hashes):
            if self._admit_to(slot, sequence):
                return slot
        return None

    def _admit_to(self, slot: int, sequence: Sequence) -> bool:
        request, last = sequence.request, len(sequence.request.token_ids) - 1
        num_cached = self.cache.allocate(
            slot,
            request.token_ids,
            sequence.hashes,
            # Logits come only from tokens that are computed: the last always is, and all are if the prompt is scored.
            max_hit=0 if request.scores_prompt else last,
            is_pulled=request.source is not None,
            # A spare block for each running request keeps a newcomer from being preempted straight away.
            spare=len(self.sequences),
        )
        if num_cached is None:
            return False
        self._free.remove(slot)
        self._describe(slot, sequence)
        self.num_scheduled[slot] = self.num_cached[slot] = num_cached
        if request.source and num_cached < last:
            self._new_pulls.append(Pull(slot, request.source, self.cache.tables(slot, num_cached, last)))
        elif not self.cache.is_loading(slot):
            return True
        self.receiving.add(slot)
        self._set_parked(slot, True)
        return True

    def hold(self, slot: int) -> None:
        """Keeps a prefilled request's blocks under its lease."""
        request = self.sequences[slot].request
        assert request.lease is not None
        self._set_parked(slot, True)
        self.leases[request.lease] = Held(request.id, self.cache.tables(slot, 0, len(request.token_ids)))

    def finish_pull(self, slot: int) -> None:
        """Lets a slot go on from its last token. Received blocks enter the prefix cache with its next step."""
        self.num_scheduled[slot] = self.num_admitted[slot] - 1
        self.finish_receiving(slot)

    def finish_receiving(self, slot: int) -> None:
        self.receiving.remove(slot)
        self._set_parked(slot, False)
        if not self.is_running[slot]:
            self._vacate(slot)

    def evict(self, slot: int) -> Sequence:
        """Remove a running request so that it can be admitted again with the tokens it has by now."""
        token_ids = self.token_ids[slot, : self.num_received[slot]].copy()
        sequence = self.remove(slot)
        generated = len(token_ids) - sequence.request.prompt_length
        sequence.request = replace(sequence.request, token_ids=token_ids, num_generated=generated, source=None)
        sequence.was_evicted = True
        return sequence

    def remove(self, slot: int) -> Sequence:
        sequence = self.sequences.pop(slot)
        del self.slot_of[sequence.request.id]
        if sequence.request.lease is not None:
            self.leases.pop(sequence.request.lease, None)
        self.is_running[slot], self._active = False, None
        if self.steps_to_wait(slot):
            self.leaving.add(slot)
        elif slot not in self.receiving:
            self._vacate(slot)
        return sequence

    def on_step_planned(self, slots: Index) -> None:
        self._num_planned_steps += 1
        self._last_step[slots] = self._num_planned_steps

    def on_step_retired(self) -> None:
        """Counts the oldest step as retired, and vacates the slots that waited only for that."""
        self._num_retired_steps += 1
        for slot in [slot for slot in self.leaving if not self.steps_to_wait(slot)]:
            self.leaving.remove(slot)
            self._vacate(slot)

    def audit(self) -> None:
        """Raises if the cache has lost track of a block. No step may be in flight."""
        self.cache.audit(self.sequences.keys() | self.receiving)

    def take_admissions(self) -> tuple[Admission, ...]:
        """Returns the admissions that the ranks have not been told of."""
        admissions, self._admissions = self._admissions, {}
        return tuple(admissions.values())

    def take_pulls(self) -> list[Pull]:
        pulls, self._new_pulls = self._new_pulls, []
        return pulls

    def _describe(self, slot: int, sequence: Sequence) -> None:
        request, sampling = sequence.request, sequence.request.sampling
        length, start = len(request.token_ids), request.prompt_length
        self.sequences[slot], self.slot_of[request.id] = sequence, slot
        self.request_ids[slot], self.priority[slot], self.prompt_length[slot] = request.id, request.priority, start
        self.is_running[slot], self.is_fallback[slot] = True, sequence.is_fallback
        self._set_parked(slot, False)
        self.token_ids[slot, :length] = request.token_ids
        self.num_admitted[slot] = self.num_received[slot] = self.num_known[slot] = length
        self.max_length[slot] = end = min(start + request.max_tokens, self.max_seq_len)
        self.max_known[slot] = end - 1 if request.lease is None else length
        self.may_end_from[slot] = 0 if sequence.grammar else end
        self.may_stop[slot] = bool(request.stop_token_ids or sequence.grammar)
        self.masked_until[slot] = (
            end if sequence.grammar or sampling.restricts_tokens else min(start + sampling.min_tokens, end)
        )
        self.num_logprobs[slot] = NO_LOGPROBS if sampling.num_logprobs is None else sampling.num_logprobs
        self.needs_masks_or_logprobs[slot] = self.masked_until[slot] > length or sampling.num_logprobs is not None
        self.scores_prompt[slot], self.hands_off[slot] = request.scores_prompt, request.lease is not None
        history = request.token_ids if sampling.has_penalties else request.token_ids[:0]
        if sampling.adjusts_logits:
            self._penalty_row_of[slot] = self._free_penalty_rows.pop()
        penalty_row, stops = self._penalty_row_of.get(slot), tuple(sorted(request.stop_token_ids)[-MAX_STOP_IDS:])
        self._admissions[slot] = Admission(
            slot, sampling, history, start, sequence.adapter, penalty_row, rope_runs(request.media), stops
        )

    def _set_parked(self, slot: int, is_parked: bool) -> None:
        self._is_parked[slot], self._active = is_parked, None

    def _vacate(self, slot: int) -> None:
        self.cache.free(slot, self.token_ids[slot, : self.num_scheduled[slot]])
        if slot in self._penalty_row_of:
            self._free_penalty_rows.append(self._penalty_row_of.pop(slot))
        self._admissions.pop(slot, None)
        self._free.insert(0, slot)
        for tell in self.on_vacate:
            tell(slot)
