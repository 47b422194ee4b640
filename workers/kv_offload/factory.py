"""Opens the tiers that a replica's settings ask for."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from hashlib import blake2b
from pathlib import Path
from typing import Any

import psutil

import shardline.models
import shardline.workers
from shardline.models.arrays import cdiv
from shardline.models.errors import InputError
from shardline.models.families.registry import find_plugin, package_of
from shardline.models.sharding import ModelShard
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.layout import BlockLayout
from shardline.workers.kv_offload.folders import FINGERPRINT_BYTES, delete_abandoned, own_folder
from shardline.workers.kv_offload.stores import BlockStore, DiskStore, HostStore, MirrorStore
from shardline.workers.kv_offload.worker import OffloadWorker, Stores
from shardline.workers.kv_transfer.transceiver import Transceiver
from shardline.workers.settings import ReplicaSettings

DISK_BUFFER_BYTES = 64 << 20


def open_offload(
    settings: ReplicaSettings, transceiver: Transceiver, group: MpiGroup, nodes: Sequence[str], owner: ExitStack
) -> OffloadWorker | None:
    """Returns this rank's worker, if the replica has a tier. Collective. `owner` closes what this opens."""
    if not settings.offloads_kv or not settings.loads_weights:
        return None
    pool = transceiver.pool
    shards = [ModelShard.of(pool.shard.config, each) for each in settings.layout.ranks()]
    block_bytes = [BlockLayout(shard, pool.block_size, pool.kv_dtype).block_bytes for shard in shards]
    stores: list[BlockStore[Any]] = []
    if settings.host_cache_bytes:
        capacity = _capacity("kv_cache.host_gb", settings.host_cache_bytes, sum(block_bytes))
        here = (size for size, node in zip(block_bytes, nodes, strict=True) if node == nodes[group.mapping.rank])
        # Pinned memory is taken at once, so every rank must have looked at what is free before any takes its share.
        _check_host_memory(capacity * sum(here), group.gather(psutil.virtual_memory().available)[group.mapping.rank])
        stores.append(HostStore(pool.host_memory(capacity)))
    if settings.disk_cache_path:
        capacity = _capacity("kv_cache.disk.gb", settings.disk_cache_bytes, sum(block_bytes))
        fingerprint = _fingerprint(
            settings, pool.shard.config.architecture, group.gather(transceiver.fingerprint().terms)
        )
        try:
            folder = own_folder(path := Path(settings.disk_cache_path), fingerprint, group, owner)
        except OSError as error:
            raise InputError(f"kv_cache.disk.path cannot be used: {error}. Name a folder that is writable.") from None
        threading.Thread(target=delete_abandoned, args=[path], name="kv-cleanup", daemon=True).start()
        buffers = pool.host_memory(2 * cdiv(DISK_BUFFER_BYTES, max(block_bytes)))
        disk = DiskStore(capacity, folder, fingerprint + group.mapping.rank.to_bytes(2), buffers)
        stores.append(owner.enter_context(closing(disk)))
    worker = OffloadWorker(pool, _with_mirrors(stores, group))
    owner.callback(worker.close)
    return worker


def _with_mirrors(stores: Stores, group: MpiGroup) -> list[Stores]:
    """Returns the stores of each owner. The mirrors begin with the entries that the others found on their disks."""
    own = group.mapping.owner
    if own.count == 1:
        return [stores]
    found = group.gather([(store.capacity, store.list_keys()) for store in stores])
    return [
        stores if index == own.index else [MirrorStore(*each) for each in found[index]] for index in range(own.count)
    ]


def _capacity(key: str, num_bytes: int, block_bytes: int) -> int:
    if num_bytes < block_bytes:
        raise InputError(f"{key} is less than one block of KV, which takes {block_bytes:,} bytes. Raise it.")
    return num_bytes // block_bytes


def _check_host_memory(num_bytes: int, available: int) -> None:
    if num_bytes > available:
        raise InputError(
            f"This node's share of kv_cache.host_gb is {num_bytes / 1e9:.1f} GB, "
            f"and it has {available / 1e9:.1f} GB free. Lower it."
        )


def _fingerprint(settings: ReplicaSettings, architecture: str, terms_by_rank: list[Mapping[str, object]]) -> bytes:
    """Returns a digest of all that decides a block's bytes. A stage's KV depends on the weights of those before it.

    The context decides which factors LongRoPE takes, and an upgrade may correct a computation.
    """
    own = settings.device, settings.layout, settings.quantization, settings.random_weights, settings.max_seq_len
    code = _source_digest(), (plugin := find_plugin(architecture)) and package_of(plugin)
    facts = own, code, [sorted(terms.items()) for terms in terms_by_rank]
    return blake2b(repr(facts).encode(), digest_size=FINGERPRINT_BYTES).digest()


def _source_digest() -> bytes:
    """Returns a digest of the code that computes KV. Installs from git share a version number, so that would not do."""
    digest = blake2b()
    for package in (shardline.models, shardline.workers):
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.digest()
