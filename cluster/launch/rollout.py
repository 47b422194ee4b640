"""Deploys a topology on the connected Ray cluster, and follows it for the person at the terminal."""

import http.client
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from shardline.cluster.control.plan import GATEWAY_APPLICATION, ReplicaPlan, application_name
from shardline.cluster.control.table import ReplicaEntry, RoutingTable
from shardline.cluster.gateway.deployment import Gateway
from shardline.cluster.launch import console
from shardline.cluster.launch.deployments import controller_targets, deployment, drain_gateways
from shardline.cluster.launch.endpoint import Endpoint
from shardline.cluster.launch.joined_ray import HEAD
from shardline.cluster.launch.readiness import has_started
from shardline.cluster.launch.signals import note_first_sigterm
from shardline.cluster.topology.spec import Topology
from shardline.models.errors import ShardlineError
from shardline.workers.shard import is_gone

ANSWER_SECONDS = 60.0
"""How long the gateways may take to answer once everything has started."""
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

    def start(self, behind_proxy: bool, on_head: bool) -> None:
        """A replica that fails before all are ready fails the command. Later, its controller rebuilds it."""
        logging.getLogger("ray.serve").disabled = True
        self._deploy(behind_proxy, on_head)
        while not self._has_started():
            time.sleep(0.2)
        self._wait_for_answer()
        console.announce(self._topology, self._tables, self._endpoint, has_key=self._api_key is not None)

    def follow(self) -> NoReturn:
        is_terminated = note_first_sigterm()
        while not is_terminated():
            time.sleep(1.0)
            for entry in self._refresh():
                self._news.of_recovery(entry)
            for model, table in self._tables.items():
                self._news.of_pairs(model, table.pairs)
        console.say(f"Finishing the requests in flight, for up to {self._topology.limits.drain_s:g} s")
        drain_gateways()
        raise KeyboardInterrupt

    def _deploy(self, behind_proxy: bool, on_head: bool) -> None:
        serve.start(
            proxy_location="EveryNode" if behind_proxy else "Disabled",
            http_options={"host": self._endpoint.address, "port": self._endpoint.port},
        )
        # This node has the checkpoint folders as the user named them, and is where the URL leads. What outlives the
        # command asks for the head instead of for this node's id, which changes when the head is restarted.
        here = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
        place = {"resources": {HEAD: 0.001}} if on_head else here
        options = {**place, "runtime_env": NO_DRAINING_PERIOD if behind_proxy else {}}
        targets = controller_targets(self._topology, self._plans, options)
        count, drain_seconds = self._topology.gateways, self._topology.limits.drain_s
        gateway = deployment(serve.ingress()(Gateway), "Gateway", options, count, drain_seconds)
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
        started = [has_started(model, table) for model, table in self._tables.items()]
        for entry in entries:
            self._news.of_start(entry)
        return GATEWAY_APPLICATION in running and started.count(True) == len(self._plans)

    def _refresh(self) -> list[ReplicaEntry]:
        """A model whose controller is being replaced keeps its last table."""
        for model, controller in self._controllers.items():
            response = controller.table.remote()
            try:
                self._tables[model] = response.result(timeout_s=5.0)
            except (RayError, RayServeException, TimeoutError):
                if is_gone(GATEWAY_APPLICATION):
                    raise ShardlineError("The server was removed from the cluster, as by `shardline down`.") from None
                with suppress(RayServeException):  # A request that Serve refused raises that again.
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
