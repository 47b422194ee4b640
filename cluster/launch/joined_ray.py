"""A Ray cluster that somebody else runs. The command leaves it as it found it."""

import io
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from urllib.parse import urlsplit

import ray
from ray import serve
from ray._private.services import canonicalize_bootstrap_address
from ray.exceptions import AuthenticationError
from ray.serve.context import _get_global_client

from shardline.cluster.control import placement
from shardline.cluster.control.plan import GATEWAY_APPLICATION, NAMESPACE, application_name
from shardline.cluster.launch.endpoint import Endpoint
from shardline.cluster.launch.signals import ignore_stop_signals, raise_on_stop_signals
from shardline.cluster.topology.spec import Topology
from shardline.models.errors import InputError
from shardline.workers.settings import Device

CONNECT_SECONDS = 10.0


@contextmanager
def joined_ray(address: str, topology: Topology, endpoint: Endpoint) -> Iterator[None]:
    with connect(address):
        serve_was_running = _check_serve(endpoint)
        try:
            yield
        finally:
            ignore_stop_signals()
            with _silence():
                _remove(topology, keep_serve=serve_was_running)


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
    auto: Device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
    return {model.name: auto if model.device == "auto" else model.device for model in topology.models}


@contextmanager
def _silence() -> Iterator[None]:
    """Ray reports the end of Serve's controller as a failure of every call that was waiting on it."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def _remove(topology: Topology, keep_serve: bool) -> None:
    """The controllers go before their shards, which they would rebuild."""
    if client := _get_global_client(raise_if_no_controller_running=False):
        client.delete_apps([GATEWAY_APPLICATION, *(application_name(model.name) for model in topology.models)])
        if not keep_serve and not serve.status().applications:
            serve.shutdown()
    for model in topology.models:
        placement.release(model.name)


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
                "Stop the command that deployed it, or remove every application with `serve shutdown`."
            )
    host, port = client.http_config.host, client.http_config.port
    if not serve.status().proxies:
        raise InputError("Serve runs on this cluster with no HTTP proxy. Shut it down, or use another cluster.")
    if Endpoint.resolve(host, port) != endpoint:
        raise InputError(f"Serve already listens on this cluster. Use its address: --host {host} --port {port}.")
    return True
