"""Starts a topology's replicas on the connected Ray cluster, and routes to them as a gateway would."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from ray import serve

from shardline.cluster.control.controller import Controller
from shardline.cluster.control.placement import reserve_all
from shardline.cluster.control.plan import application_name, plan_replicas
from shardline.cluster.control.replica import start_ahead
from shardline.cluster.control.table import RoutingTable
from shardline.cluster.gateway.deployment import _follow_controller
from shardline.cluster.gateway.model import RoutedModel
from shardline.cluster.topology.spec import Topology
from shardline.models.errors import ShardlineError
from shardline.models.hub import open_checkpoint
from shardline.workers.settings import Device


class Fleet:
    def __init__(self, topology: Topology, devices: Mapping[str, Device]) -> None:
        plans = {spec.name: plan_replicas(spec, devices[spec.name]) for spec in topology.models}
        every_plan = [plan for model_plans in plans.values() for plan in model_plans]
        reserve_all(every_plan)
        start_ahead(every_plan)
        logging.getLogger("ray.serve").disabled = True
        serve.start(proxy_location="Disabled")
        controller = serve.deployment(Controller, ray_actor_options={"num_cpus": 0}, health_check_period_s=2.0)
        targets = [
            serve.RunTarget(
                controller.bind(spec.name, plans[spec.name], spec.transfer),
                application_name(spec.name),
                route_prefix=None,
            )
            for spec in topology.models
        ]
        try:
            serve.run_many(targets)
        except RuntimeError as error:
            raise ShardlineError(f"A model's controller did not start: {error}") from None
        self.models = {
            spec.name: RoutedModel(spec, open_checkpoint(spec.checkpoint, spec.revision), num_gateways=1)
            for spec in topology.models
        }
        self._followers: list[asyncio.Task[None]] = []

    async def follow(self, say: Callable[[str], None]) -> None:
        """Returns once every replica is ready, and goes on following. One that fails before then fails the start."""
        self._followers = [asyncio.create_task(_follow_controller(model)) for model in self.models.values()]
        told: set[str] = set()
        while not all(map(_is_ready, self.models.values())):
            for entry in (entry for model in self.models.values() for entry in model.replicas):
                if entry.error:
                    raise entry.error
                if (line := f"{entry.plan.model} ({entry.plan.name}): {entry.progress}") not in told:
                    told.add(line)
                    say(line)
            for follower in self._followers:
                if follower.done():
                    follower.result()
            await asyncio.sleep(0.1)


def _is_ready(model: RoutedModel) -> bool:
    """Raises if a path between prefill and decode has failed its precheck."""
    if failed := [str(report) for report in model.pairs if report.verdict != "PASS"]:
        raise ShardlineError("\n".join([f"The precheck of {model.name} failed.", *failed]))
    has_all_pairs = RoutingTable("", model.replicas, model.pairs).has_all_pairs
    return model.is_healthy and has_all_pairs and all(entry.state == "ready" for entry in model.replicas)
