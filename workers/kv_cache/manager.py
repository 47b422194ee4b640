"""The KV cache manager: which blocks each slot holds in each cache group.

A group without a window gets blocks for the whole prompt on admission. A group with one gets as many as it will ever
hold at one time, and trades those behind the window for new ones as steps retire. So a request holds its peak need from
the start, and chunked prefills never wait for each other's blocks.

A block is released only once the steps that read it have retired, because transfers write outside the order of steps.
Ranks are not told of it: attention never follows a table entry that lies wholly behind the window.
"""

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from shardline.models.arrays import Ints, cdiv
from shardline.models.errors import ShardlineError
from shardline.models.sharding import Owner
from shardline.workers.kv_cache.block_pool import NO_BLOCK, BlockPool
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.offload import KeyedBlock, OffloadQueue
from shardline.workers.kv_cache.prefix import BlockHashes, BlockKey, PrefixHit, PrefixSearch
from shardline.workers.step_plan import NO_NEW_BLOCKS


@dataclass(eq=False)
class Allocation:
    """One slot's blocks. Its lists have an element for each group."""

    tables: list[list[int]]
    firsts: list[int]
    """The index of the first block that is held. The entries before it are NO_BLOCK."""
    hashes: BlockHashes
    length: int = 0
    """The tokens that `extend` was last asked for. A window may not have reached the last of them yet."""
    loads: list[KeyedBlock] = field(default_factory=list)
    """The blocks that the tiers were asked for on admission."""


