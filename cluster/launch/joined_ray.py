"""A Ray cluster that somebody else runs. Unless it detaches, the command leaves it as it found it."""

import io
import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from urllib.parse import urlsplit

import ray
from ray import serve
from ray._private.services import canonicalize_bootstrap_address
from ray.exceptions import ActorDiedError, AuthenticationError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from shardline.cluster.control import placement
from shardline.cluster.control.plan import GATEWAY_APPLICATION, MODEL_APPLICATION_PREFIX, NAMESPACE, application_name
from shardline.cluster.launch.deployments import drain_gateways
from shardline.cluster.launch.endpoint import Endpoint
from shardline.cluster.launch.signals import ignore_stop_signals, raise_on_stop_signals
from shardline.cluster.topology.spec import ModelSpec, Topology
from shardline.models.errors import InputError
from shardline.workers.settings import Device

CONNECT_SECONDS = 10.0
HEAD = "node:__internal_head__"
"""A resource that only the head node has."""


@contextmanager
def joined_ray(address: str, topology: Topology, endpoint: Endpoint, detach: bool) -> Iterator[None]:
    """What was deployed stays only if the block ends by itself, as that of a detached start does."""
    with connect(address):
        if detach:
            _check_on_head()
        serve_was_running = _check_serve(endpoint)
        try:
            yield
        except BaseException:
            names = [GATEWAY_APPLICATION, *(application_name(model.name) for model in topology.models)]
            _remove(names, keep_serve=serve_was_running)
            raise


def take_down(address: str) -> list[str]:
    """Returns the names of the Serve applications that it removed."""
    with connect(address):
        names = [
            name
            for name in serve.status().applications
            if name == GATEWAY_APPLICATION or name.startswith(MODEL_APPLICATION_PREFIX)
        ]
        if names:
            _remove(names, keep_serve=False)
        return sorted(names)


@contextmanager
def connect(address: str) -> Iterator[None]:
    _connect(address)
    raise_on_stop_signals()
    try:
        yield
    finally:
        with _silence():
            ray.shutdown()


def cluster_devices(topology: Topology) -> dict[str, Device]:
    return {model.name: cluster_device(model) for model in topology.models}


def cluster_device(model: ModelSpec) -> Device:
    if model.device != "auto":
        return model.device
    return "cuda" if ray.cluster_resources().get("GPU") else "cpu"


@contextmanager
def _silence() -> Iterator[None]:
    """Ray reports the end of Serve's controller as a failure of every call that was waiting on it."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def _remove(applications: Sequence[str], keep_serve: bool) -> None:
    """The gateways go first, while their requests have replicas. The controllers go before their shards, which they
    would rebuild."""
    ignore_stop_signals()
    with _silence():
        with suppress(ActorDiedError, RayServeException):  # Another command has shut Serve down meanwhile.
            if client := _get_global_client(raise_if_no_controller_running=False):
                drain_gateways()
                client.delete_apps(list(applications))
                if not keep_serve and not serve.status().applications:
                    serve.shutdown()
        for application in applications:
            placement.release_application(application)


def _check_on_head() -> None:
    here = ray.get_runtime_context().get_node_id()
    [head] = [node for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"]]
    if head["NodeID"] != here:
        raise InputError(f"--detach puts the gateways on the head node. Run it there, on {head['NodeManagerAddress']}.")


def _connect(address: str) -> None:
    if "://" in address or address == "local":
        raise InputError(f"--address: '{address}' is not supported. On a node of the cluster, give HOST:PORT or auto.")
    try:
        # Ray itself would go on trying a dead address for many minutes.
        head = urlsplit(f"//{canonicalize_bootstrap_address(address)}")
        socket.create_connection((head.hostname, head.port or 0), CONNECT_SECONDS).close()
        ray.init(address, namespace=NAMESPACE, logging_level=logging.ERROR, log_to_driver=False)
    except AuthenticationError as error:
        raise InputError(f"The Ray cluster at {address} did not let this command in: {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster could be joined at {address}: {error}\n"
            "Run this on one of its nodes, or leave --address out to start a private cluster."
        ) from None


def _check_serve(endpoint: Endpoint) -> bool:
    """Whether Serve is running already. Its proxies then keep their host and port, and its routes their owners."""
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        endpoint.check_free()
        return False
    for name, application in client.get_serve_details()["applications"].items():
        if application["route_prefix"] == "/":
            raise InputError(
                f"The Serve application '{name}' already answers at / on this cluster. "
                "Remove Shardline's applications with `shardline down`, or every one with `serve shutdown`."
            )
    host, port = client.http_config.host, client.http_config.port
    if not serve.status().proxies:
        raise InputError("Serve runs on this cluster with no HTTP proxy. Shut it down, or use another cluster.")
    if Endpoint.resolve(host, port) != endpoint:
        raise InputError(f"Serve already listens on this cluster. Use its address: --host {host} --port {port}.")
    return True
