"""Places replicas on Ray nodes that claim to have 4, 2 and 2 GPUs, and writes what happened to a JSON file.

A program of its own, because Ray reads the settings that keep it on loopback as it is imported.
"""

import asyncio
import json
import sys
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from shardline.cluster.control import placement
from shardline.cluster.control.plan import NAMESPACE, plan_replicas
from shardline.cluster.control.replica import Replica
from shardline.cluster.topology.pool import Pool
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.errors import InputError


def plans(name, **pool):
    return plan_replicas(ModelSpec(name=name, checkpoint="unused", workers=Pool(**pool)), "cuda")


def place(plan):
    replica = Replica(plan)
    asyncio.run(replica.place())
    asyncio.run(replica.check())  # As its controller would.
    return [{"node": rank.node_id, "gpu": rank.gpu, "pid": rank.pid} for rank in replica.ranks]


def refusal(asked):
    try:
        placement.reserve_all(asked)
    except InputError as error:
        return str(error)


def free_gpus_reach(count):
    deadline = time.monotonic() + 90
    while (free := ray.available_resources().get("GPU", 0)) != count and time.monotonic() < deadline:
        time.sleep(0.1)
    return free == count


def observe():
    seen = {"too_wide": refusal(plans("wide", tp=5)), "too_many": refusal(plans("many", tp=3, replicas=2))}
    [staged], [shared], [wide] = (
        plans("staged", tp=2, pp=2),
        plans("shared", tp=3, gpus_per_rank=0.5),
        plans("wide", tp=4),
    )
    placement.reserve_all([staged, wide])
    seen["staged"], seen["adopted"] = place(staged), place(staged)
    assert free_gpus_reach(0)
    [next_wide], [elsewhere] = plans("wide", tp=3), plans("wide", node_labels={"zone": "absent"})
    seen["blockers"] = [
        [each.model for each in placement.blockers(next_wide, old)] for old in ([wide, staged], [staged])
    ]
    seen["unlabelled"] = refusal([elsewhere])
    placement.WAIT_SECONDS = 2
    seen["busy"] = refusal([shared])
    placement.WAIT_SECONDS = 30
    placement.release("wide")
    seen["shared"] = place(shared)
    # No Serve application owns these shards.
    seen["orphans_ended"] = free_gpus_reach(8)
    return seen


if __name__ == "__main__":
    cluster = Cluster()
    try:
        for num_gpus in (4, 2, 2):
            cluster.add_node(num_cpus=0, num_gpus=num_gpus, include_dashboard=False, object_store_memory=100 << 20)
        ray.init(cluster.address, namespace=NAMESPACE)
        Path(sys.argv[1]).write_text(json.dumps(observe()))
    finally:
        ray.shutdown()
        cluster.shutdown()