class KVCacheManager:
    def __init__(self, geometry: CacheGeometry, num_blocks: int, num_slots: int, prefix_cache: bool) -> None:
        self.geometry, self.pool = geometry, BlockPool(num_blocks)
        self.capacity = np.zeros(num_slots, np.int32)
        """For each slot, the position up to which every group has blocks."""
        self._block_size, self._prefix_cache = geometry.block_size, prefix_cache
        self.offload: OffloadQueue | None = None
        self._allocations: dict[int, Allocation] = {}
        self._num_offered = np.zeros(num_slots, np.int32)
        """For each slot, the leading blocks that the prefix cache has had its chance to take."""
        self._slides_at = np.zeros(num_slots, np.int32)
        """For each slot, the position at which its next block falls behind a window."""
        self._changes: dict[int, list[int]] = {}
        """By slot, the table entries that the ranks have not been told of: rows of `take_changes`, end to end."""

    @property
    def blocks_in_use(self) -> int:
        """The blocks in use as users count them, where one block holds its tokens for all layers."""
        return cdiv(self.pool.num_in_use, self.geometry.num_groups)

    @property
    def num_allocated(self) -> int:
        return len(self._allocations)

    @property
    def parts(self) -> Sequence["KVCacheManager"]:
        """The manager of each owner. Without data-parallel attention there is only this one."""
        return [self]

    def owner_of(self, slot: int) -> Owner:
        return Owner()

    def slots_to_try(self, free: Sequence[int], token_ids: Ints, hashes: BlockHashes) -> Iterable[int]:
        """Returns the free slots that a request may be offered, in order. Here one is as good as another."""
        return free[:1]

    def lend(self, borrower: str, most: int) -> list[int]:
        return self.pool.lend(borrower, most)

    def add_tiers(self, stores: Sequence[Container[BlockKey]]) -> OffloadQueue:
        """Lets hits come from these stores too, and returns the queue of what is to be loaded and stored."""
        self.offload = OffloadQueue(self.pool, stores)
        return self.offload

    def is_loading(self, slot: int) -> bool:
        """Returns whether a slot that has just been allocated must wait for blocks from the tiers."""
        return bool(self._allocations[slot].loads)

    def allocate(
        self, slot: int, token_ids: Ints, hashes: BlockHashes, max_hit: int, is_pulled: bool = False, spare: int = 0
    ) -> int | None:
        """Gives a slot blocks for a request's tokens, and returns how many tokens need not be computed or pulled.

        It takes up to `max_hit` tokens from the prefix cache. If the KV of all tokens but the last `is_pulled` from
        elsewhere, the windows start at that token. It returns None, and changes nothing, unless the request's peak need
        fits with `spare` blocks left over for each group.
        """
        length, pool, geometry = len(token_ids), self.pool, self.geometry
        # States are pulled with the last of the KV, so some of that must be left to pull.
        max_hit = max(0, min(max_hit, length - 2)) if is_pulled and geometry.state_blocks else max_hit
        wanted = token_ids[: max_hit if self._prefix_cache else 0]
        search = PrefixSearch(geometry, (pool if is_pulled else self.offload or pool).match, wanted, hashes)
        hit = search.for_pull(length - 1) if is_pulled else search.longest()
        firsts = geometry.first_blocks(length - 1 if is_pulled else hit.num_tokens)
        found = [each.blocks for each in hit.shared]
        cached = [[block for block in blocks if block != NO_BLOCK] for blocks in found] if self.offload else found
        # A block that is shared costs nothing, unless a window will leave it behind and need another in its place.
        shared = sum(len(cached[group]) - pool.num_idle(cached[group]) for group in geometry.full_groups)
        peak = sum(self._ends(firsts, length)) - sum(firsts) + sum(geometry.state_blocks)
        if peak - shared + spare * len(firsts) > pool.num_free:
            return None
        self._allocations[slot] = allocation = Allocation([[NO_BLOCK] * first for first in firsts], firsts, hashes)
        for blocks in cached:
            pool.acquire(blocks)
        last_blocks = self._add_states(slot, hit, token_ids, is_pulled, needed=peak - sum(map(len, cached)))
        for group, own, blocks in hit.shared:
            if NO_BLOCK in blocks:
                keyed = zip(own, blocks, strict=True)
                blocks = [self._load(slot, (group, key)) if block == NO_BLOCK else block for key, block in keyed]
            self._append(slot, group, blocks + last_blocks[group : group + 1])
        if self.offload and allocation.loads:
            self.offload.load(slot, allocation.loads)
        # Loaded blocks enter the prefix cache with the slot's first step.
        self._num_offered[slot] = 0 if allocation.loads else hit.num_tokens // self._block_size
        self._slides_at[slot] = self._next_slide(firsts)
        self.extend(slot, length)
        return hit.num_tokens

    def extend(self, slot: int, length: int) -> bool:
        """Gives a slot blocks for `length` tokens in all groups, or returns False and gives it none.

        A window that holds its most already gets the rest as it slides, so `capacity` says what can be scheduled now.
        """
        allocation, pool = self._allocations[slot], self.pool
        ends = self._ends(allocation.firsts, length)
        missing = [max(end - len(table), 0) for table, end in zip(allocation.tables, ends, strict=True)]
        if sum(missing) > pool.num_free:
            return False
        for group, count in enumerate(missing):
            self._append(slot, group, pool.allocate_many(count))
        allocation.length, self.capacity[slot] = length, min(map(len, allocation.tables)) * self._block_size
        return True

    def grow(self, slot: int, spare: int = 0) -> bool:
        """Gives a decoding slot one more block in every group, or returns False unless that leaves `spare` for each."""
        tables, pool = self._allocations[slot].tables, self.pool
        if (1 + spare) * len(tables) > pool.num_free:
            return False
        changes = self._changes.setdefault(slot, [])
        for group, table in enumerate(tables):
            changes += group, slot, len(table), (block := pool.allocate())
            table.append(block)
        self.capacity[slot] = len(tables[0]) * self._block_size
        return True

    def note_accepted(self, slots: Ints, num_accepted: Ints) -> None:
        """Takes note of how many guesses held in each entry of a step that retires. Only states depend on that."""

    def cache_blocks(self, slots: Ints, num_computed: Ints, token_ids: Ints) -> None:
        """Offers the blocks that have become full to the prefix cache. `token_ids` has a row for every slot."""
        if not self._prefix_cache:
            return
        num_full = num_computed // self._block_size
        for entry in (num_full > self._num_offered.take(slots)).nonzero()[0].tolist():
            self._offer(slot := slots.item(entry), token_ids[slot], num_full.item(entry))

    def slide_windows(self, slots: Ints, num_computed: Ints) -> list[int]:
        """Trades the blocks that no token from `num_computed` on will read for those that the slot is still owed.

        No step in flight or to come may start before that position. Returns the slots that could not get their new
        blocks and must be freed. That takes an exhausted pool, and old blocks that other requests have come to share.
        """
        if not self.geometry.windowed_groups:
            return []
        due, starved = num_computed >= self._slides_at[slots], []
        for slot, position in zip(slots[due].tolist(), num_computed[due].tolist(), strict=True):
            allocation, firsts, behind = self._allocations[slot], self.geometry.first_blocks(position), []
            for table, old, new in zip(allocation.tables, allocation.firsts, firsts, strict=True):
                behind += table[old:new]
                table[old:new] = [NO_BLOCK] * (new - old)
            self.pool.release(behind)
            allocation.firsts, self._slides_at[slot] = firsts, self._next_slide(firsts)
            if self.capacity[slot] < allocation.length and not self.extend(slot, allocation.length):
                starved.append(slot)
        return starved

    def chunk_limits(self, slots: Ints, starts: Ints) -> Ints | None:
        """Returns the most tokens that each of these chunks may have, if the cache needs any cut short."""
        return None

    def take_copies(self, slots: Ints, starts: Ints) -> Ints | None:
        """Returns the `block_copies` of a step with these entries. If it has any, `finish_copies` must follow."""
        return None

    def finish_copies(self) -> None:
        """Takes note that the oldest step with copies has retired."""

    def free(self, slot: int, token_ids: Ints | None = None) -> None:
        """Frees a slot that no step is using. `token_ids` are those that it has computed, less any taken back."""
        allocation = self._allocations.pop(slot)
        for table, first in zip(allocation.tables, allocation.firsts, strict=True):
            self.pool.release(table[first:])
        self._changes.pop(slot, None)
        if self.offload:
            hashes = allocation.hashes.known[: self._num_offered[slot]]
            groups = range(self.geometry.num_groups)
            self.offload.note_used((group, each) for each in reversed(hashes) for group in groups)

    def tables(self, slot: int, start: int, end: int) -> Ints:
        """Returns [groups, blocks]: the slot's tables up to position `end`, with NO_BLOCK before position `start`."""
        width = cdiv(end, self._block_size)
        tables = np.array([table[:width] for table in self._allocations[slot].tables], np.int32)
        tables[:, : start // self._block_size] = NO_BLOCK
        return tables

    def take_changes(self) -> Ints:
        """Returns the table entries that the ranks have not been told of, as `StepPlan.new_blocks` has them."""
        changes, self._changes = self._changes, {}
        if not changes:
            return NO_NEW_BLOCKS
        return np.fromiter(chain.from_iterable(changes.values()), np.int32).reshape(-1, 4)

    def audit(self, occupied: Collection[int]) -> None:
        """Raises unless the `occupied` slots and the loans account for every block in use. It visits no block."""
        pool, allocations = self.pool, self._allocations
        if strays := allocations.keys() ^ occupied:
            fault = f"slots {sorted(strays)} have blocks and no request, or a request and no blocks"
        else:
            held = pool.num_lent + self._num_held()
            if held == pool.num_references and 0 <= pool.num_in_use <= held:
                return
            fault = f"{held} blocks are held, and the pool counts {pool.num_references} on {pool.num_in_use} in use"
        raise ShardlineError(f"The KV cache failed its audit: {fault}. This is a fault of Shardline's: report it.")

    def _num_held(self) -> int:
        return sum(sum(map(len, each.tables)) - sum(each.firsts) for each in self._allocations.values())

    def _add_states(self, slot: int, hit: PrefixHit, token_ids: Ints, is_pulled: bool, needed: int) -> list[int]:
        """Gives a new slot its states, if the model has any. It is about to take `needed` blocks, those included.

        If the hit ends within a block, this returns that block for each group.
        """
        return []

    def _load(self, slot: int, key: BlockKey) -> int:
        """Returns a new block, which the tiers are to fill."""
        self._allocations[slot].loads.append(KeyedBlock(key, block := self.pool.allocate()))
        return block

    def _offer(self, slot: int, token_ids: Ints, end: int) -> None:
        """Offers the slot's blocks up to index `end` to the prefix cache."""
        allocation, indices = self._allocations[slot], range(self._num_offered[slot], end)
        hashes = allocation.hashes.of(token_ids[: end * self._block_size], self._block_size)
        cache_block = self.pool.cache_block
        for group, table in enumerate(allocation.tables):
            for index in indices:
                if table[index] != NO_BLOCK:
                    cache_block(group, table[index], hashes[index])
        self._num_offered[slot] = end

    def _append(self, slot: int, group: int, blocks: list[int]) -> None:
        table, changes = self._allocations[slot].tables[group], self._changes.setdefault(slot, [])
        for index, block in enumerate(blocks, len(table)):
            changes += group, slot, index, block
        table += blocks

    def _ends(self, firsts: list[int], length: int) -> list[int]:
        """Returns how long each table should be for `length` tokens, while its window begins at `firsts`."""
        end = cdiv(length, self._block_size)
        return [min(end, first + span) for first, span in zip(firsts, self.geometry.spans, strict=True)]

    def _next_slide(self, firsts: list[int]) -> int:
        size = self._block_size
        return (
            min([first * size + window for first, window in zip(firsts, self.geometry.windows, strict=True)]) + size - 1
        )
