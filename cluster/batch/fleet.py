"""Starts a topology's replicas on the connected Ray cluster, and routes to them as a gateway would."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from ray import serve

from shardline.cluster.control.placement import reserve_all
from shardline.cluster.control.plan import plan_replicas
from shardline.cluster.control.replica import start_ahead
from shardline.cluster.control.table import RoutingTable
from shardline.cluster.gateway.following import follow_controller
from shardline.cluster.gateway.model import RoutedModel
from shardline.cluster.launch.deployments import controller_targets
from shardline.cluster.launch.readiness import has_started
from shardline.cluster.topology.spec import Limits, Topology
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
        try:
            serve.run_many(controller_targets(topology, plans, {}))
        except RuntimeError as error:
            raise ShardlineError(f"A model's controller did not start: {error}") from None
        self.models = {
            spec.name: RoutedModel(spec, open_checkpoint(spec.checkpoint, spec.revision), Limits().waiting_requests)
            for spec in topology.models
        }
        self._followers: list[asyncio.Task[None]] = []

    async def follow(self, say: Callable[[str], None]) -> None:
        """Returns once every replica is ready, and goes on following. One that fails before then fails the start."""
        self._followers = [asyncio.create_task(follow_controller(model)) for model in self.models.values()]
        told: set[str] = set()
        while sum(map(_is_ready, self.models.values())) < len(self.models):
            for entry in (entry for model in self.models.values() for entry in model.replicas):
                if (line := f"{entry.plan.model} ({entry.plan.name}): {entry.progress}") not in told:
                    told.add(line)
                    say(line)
            for follower in self._followers:
                if follower.done():
                    follower.result()
            await asyncio.sleep(0.1)


def _is_ready(model: RoutedModel) -> bool:
    return has_started(model.name, RoutingTable("", model.replicas, model.pairs)) and model.is_healthy
