"""Runs the loads and stores that the cache manager asks for on all ranks of a replica."""

from collections.abc import Callable
from functools import partial

from shardline.workers.distributed.rank_jobs import JobLeader
from shardline.workers.kv_cache.offload import LoadJob, OffloadQueue
from shardline.workers.kv_cache.prefix import BlockKey
from shardline.workers.kv_offload.worker import DiscardJob, OffloadJob


def start_offload_jobs(
    owner: int, queue: OffloadQueue, ranks: JobLeader, finish_load: Callable[[int, bool], None]
) -> None:
    """Starts an owner's jobs that are due. `finish_load` is given each load's slot, and whether all of it arrived."""

    def on_loaded(slot: int, missing_by_rank: list[list[BlockKey]]) -> None:
        if missing := [key for keys in missing_by_rank for key in keys]:
            ranks.start(OffloadJob(owner, DiscardJob(missing)), lambda _: finish_load(slot, False))
        else:
            finish_load(slot, True)

    for job in queue.take_jobs():
        finish = partial(on_loaded, job.slot) if isinstance(job, LoadJob) else lambda _: queue.finish_store()
        ranks.start(OffloadJob(owner, job), finish)
