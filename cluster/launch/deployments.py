"""How controllers and gateways are declared to Serve, whoever deploys them."""

import time
from collections.abc import Mapping
from typing import Any

from ray import serve

from shardline.cluster.control.controller import Controller
from shardline.cluster.control.plan import GATEWAY_APPLICATION, ReplicaPlan, application_name
from shardline.cluster.topology.spec import Topology

UNLIMITED = 1_000_000
"""For Serve's cap on a deployment's requests. The gateway sets its own limits, and answers 429."""


def deployment(
    actor: type, name: str, actor_options: Mapping[str, Any], num_replicas: int = 1, drain_seconds: float = 1.0
) -> serve.Deployment:
    declared: serve.Deployment = serve.deployment(
        actor,
        name=name,
        num_replicas=num_replicas,
        ray_actor_options={"num_cpus": 0, **actor_options},
        max_ongoing_requests=UNLIMITED,
        health_check_period_s=2.0,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=drain_seconds,
        logging_config={"enable_access_log": False},
    )
    return declared


def drain_gateways() -> None:
    """Returns once they are gone: when their requests have finished, or their time for that is up."""
    serve.delete(GATEWAY_APPLICATION, _blocking=False)  # It would wait for a minute at most.
    while GATEWAY_APPLICATION in serve.status().applications:
        time.sleep(0.1)


def controller_targets(
    topology: Topology, plans: Mapping[str, tuple[ReplicaPlan, ...]], actor_options: Mapping[str, Any]
) -> list[serve.RunTarget]:
    """One application for each model, in the topology's order."""
    controller = deployment(Controller, "Controller", actor_options)
    return [
        serve.RunTarget(
            controller.bind(model.name, plans[model.name], model.transfer),
            application_name(model.name),
            route_prefix=None,
        )
        for model in topology.models
    ]
