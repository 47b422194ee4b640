"""Which blocks go to the tiers below the device, and which come back. It moves no bytes.

A block is stored soon after it is cached, since saving it on eviction would hold up whoever needs the room. When a
request leaves, its blocks count as used in the tiers too, last block first, so that a prefix is evicted from its end.
"""

from collections import deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardline.workers.kv_cache.block_pool import NO_BLOCK, BlockPool
from shardline.workers.kv_cache.prefix import BlockKey

MAX_STORE_BLOCKS = 1024
MAX_BACKLOG = 8
"""While the tiers are slower than the steps, keys for this many times the pool may wait. The oldest are dropped."""
BORROWER = "the tiers"


class KeyedBlock(NamedTuple):
    key: BlockKey
    block: int


@dataclass(frozen=True)
class LoadJob:
    slot: int
    blocks: list[KeyedBlock]


@dataclass(frozen=True)
class StoreJob:
    blocks: list[KeyedBlock]
    used: list[BlockKey]
    """The keys to mark as used, least recent first."""


class OffloadQueue:
    def __init__(self, pool: BlockPool, stores: Sequence[Container[BlockKey]]) -> None:
        self._pool, self._stores = pool, stores
        self._loads: list[LoadJob] = []
        self._backlog: deque[BlockKey] = deque(maxlen=MAX_BACKLOG * pool.num_blocks)
        self._is_storing = False
        pool.on_cached = self._backlog.append

    @property
    def holds_idle_blocks(self) -> bool:
        """Whether some blocks will be free once the running store has ended."""
        return self._pool.is_sole_holder(BORROWER)

    def match(self, group: int, hashes: Sequence[bytes]) -> list[int]:
        """Returns the pool's block for each hash, or NO_BLOCK if only a tier has it, up to the first that none has."""
        blocks = []
        for block_hash in hashes:
            block = self._pool.find(group, block_hash)
            if block == NO_BLOCK and not any((group, block_hash) in store for store in self._stores):
                break
            blocks.append(block)
        return blocks

    def load(self, slot: int, blocks: list[KeyedBlock]) -> None:
        self._loads.append(LoadJob(slot, blocks))

    def note_used(self, keys: Iterable[BlockKey]) -> None:
        self._backlog.extend(keys)

    def take_jobs(self) -> list[LoadJob | StoreJob]:
        """Returns the new loads, and a store if none is running. `finish_store` must follow that."""
        loads, self._loads = self._loads, []
        if self._is_storing or not self._backlog:
            return [*loads]
        used: list[BlockKey] = []
        blocks: dict[BlockKey, int] = {}
        # Holding an idle block takes it from the requests, so they are left half of those that are free.
        spare, pool = max(1, self._pool.num_free // 2), self._pool
        while self._backlog and spare and len(blocks) < MAX_STORE_BLOCKS:
            used.append(key := self._backlog.popleft())
            if not all(key in store for store in self._stores) and (block := pool.find(*key)) != NO_BLOCK:
                blocks[key] = block
                spare -= pool.is_idle(block)
        pool.hold(BORROWER, list(reversed(blocks.values())))
        self._is_storing = True
        return [*loads, StoreJob([KeyedBlock(*each) for each in blocks.items()], used)]

    def finish_store(self) -> None:
        self._pool.take_back(BORROWER)
        self._is_storing = False
