"""The body of /cluster: each model's routing table, with the load that its replicas report at this moment."""

import asyncio
from typing import Any

from ray.exceptions import RayError

from shardline.cluster.control.table import ReplicaEntry
from shardline.cluster.gateway.model import RoutedModel
from shardline.workers.requests import Load

ANSWER_SECONDS = 2.0
NO_LOAD = Load(running=0, waiting=0, blocks_in_use=0, prompt_tokens=0, cached_prompt_tokens=0, preemptions=0)


async def describe_model(model: RoutedModel) -> dict[str, Any]:
    return {
        "name": model.name,
        "max_seq_len": model.max_seq_len,
        "precheck": None,
        "transfers": {"completed": 0, "failed": 0},
        "replicas": await asyncio.gather(*map(_describe_replica, model.replicas)),
    }


async def _describe_replica(entry: ReplicaEntry) -> dict[str, Any]:
    state: str = entry.state
    load = NO_LOAD
    if entry.leader:
        try:
            load = await asyncio.wait_for(entry.leader.load.remote(), ANSWER_SECONDS)
        except (RayError, TimeoutError):
            state = "unreachable"
    return {
        "name": entry.plan.name,
        "role": entry.plan.role,
        "state": state,
        "backend": entry.report.backend if entry.report else None,
        "running": load.running,
        "waiting": load.waiting,
        "kv_blocks": {"total": entry.report.num_blocks if entry.report else 0, "in_use": load.blocks_in_use},
        "restarts": entry.restarts,
        "last_error": str(entry.error) if entry.error else None,
        "ranks": [
            {"pid": rank.pid, "node": rank.address, "gpu": rank.gpu, "tp_rank": at.tp_rank, "pp_rank": at.pp_rank}
            for rank, at in zip(entry.ranks, entry.plan.settings.layout.ranks(), strict=False)
        ],
    }
