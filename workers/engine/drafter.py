"""Gets a replica's drafter ready: its network, if that is not part of the model, and its side in the scheduler."""

from collections.abc import Callable

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.workers.backends.runner import Runner
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.scheduler.drafters import Drafter, DraftModel, Head, Lookup
from shardline.workers.settings import RankPlacement, ReplicaSettings
from shardline.workers.speculation.draft_model import DraftCheckpoint, draft_settings


def open_drafter(
    settings: ReplicaSettings,
    checkpoint: Checkpoint,
    runner: Runner,
    group: MpiGroup,
    placement: RankPlacement,
    progress: Callable[[str], None],
) -> Drafter | None:
    """Returns the drafter for rank 0's scheduler. It is collective, and comes before the model's cache is sized."""
    if (asked := settings.speculation) is None or not settings.loads_weights:
        return None
    if asked.method != "draft":
        return Head() if asked.head else Lookup()
    own, holder, size = draft_settings(settings, checkpoint), settings.layout.size - settings.layout.tp, None
    if group.mapping.rank == holder:
        size = runner.load_draft(DraftCheckpoint.open(own, checkpoint.config, placement, progress))
    size = group.gather(size)[holder]
    assert size is not None
    geometry = CacheGeometry.of(own.open_checkpoint().config, own)
    cache = KVCacheManager(geometry, size.num_blocks, own.num_slots, prefix_cache=False)
    return DraftModel(cache, size.max_seq_len, own.step_tokens)
