"""The host's side of each way to guess: which decodes can draft in a step, and what the drafter must read first."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Ints, runs
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.kv_cache.prefix import BlockHashes
from shardline.workers.scheduler.slots import Slots
from shardline.workers.step_plan import IN_FLIGHT, LOOKUP_WINDOW, CatchUp, DraftPlan


class Decode(NamedTuple):
    """An entry of a step that should draft."""

    entry: int
    slot: int
    lowest_start: int
    end: int
    has_drafted: bool
    """Whether the slot's entry before this one drafted."""


class Drafter(ABC):
    pass_cost = 0.0
    """What drafting one more guess adds to a step, in plain steps, until that has been measured."""

    @abstractmethod
    def plan(self, slots: Slots, rows: Ints, decodes: list[Decode], count: int) -> DraftPlan | None:
        """Returns the drafting of a step that has been committed for the slots `rows`. Not all `decodes` may draft."""

    def num_unread(self, slot: int, length: int) -> int:
        """Returns how many of a request's first tokens the drafter would have to read before it guesses."""
        return 0

    def forget(self, slot: int) -> None:  # noqa: B027
        """Takes note that a slot has been vacated."""


class Head(Drafter):
    """A part of the model. It keeps up in every step, so it needs the token after each chunk of a prompt."""

    pass_cost = 0.1

    def plan(self, slots: Slots, rows: Ints, decodes: list[Decode], count: int) -> DraftPlan:
        ends = slots.num_scheduled[rows]
        next_token_ids = np.where(ends < slots.num_admitted[rows], slots.token_ids[rows, ends], IN_FLIGHT)
        return DraftPlan(_entries_of(decodes), count if decodes else 0, next_token_ids)


class TokenReader(Drafter):
    """A drafter that reads a request's tokens. It follows a request that drafts, and must catch up with any other."""

    def __init__(self, step_tokens: int) -> None:
        """It catches up by at most `step_tokens` in a step, so that a long prompt does not hold up the replica."""
        self._step_tokens = step_tokens
        self._num_read: dict[int, int] = {}
        """For each slot, the tokens that the drafter is sure to have read."""

    def plan(self, slots: Slots, rows: Ints, decodes: list[Decode], count: int) -> DraftPlan | None:
        if not decodes:
            return None
        drafting, unread, budget = list[Decode](), list[tuple[int, int, int]](), self._step_tokens
        for decode in decodes:
            _, slot, start, end, has_drafted = decode
            # The host must have all tokens before an entry that catches up.
            if not has_drafted and (start + 1 < end or start > slots.num_received[slot]):
                continue
            if (room := self._make_room(slots, decode, count)) is None:
                continue
            if not has_drafted:
                first = start - self.num_unread(slot, start)
                if length := min(start - first, budget, room - first):
                    unread.append((slot, first, length))
                self._num_read[slot], budget = first + length, budget - length
                if first + length < start:
                    continue
            if end + count <= room:
                self._num_read[slot] = start + 1
                drafting.append(decode)
        if not drafting and not unread:
            return None
        catch_up = _catch_up(slots, unread) if unread else None
        return DraftPlan(_entries_of(drafting), count if drafting else 0, None, catch_up, self._take_new_blocks())

    def num_unread(self, slot: int, length: int) -> int:
        return length - self._num_read.get(slot, 0)

    def forget(self, slot: int) -> None:
        self._num_read.pop(slot, None)

    @abstractmethod
    def _make_room(self, slots: Slots, decode: Decode, count: int) -> int | None:
        """Returns how many of a request's tokens the drafter can hold in this step, or None if it has no room."""

    def _take_new_blocks(self) -> Ints | None:
        return None


class Lookup(TokenReader):
    def __init__(self, step_tokens: int = LOOKUP_WINDOW) -> None:
        super().__init__(step_tokens)

    def num_unread(self, slot: int, length: int) -> int:
        return min(super().num_unread(slot, length), LOOKUP_WINDOW)

    def _make_room(self, slots: Slots, decode: Decode, count: int) -> int:
        return slots.max_seq_len


class DraftModel(TokenReader):
    """A smaller model with a cache of its own. A request that does not fit gets no guesses, and pushes out no other.

    Only steps write to that cache, and they run in order, so its blocks can be given away while one is in flight.
    """

    pass_cost = 0.2

    def __init__(self, cache: KVCacheManager, max_seq_len: int, step_tokens: int) -> None:
        super().__init__(step_tokens)
        self._cache, self._max_seq_len = cache, max_seq_len

    def forget(self, slot: int) -> None:
        if slot in self._num_read:
            self._cache.free(slot)
        super().forget(slot)

    def _make_room(self, slots: Slots, decode: Decode, count: int) -> int | None:
        cache, slot, length = self._cache, decode.slot, decode.end + count
        if length <= self._max_seq_len and self._admit(slot, slots.token_ids[slot, :length]):
            starved = cache.slide_windows(np.array([slot], np.int32), np.array([self._num_read[slot]], np.int32))
            if not starved and (length <= cache.capacity[slot] or cache.extend(slot, length)):
                return int(cache.capacity[slot])
        self.forget(slot)
        return None

    def _admit(self, slot: int, token_ids: Ints) -> bool:
        # A spare block for each request keeps one that has just been dropped from coming back at once.
        cache, spare = self._cache, self._cache.num_allocated + 1
        if slot not in self._num_read and cache.allocate(slot, token_ids, BlockHashes(""), 0, spare=spare) is not None:
            self._num_read[slot] = 0
        return slot in self._num_read

    def _take_new_blocks(self) -> Ints:
        return self._cache.take_changes()


def _entries_of(decodes: list[Decode]) -> Ints:
    return np.array([decode.entry for decode in decodes], np.int32)


def _catch_up(slots: Slots, unread: list[tuple[int, int, int]]) -> CatchUp:
    rows, starts, lengths = np.array(unread, np.int32).T
    return CatchUp(rows, starts, lengths, slots.token_ids[rows.repeat(lengths), runs(starts, lengths)])
