"""The life of `shardline serve`: check, get a cluster, deploy, announce, and report until interrupted.

Modules that import Ray are imported late, for the sake of `private_ray`, and Serve last, while the ranks load.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from shardline.cluster.control.plan import plan_replicas
from shardline.cluster.launch import console, preflight
from shardline.cluster.launch.endpoint import Endpoint
from shardline.cluster.launch.private_ray import private_ray
from shardline.cluster.topology.pinning import pin_topology
from shardline.cluster.topology.spec import Topology
from shardline.workers.settings import Device


def run_server(topology: Topology, endpoint: Endpoint, api_key: str | None, address: str | None, detach: bool) -> None:
    preflight.check_access(endpoint, api_key)
    topology = pin_topology(topology)
    preflight.check_models(topology)
    preflight.raise_open_file_limit()
    cluster = _private(topology, endpoint) if address is None else _joined(topology, endpoint, address, detach)
    with cluster as devices:
        from shardline.cluster.control.placement import reserve_all
        from shardline.cluster.control.replica import start_ahead

        plans = {model.name: plan_replicas(model, devices[model.name]) for model in topology.models}
        every_plan = [plan for model_plans in plans.values() for plan in model_plans]
        reserve_all(every_plan)
        console.say("Starting the ranks and the gateway")
        start_ahead(every_plan)

        from shardline.cluster.launch.rollout import Rollout

        rollout = Rollout(topology, plans, endpoint, api_key)
        rollout.start(behind_proxy=address is not None, on_head=detach)
        if not detach:
            rollout.follow()
        console.say(f"It goes on serving. To remove it: shardline down --address {address}")


@contextmanager
def _private(topology: Topology, endpoint: Endpoint) -> Iterator[dict[str, Device]]:
    """Yields each model's device."""
    devices = preflight.check_this_machine(topology)
    endpoint.check_free()
    console.say("Starting Ray")
    with endpoint.shared_socket(), private_ray(devices.values()):
        yield devices


@contextmanager
def _joined(topology: Topology, endpoint: Endpoint, address: str, detach: bool) -> Iterator[dict[str, Device]]:
    from shardline.cluster.launch.joined_ray import cluster_devices, joined_ray

    console.say(f"Joining the Ray cluster at {address}")
    with joined_ray(address, topology, endpoint, detach):
        yield cluster_devices(topology)
