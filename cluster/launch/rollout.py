"""Deploys a topology on the connected Ray cluster, and follows it for the person at the terminal."""

import http.client
import logging
import time
from collections.abc import Mapping
from typing import Any, NoReturn
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from shardline.cluster.control.controller import Controller
from shardline.cluster.control.plan import GATEWAY_APPLICATION, ReplicaPlan, application_name
from shardline.cluster.control.table import ReplicaEntry, RoutingTable
from shardline.cluster.gateway.deployment import Gateway
from shardline.cluster.launch import console
from shardline.cluster.launch.endpoint import Endpoint
from shardline.cluster.topology.spec import Topology
from shardline.models.errors import ShardlineError

ANSWER_SECONDS = 60.0
"""How long the gateways may take to answer once everything has started."""
UNLIMITED = 1_000_000
"""For Serve's cap on a deployment's requests. The gateway sets its own limits, and answers 429."""
NO_DRAINING_PERIOD = {"env_vars": {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0"}}
"""Behind HAProxy, Serve would keep each replica for 30 s after Ctrl-C."""


class Rollout:
    def __init__(
        self, topology: Topology, plans: Mapping[str, tuple[ReplicaPlan, ...]], endpoint: Endpoint, api_key: str | None
    ) -> None:
        self._topology = topology
        self._plans = plans
        self._endpoint = endpoint
        self._api_key = api_key
        self._controllers: dict[str, DeploymentHandle[Any]] = {}
        self._tables: dict[str, RoutingTable] = {}
        self._news = console.News()

    def run(self, behind_proxy: bool) -> NoReturn:
        """A replica that fails before all are ready fails the command. Later, its controller rebuilds it."""
        logging.getLogger("ray.serve").disabled = True
        self._deploy(behind_proxy)
        while not self._has_started():
            time.sleep(0.2)
        self._wait_for_answer()
        console.announce(self._topology, self._tables, self._endpoint, has_key=self._api_key is not None)
        while True:
            time.sleep(1.0)
            for entry in self._refresh():
                self._news.of_recovery(entry)
            for model, table in self._tables.items():
                self._news.of_pairs(model, table.pairs)

    def _deploy(self, behind_proxy: bool) -> None:
        serve.start(
            proxy_location="EveryNode" if behind_proxy else "Disabled",
            http_options={"host": self._endpoint.address, "port": self._endpoint.port},
        )
        common: dict[str, Any] = {
            # This node has the checkpoint folders as the user named them, and is where the URL leads.
            "ray_actor_options": {
                "num_cpus": 0,
                "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()},
                "runtime_env": NO_DRAINING_PERIOD if behind_proxy else {},
            },
            "max_ongoing_requests": UNLIMITED,
            "health_check_period_s": 2.0,
            "graceful_shutdown_wait_loop_s": 0.1,
            "graceful_shutdown_timeout_s": 1.0,
            "logging_config": {"enable_access_log": False},
        }
        controller = serve.deployment(Controller, **common)
        targets = [
            serve.RunTarget(
                controller.bind(model.name, self._plans[model.name], model.transfer),
                application_name(model.name),
                route_prefix=None,
            )
            for model in self._topology.models
        ]
        gateway = serve.deployment(serve.ingress()(Gateway), num_replicas=self._topology.gateways, **common)
        application = gateway.bind(self._topology, self._api_key, None if behind_proxy else self._endpoint)
        targets.append(serve.RunTarget(application, GATEWAY_APPLICATION, route_prefix="/" if behind_proxy else None))
        handles = serve.run_many(targets, wait_for_applications_running=False)
        self._controllers = dict(zip(self._plans, handles, strict=False))
        for handle in self._controllers.values():
            # Serve's throughput mode would have the handle use an event loop, and this thread has none.
            handle._init(_run_router_in_separate_loop=True)

    def _has_started(self) -> bool:
        applications = serve.status().applications
        running = set()
        for name in (GATEWAY_APPLICATION, *map(application_name, self._plans)):
            if applications[name].status == "DEPLOY_FAILED":
                causes = [deployment.message for deployment in applications[name].deployments.values()]
                raise ShardlineError("\n".join([f"The Serve application {name} did not start.", *causes]))
            if applications[name].status == "RUNNING":
                running.add(name)
        if not running >= set(map(application_name, self._plans)):
            return False
        entries = self._refresh()
        for entry in entries:
            if entry.error:
                raise entry.error
            self._news.of_start(entry)
        for model, table in self._tables.items():
            if failed := [str(report) for report in table.pairs if report.verdict != "PASS"]:
                raise ShardlineError("\n".join([f"The precheck of {model} failed, so it is not served.", *failed]))
            if not table.has_all_pairs:
                return False
        is_complete = GATEWAY_APPLICATION in running and len(self._tables) == len(self._plans)
        return is_complete and all(entry.state == "ready" for entry in entries)

    def _refresh(self) -> list[ReplicaEntry]:
        """A model whose controller is being replaced keeps its last table."""
        for model, controller in self._controllers.items():
            response = controller.table.remote()
            try:
                self._tables[model] = response.result(timeout_s=5.0)
            except (RayError, RayServeException, TimeoutError):
                response.cancel()  # type: ignore[no-untyped-call]
        return [entry for table in self._tables.values() for entry in table.replicas]

    def _wait_for_answer(self) -> None:
        deadline = time.monotonic() + ANSWER_SECONDS
        while not _is_healthy(self._endpoint):
            if time.monotonic() > deadline:
                raise ShardlineError(f"Everything has started, but {self._endpoint.url}/health does not answer 200.")
            time.sleep(0.1)


def _is_healthy(endpoint: Endpoint) -> bool:
    connection = http.client.HTTPConnection(urlsplit(endpoint.url).netloc, timeout=5.0)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
