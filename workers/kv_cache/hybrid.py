"""The cache manager of a model with recurrent states: each request's own, and the snapshots that give prefix hits.

A state is overwritten by every token, so a hit needs a snapshot from exactly where it ends. A request that leaves gives
its states to the prefix cache as they are, which costs no copy. Within a prompt, a chunk is cut where a snapshot is
wanted, and the ranks copy the states before the next chunk. A hit is copied in the same way before its first chunk.

A state takes in accepted guesses only with its slot's next entry, so it may be some tokens behind its request. The KV
is then treated as being that far behind too, so that a snapshot can always be taken: its window is still there, and its
last block is not yet cached as a full one.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from shardline.models.arrays import Ints
from shardline.workers.kv_cache.block_pool import NO_BLOCK
from shardline.workers.kv_cache.geometry import UNLIMITED, CacheGeometry
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.kv_cache.prefix import FoundBlocks, PrefixHit, snapshot_hashes

REWRITTEN_TOKENS = 8
"""A template may write this many of a prompt's last tokens differently in the next turn, such as an open `<think>`."""
LEAST_BRANCH_BLOCKS = 2
"""A branch gets a snapshot only if that would save the next request this many blocks."""
KV_PER_SNAPSHOT = 4
"""A long prompt also gets a snapshot whenever its KV has grown by this many times the size of one."""


@dataclass(eq=False)
class StateAllocation:
    blocks: list[int]
    """The blocks of every group of states, end to end."""
    restores: dict[int, int]
    """The cached blocks that are held until they have been copied, each with the block that it goes to."""
    snapshots: deque[tuple[int, bytes]]
    """The positions at which a snapshot is still to be taken, each with the hash of the tokens before it."""
    has_run: bool = False
    """Until a step has run, the blocks may hold anything."""


@dataclass(eq=False)
class StepCopies:
    """The blocks that are held for one step's copies."""

    restored: list[int] = field(default_factory=list)
    saved: list[tuple[dict[int, list[bytes]], list[int]]] = field(default_factory=list)


