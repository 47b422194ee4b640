"""How a controller judges a replica whose processes all answer."""

import asyncio
from types import SimpleNamespace

import pytest

from shardline.cluster.control.replica import Replica
from shardline.models.errors import ShardlineError
from shardline.workers.shard import ShardStatus
from tests.scripted_replicas import PLANS, REPORT


def test_slow_steps_are_borne_and_a_frozen_engine_is_not():
    stalls = iter([0.0, 299.0, 301.0])

    async def status():
        return ShardStatus("", REPORT, None, next(stalls))

    replica = Replica(PLANS[0])
    replica.shards = [SimpleNamespace(status=SimpleNamespace(remote=status))]
    with pytest.raises(ShardlineError, match="No step has finished for 301 s"):
        asyncio.run(replica.watch())
