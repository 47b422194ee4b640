"""The requests that hold KV blocks. What every step reads lives in arrays, indexed by slot."""

from dataclasses import dataclass, field, replace

import numpy as np

from shardline.workers.blocks import BlockPool, extend_hashes
from shardline.workers.plan import Admission
from shardline.workers.requests import Ints, Request


@dataclass(eq=False)
class Sequence:
    """What is kept of a request from submission to ending, through any preemption."""

    request: Request
    hashes: list[bytes] = field(default_factory=list)
    num_cached_tokens: int | None = None
    """Set at its first admission."""


class Slots:
    """A slot is free, running, or leaving: its request is gone, but a step in flight still uses its blocks."""

    def __init__(self, count: int, max_seq_len: int, pool: BlockPool, block_size: int, prefix_cache: bool) -> None:
        self.pool, self.block_size, self.max_seq_len = pool, block_size, max_seq_len
        self._prefix_cache = prefix_cache
        self.token_ids = np.zeros((count, max_seq_len), np.int32)
        self.request_ids = np.zeros(count, np.int64)
        self.is_running = np.zeros(count, np.bool_)
        self.num_admitted = np.zeros(count, np.int32)
        """Tokens that the request came with. It prefills until they are scheduled, and decodes from then on."""
        self.num_received = np.zeros(count, np.int32)
        """Tokens whose ids the host has."""
        self.num_known = np.zeros(count, np.int32)
        """Tokens to compute KV for: those received, and those being sampled that will not end the request."""
        self.num_scheduled = np.zeros(count, np.int32)
        """Tokens whose KV exists, or will once the steps in flight have run."""
        self.max_length = np.zeros(count, np.int32)
        self.capacity = np.zeros(count, np.int32)
        """Tokens that the slot's blocks can hold."""
        self.steps_in_flight = np.zeros(count, np.int32)
        self._num_published = np.zeros(count, np.int32)
        self.sequences: dict[int, Sequence] = {}
        """By running slot, oldest first."""
        self.slot_of: dict[int, int] = {}
        """By request id."""
        self.leaving: set[int] = set()
        self._blocks: list[list[int]] = [[] for _ in range(count)]
        self._free = list(reversed(range(count)))
        self._admissions: list[Admission] = []
        self._new_blocks: list[tuple[int, int, int]] = []

    def running(self) -> Ints:
        """Oldest first."""
        return np.fromiter(self.sequences, np.int32, len(self.sequences))

    def admit(self, sequence: Sequence) -> int | None:
        """Give a request a slot and blocks for the tokens it has, or None if they do not fit."""
        if not self._free:
            return None
        request = sequence.request
        length = len(request.token_ids)
        if self._prefix_cache:
            extend_hashes(sequence.hashes, request.token_ids, self.block_size)
        # The last token is always computed, for its logits.
        cached = self.pool.match(sequence.hashes[: (length - 1) // self.block_size])
        num_new = -(-length // self.block_size) - len(cached)
        # A spare block for each running request keeps a newcomer from being preempted straight away.
        if num_new + self.pool.num_idle(cached) + len(self.sequences) > self.pool.num_free:
            return None
        slot = self._free.pop()
        self.sequences[slot], self.slot_of[request.id] = sequence, slot
        self.request_ids[slot], self.is_running[slot] = request.id, True
        self.token_ids[slot, :length] = request.token_ids
        self.num_admitted[slot] = self.num_received[slot] = self.num_known[slot] = length
        self.num_scheduled[slot] = len(cached) * self.block_size
        self.max_length[slot] = min(request.prompt_length + request.max_tokens, self.max_seq_len)
        self._num_published[slot] = len(cached)
        self.pool.hold(cached)
        self._append(slot, cached + [self.pool.allocate() for _ in range(num_new)])
        history = request.token_ids if request.sampling.has_penalties else request.token_ids[:0]
        self._admissions.append(Admission(slot, request.sampling, history, request.prompt_length))
        return slot

    def grow(self, slot: int) -> None:
        self._append(slot, [self.pool.allocate()])

    def publish(self, slots: Ints, num_computed: Ints) -> None:
        """Put the blocks that have become full into the prefix cache."""
        if not self._prefix_cache:
            return
        num_full = num_computed // self.block_size
        fuller = self.is_running[slots] & (num_full > self._num_published[slots])
        for slot, count in zip(slots[fuller].tolist(), num_full[fuller].tolist(), strict=True):
            hashes = self.sequences[slot].hashes
            extend_hashes(hashes, self.token_ids[slot, : count * self.block_size], self.block_size)
            for index in range(self._num_published[slot], count):
                self.pool.publish(self._blocks[slot][index], hashes[index])
            self._num_published[slot] = count

    def evict(self, slot: int) -> Sequence:
        """Remove a running request so that it can be admitted again with the tokens it has by now."""
        token_ids = self.token_ids[slot, : self.num_received[slot]].copy()
        sequence = self.remove(slot)
        generated = len(token_ids) - sequence.request.prompt_length
        sequence.request = replace(sequence.request, token_ids=token_ids, num_generated=generated)
        return sequence

    def remove(self, slot: int) -> Sequence:
        sequence = self.sequences.pop(slot)
        del self.slot_of[sequence.request.id]
        self.is_running[slot] = False
        if self.steps_in_flight[slot]:
            self.leaving.add(slot)
        else:
            self._vacate(slot)
        return sequence

    def land(self, slots: Ints) -> None:
        """A step that used these slots has retired."""
        self.steps_in_flight[slots] -= 1
        for slot in [slot for slot in self.leaving if not self.steps_in_flight[slot]]:
            self.leaving.remove(slot)
            self._vacate(slot)

    def take_changes(self) -> tuple[tuple[Admission, ...], Ints]:
        """What the ranks have not been told yet."""
        changes = tuple(self._admissions), np.array(self._new_blocks, np.int32).reshape(-1, 3)
        self._admissions, self._new_blocks = [], []
        return changes

    def _append(self, slot: int, blocks: list[int]) -> None:
        table = self._blocks[slot]
        self._new_blocks += [(slot, index, block) for index, block in enumerate(blocks, len(table))]
        table += blocks
        self.capacity[slot] = len(table) * self.block_size

    def _vacate(self, slot: int) -> None:
        self.pool.release(self._blocks[slot])
        self._blocks[slot] = []
        self._free.append(slot)
