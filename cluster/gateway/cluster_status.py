"""The body of /cluster: each model's routing table, with the load that its replicas report at this moment."""

import asyncio
from dataclasses import asdict
from typing import Any

from ray.exceptions import RayError

from shardline.cluster.control.state_store import Rollout
from shardline.cluster.control.table import ReplicaEntry
from shardline.cluster.gateway.versions import Unopened, VersionedModel
from shardline.cluster.precheck.report import overall
from shardline.workers.requests import EngineStats

ANSWER_SECONDS = 2.0


async def describe_model(model: VersionedModel) -> dict[str, Any]:
    table, served = model.table, model.served()[model.name]
    loads = await asyncio.gather(*map(_ask_load, table.replicas))
    precheck = None
    if any(entry.plan.role == "decode" for entry in table.replicas):
        verdict = overall(table.pairs) if table.pairs else "PENDING"
        precheck = {"verdict": verdict, "pairs": [asdict(report) for report in table.pairs]}
    return {
        "name": model.name,
        "error": model.error,
        "task": None if isinstance(served, Unopened) else served.checkpoint.config.served_task,
        "takes_images": not isinstance(served, Unopened) and served.checkpoint.vision is not None,
        "max_seq_len": served.max_seq_len,
        "rollout": _describe_rollout(table.rollout) if table.rollout else None,
        "pools": [
            {"role": role, "min": pool.min_replicas, "max": pool.max_replicas}
            for role, pool in (table.rollout.target.spec.pools() if table.rollout else {}).items()
        ],
        "precheck": precheck,
        "transfers": {
            "completed": sum(load.transfers_completed for load in loads if load),
            "failed": sum(load.transfers_failed for load in loads if load),
        },
        "replicas": [_describe_replica(entry, load) for entry, load in zip(table.replicas, loads, strict=True)],
    }


def _describe_rollout(rollout: Rollout) -> dict[str, Any]:
    """Describe a rollout. After a rollback, the version and checkpoint are those that it went back to."""
    target = rollout.target
    return {
        "state": rollout.state,
        "version": target.version,
        "checkpoint": target.spec.checkpoint,
        "revision": target.spec.revision,
        "error": rollout.error,
    }


async def _ask_load(entry: ReplicaEntry) -> EngineStats | None:
    """Return the replica's load, or None if it should answer and does not."""
    try:
        return await asyncio.wait_for(entry.leader.load.remote(), ANSWER_SECONDS) if entry.leader else EngineStats()
    except (RayError, TimeoutError):
        return None


def _describe_replica(entry: ReplicaEntry, answer: EngineStats | None) -> dict[str, Any]:
    load = answer or EngineStats()
    return {
        "name": entry.plan.name,
        "role": entry.plan.role,
        "version": entry.plan.version,
        "state": "draining" if entry.is_draining else entry.state if answer else "unreachable",
        "backend": entry.report.backend if entry.report else None,
        "running": load.running,
        "waiting": load.waiting,
        "kv_blocks": {"total": entry.report.num_blocks if entry.report else 0, "in_use": load.blocks_in_use},
        "prompt_tokens": {"cached": load.cached_prompt_tokens, "computed": load.computed_prompt_tokens},
        "restarts": entry.restarts,
        "last_error": str(entry.error) if entry.error else None,
        "ranks": [
            {"pid": rank.pid, "node": rank.address, "gpu": rank.gpu, "tp_rank": at.tp_rank, "pp_rank": at.pp_rank}
            for rank, at in zip(entry.ranks, entry.plan.settings.layout.ranks(), strict=False)
        ],
    }
