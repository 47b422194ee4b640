"""The cache manager for data-parallel attention: each owner has a pool, a prefix cache and a manager of its own.

A request's slot decides its owner, so a step's plan need not name one. Block tables hold an owner's own block numbers.
Transfers and loans, which concern the whole replica, use the replica's numbers.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from shardline.models.arrays import Ints, cdiv
from shardline.models.sharding import Owner
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.kv_cache.prefix import BlockHashes

HIT_WEIGHT = 4
"""A request goes where its prefix is cached, unless that owner's load is higher by this many times the prefix."""


class DataParallelCacheManager:
    """Has the methods of KVCacheManager that the scheduler and the engine use. The model has one cache group."""

    def __init__(self, parts: Sequence[KVCacheManager]) -> None:
        self.parts, self.geometry, self.capacity = parts, parts[0].geometry, parts[0].capacity
        self._owners = [Owner(index, len(parts)) for index in range(len(parts))]
        for part in parts:
            part.capacity = self.capacity  # Each writes only its own slots.

    @property
    def blocks_in_use(self) -> int:
        return sum(part.blocks_in_use for part in self.parts)

    def owner_of(self, slot: int) -> Owner:
        return self._owners[slot % len(self._owners)]

    def slots_to_try(self, free: Sequence[int], token_ids: Ints, hashes: BlockHashes) -> Iterable[int]:
        """Returns a free slot of each owner that has one, the best first.

        A step takes as long as its busiest rank. An owner's load is the blocks that its requests read, shared or not.
        """
        size = self.geometry.block_size
        wanted = hashes.of(token_ids, size)[: len(token_ids) // size]

        def cost(slot: int) -> int:
            part = self._part(slot)
            return part.pool.num_references - HIT_WEIGHT * len((part.offload or part.pool).match(0, wanted))

        return sorted({slot % len(self.parts): slot for slot in reversed(free)}.values(), key=cost)

    def allocate(
        self, slot: int, token_ids: Ints, hashes: BlockHashes, max_hit: int, is_pulled: bool, spare: int
    ) -> int | None:
        return self._part(slot).allocate(slot, token_ids, hashes, max_hit, is_pulled, self._own_spare(slot, spare))

    def is_loading(self, slot: int) -> bool:
        return self._part(slot).is_loading(slot)

    def grow(self, slot: int, spare: int = 0) -> bool:
        return self._part(slot).grow(slot, self._own_spare(slot, spare))

    def cache_blocks(self, slots: Ints, num_computed: Ints, token_ids: Ints) -> None:
        for owner, part in zip(self._owners, self.parts, strict=True):
            own = owner.owns(slots)
            part.cache_blocks(slots[own], num_computed[own], token_ids)

    def free(self, slot: int, token_ids: Ints) -> None:
        self._part(slot).free(slot, token_ids)

    def tables(self, slot: int, start: int, end: int) -> Ints:
        return self.owner_of(slot).to_replica(self._part(slot).tables(slot, start, end))

    def take_changes(self) -> Ints:
        return np.concatenate([part.take_changes() for part in self.parts])

    def lend(self, borrower: str, most: int) -> list[int]:
        """Returns some blocks of every owner, or none at all."""
        if not all(part.pool.num_free for part in self.parts):
            return []
        lent = (part.lend(borrower, cdiv(most, len(self.parts))) for part in self.parts)
        return [owner.to_replica(block) for owner, own in zip(self._owners, lent, strict=True) for block in own]

    def audit(self, occupied: Collection[int]) -> None:
        for owner, part in zip(self._owners, self.parts, strict=True):
            part.audit(set(filter(owner.owns, occupied)))

    # A latent cache has no window and no state.

    def note_accepted(self, slots: Ints, num_accepted: Ints) -> None:
        pass

    def slide_windows(self, slots: Ints, num_computed: Ints) -> list[int]:
        return []

    def chunk_limits(self, slots: Ints, starts: Ints) -> Ints | None:
        return None

    def take_copies(self, slots: Ints, starts: Ints) -> Ints | None:
        return None

    def finish_copies(self) -> None:
        pass

    def _part(self, slot: int) -> KVCacheManager:
        return self.parts[slot % len(self.parts)]

    def _own_spare(self, slot: int, spare: int) -> int:
        """The spare blocks are for running requests, and only an owner's own can use its blocks."""
        return min(spare, self._part(slot).num_allocated)


CacheManager = KVCacheManager | DataParallelCacheManager