class HybridCacheManager(KVCacheManager):
    def __init__(self, geometry: CacheGeometry, num_blocks: int, num_slots: int, prefix_cache: bool) -> None:
        super().__init__(geometry, num_blocks, num_slots, prefix_cache)
        states = enumerate(geometry.state_blocks, geometry.num_groups)
        self._places = np.array([(group, index) for group, count in states for index in range(count)], np.int32)
        """The group and the index in its table of each of a request's blocks of states."""
        self._states: dict[int, StateAllocation] = {}
        self._copies_at = np.zeros(num_slots, np.int32)
        """For each slot, the position from which a step has to ask for its copies."""
        self._next_snapshot = np.zeros(num_slots, np.int32)
        self._num_behind = np.zeros(num_slots, np.int32)
        """For each slot, the accepted guesses that its states have yet to take in."""
        self._unreported: set[int] = set()
        """The slots whose tables of states the ranks have not been told of."""
        self._in_flight: deque[StepCopies] = deque()

    def note_accepted(self, slots: Ints, num_accepted: Ints) -> None:
        self._num_behind[slots] = num_accepted

    def cache_blocks(self, slots: Ints, num_computed: Ints, token_ids: Ints) -> None:
        super().cache_blocks(slots, num_computed - self._num_behind[slots], token_ids)

    def slide_windows(self, slots: Ints, num_computed: Ints) -> list[int]:
        return super().slide_windows(slots, num_computed - self._num_behind[slots])

    def chunk_limits(self, slots: Ints, starts: Ints) -> Ints | None:
        limits = self._next_snapshot[slots] - starts
        for row in np.flatnonzero(limits == 0).tolist():  # This step takes that snapshot, and may run up to the next.
            snapshots = self._states[slots[row]].snapshots
            limits[row] = snapshots[1][0] - starts[row] if len(snapshots) > 1 else UNLIMITED
        return limits

    def take_copies(self, slots: Ints, starts: Ints) -> Ints | None:
        due, held, sources, targets = starts >= self._copies_at[slots], StepCopies(), list[int](), list[int]()
        for slot, start in zip(slots[due].tolist(), starts[due].tolist(), strict=True):
            state = self._states[slot]
            sources += state.restores
            targets += state.restores.values()
            held.restored += state.restores
            state.restores, state.has_run = {}, True
            if start == self._next_snapshot[slot]:
                _, prefix_hash = state.snapshots.popleft()
                if self._has_spare(len(state.blocks)):
                    sources += state.blocks
                    targets += (saved := self.pool.allocate_many(len(state.blocks)))
                    held.saved.append((snapshot_hashes(self.geometry, prefix_hash, start), saved))
            self._copies_at[slot] = self._next_snapshot[slot] = state.snapshots[0][0] if state.snapshots else UNLIMITED
        if not sources:
            return None
        self._in_flight.append(held)
        return np.array([sources, targets], np.int32).T

    def finish_copies(self) -> None:
        held = self._in_flight.popleft()
        self.pool.release(held.restored)
        for hashes, blocks in held.saved:
            self.pool.cache_instead(hashes, blocks)
            self.pool.release(blocks)

    def free(self, slot: int, token_ids: Ints | None = None) -> None:
        state = self._states.pop(slot)
        self._unreported.discard(slot)
        if self._prefix_cache and state.has_run and token_ids is not None:
            self._leave_snapshot(slot, token_ids[: len(token_ids) - self._num_behind[slot]], state.blocks)
        # The states go first, so that they are evicted before the KV without which they are of no use.
        self.pool.release([*state.blocks, *state.restores])
        super().free(slot)

    def take_changes(self) -> Ints:
        changes, (groups, indices) = [super().take_changes()], self._places.T
        while self._unreported:
            slot = self._unreported.pop()
            blocks = np.array(self._states[slot].blocks, np.int32)
            changes.append(np.stack([groups, np.full_like(groups, slot), indices, blocks], axis=1))
        return np.concatenate(changes)

    def tables(self, slot: int, start: int, end: int) -> Ints:
        paged, geometry = super().tables(slot, start, end), self.geometry
        tables = np.full((len(paged) + len(geometry.state_blocks), geometry.table_width(end)), NO_BLOCK, np.int32)
        tables[: len(paged), : paged.shape[1]] = paged
        tables[*self._places.T] = self._states[slot].blocks
        return tables

    def _leave_snapshot(self, slot: int, token_ids: Ints, blocks: list[int]) -> None:
        """Gives the prefix cache the blocks of a slot's states, which hold these tokens."""
        if token_ids.min() < 0:  # The request left while its last tokens were being sampled.
            return
        allocation, size = self._allocations[slot], self._block_size
        self._offer(slot, token_ids, len(token_ids) // size)
        last_blocks = [table[len(token_ids) // size] for table in allocation.tables if len(token_ids) % size]
        hashes = snapshot_hashes(self.geometry, allocation.hashes.of_all(token_ids, size), len(token_ids))
        self.pool.cache_instead(hashes, last_blocks + blocks)

    def _add_states(self, slot: int, hit: PrefixHit, token_ids: Ints, is_pulled: bool, needed: int) -> list[int]:
        if hit.snapshot:
            own, restores = self._claim(slot, hit.snapshot, needed)
        else:
            own, restores = self.pool.allocate_many(len(self._places)), {}
        last_blocks, blocks = own[: -len(self._places)], own[-len(self._places) :]
        hashes = self._allocations[slot].hashes
        self._unreported.add(slot)
        self._num_behind[slot] = 0
        positions = self._snapshot_positions(hit, len(token_ids)) if self._prefix_cache and not is_pulled else []
        snapshots = deque((each, hashes.of_all(token_ids[:each], self._block_size)) for each in positions)
        self._states[slot] = StateAllocation(blocks, restores, snapshots)
        self._copies_at[slot], self._next_snapshot[slot] = 0, positions[0] if positions else UNLIMITED
        return last_blocks

    def _claim(self, slot: int, snapshot: list[FoundBlocks], needed: int) -> tuple[list[int], dict[int, int]]:
        """Returns the slot's own block for each of a snapshot's, and the copies that are to fill them.

        If memory is short, the slot takes the snapshot's blocks themselves, so that a hit never needs more room.
        """
        pool, sources = self.pool, [block for each in snapshot for block in each.blocks]
        cached = [block for block in sources if block != NO_BLOCK]
        taken = set() if self._has_spare(needed + len(cached)) else set(filter(pool.is_idle, cached))
        pool.acquire(cached)
        pool.uncache(taken)
        copied = [block for block in cached if block not in taken]
        restores = dict(zip(copied, pool.allocate_many(len(copied)), strict=True))
        if self.offload:
            keys = [(group, each) for group, hashes, _ in snapshot for each in hashes]
            self.offload.note_used(keys)
            keyed = zip(keys, sources, strict=True)
            sources = [self._load(slot, key) if block == NO_BLOCK else block for key, block in keyed]
        return [restores.get(block, block) for block in sources], restores

    def _snapshot_positions(self, hit: PrefixHit, length: int) -> list[int]:
        """Returns where a prompt gets snapshots: near its end, where it branches from another, and at intervals."""
        size, interval = self._block_size, KV_PER_SNAPSHOT * self.geometry.state_tokens
        positions = {(length - REWRITTEN_TOKENS) // size * size, *range(interval, length - REWRITTEN_TOKENS, interval)}
        if hit.branches_at >= hit.num_tokens + LEAST_BRANCH_BLOCKS * size:
            positions.add(hit.branches_at)
        return sorted(each for each in positions if each > hit.num_tokens)

    def _has_spare(self, count: int) -> bool:
        """Returns whether this many blocks can be taken, with one left in each group for every running request."""
        return count + len(self._allocations) * self.geometry.num_groups <= self.pool.num_free

    def _num_held(self) -> int:
        return super()._num_held() + sum(len(each.blocks) + len(each.restores) for each in self._states.values())


def make_cache_manager(geometry: CacheGeometry, num_blocks: int, num_slots: int, prefix_cache: bool) -> KVCacheManager:
    manager = HybridCacheManager if geometry.state_blocks else KVCacheManager
    return manager(geometry, num_blocks, num_slots, prefix_cache)
