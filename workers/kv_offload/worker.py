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


@dataclass(frozen=True)
class OffloadJob:
    owner: int
    """The index of the owner whose pool and tiers it concerns."""
    work: LoadJob | StoreJob | DiscardJob


Stores = Sequence[BlockStore[Any]]
"""One owner's tiers, fastest first."""


class OffloadWorker:
    """Loads and stores each have a thread, so that a request never waits for a slow disk to be written."""

    def __init__(self, pool: KvPool, stores: Sequence[Stores]) -> None:
        """There are stores for each owner. Those of the others are mirrors."""
        self.stores = stores
        self._loader, self._storer = ThreadPoolExecutor(1, "kv-load"), ThreadPoolExecutor(1, "kv-store")
        self._load_copier, self._store_copier = pool.host_copier(), pool.host_copier()

    def start(self, job: OffloadJob) -> Future[Any]:
        """A load gives the keys that could not be loaded, once its blocks are no longer written."""
        stores = self.stores[job.owner]
        match job.work:
            case LoadJob() as load:
                return self._loader.submit(self._load, stores, load)
            case StoreJob() as store:
                return self._storer.submit(self._store, stores, store)
            case DiscardJob(keys):
                return self._loader.submit(_discard, stores, keys)

    def close(self) -> None:
        for thread, copier in (self._loader, self._load_copier), (self._storer, self._store_copier):
            thread.shutdown(cancel_futures=True)
            copier.close()

    def _load(self, stores: Stores, job: LoadJob) -> list[BlockKey]:
        missing = job.blocks
        for store in stores:
            loaded = store.load(missing, self._load_copier)
            missing = [each for each in missing if each.key not in loaded]
        return [each.key for each in missing]

    def _store(self, stores: Stores, job: StoreJob) -> None:
        _touch(stores, job.used)  # First, so that the new entries do not evict these.
        for store in stores:
            store.save(job.blocks, self._store_copier)
        _touch(stores, job.used)


def _discard(stores: Stores, keys: Sequence[BlockKey]) -> None:
    for store in stores:
        for key in keys:
            store.discard(key)


def _touch(stores: Stores, keys: Sequence[BlockKey]) -> None:
    for store in stores:
        for key in keys:
            store.touch(key)
