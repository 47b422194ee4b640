"""Moves one rank's share of blocks between its pool and its tiers, on threads beside the steps."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from shardline.workers.kv_cache.offload import LoadJob, StoreJob
from shardline.workers.kv_cache.prefix import BlockKey
from shardline.workers.kv_offload.stores import BlockStore
from shardline.workers.kv_transfer.transport import KvPool


@dataclass(frozen=True)
class DiscardJob:
    """Entries that some rank could not load, and that are therefore of no use on any."""

    keys: Sequence[BlockKey]


class OffloadWorker:
    """Loads and stores each have a thread, so that a request never waits for a slow disk to be written."""

    def __init__(self, pool: KvPool, stores: Sequence[BlockStore[Any]]) -> None:
        """The stores come fastest first."""
        self.stores = stores
        self._loader, self._storer = ThreadPoolExecutor(1, "kv-load"), ThreadPoolExecutor(1, "kv-store")
        self._load_copier, self._store_copier = pool.host_copier(), pool.host_copier()

    def load(self, job: LoadJob) -> Future[list[BlockKey]]:
        """Returns the keys that could not be loaded, once the job's blocks are no longer written."""
        return self._loader.submit(self._load, job)

    def store(self, job: StoreJob) -> Future[None]:
        return self._storer.submit(self._store, job)

    def discard(self, job: DiscardJob) -> Future[None]:
        return self._loader.submit(self._discard, job.keys)

    def close(self) -> None:
        for thread, copier in (self._loader, self._load_copier), (self._storer, self._store_copier):
            thread.shutdown(cancel_futures=True)
            copier.close()

    def _load(self, job: LoadJob) -> list[BlockKey]:
        missing = job.blocks
        for store in self.stores:
            loaded = store.load(missing, self._load_copier)
            missing = [each for each in missing if each.key not in loaded]
        return [each.key for each in missing]

    def _store(self, job: StoreJob) -> None:
        self._touch(job.used)  # First, so that the new entries do not evict these.
        for store in self.stores:
            store.save(job.blocks, self._store_copier)
        self._touch(job.used)

    def _discard(self, keys: Sequence[BlockKey]) -> None:
        for store in self.stores:
            for key in keys:
                store.discard(key)

    def _touch(self, keys: Sequence[BlockKey]) -> None:
        for store in self.stores:
            for key in keys:
                store.touch(key)
