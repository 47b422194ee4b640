"""Every use of a name that is private to Ray, so that a new release of Ray has one file to be checked against.

Ray is imported inside the functions, because a private cluster must set its environment before that import.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardline.models.errors import ShardlineError

if TYPE_CHECKING:
    from ray.serve import Deployment
    from ray.serve.handle import DeploymentHandle

HEAD_RESOURCE = "node:__internal_head__"
"""A resource that only the head node has."""
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Ray would find its own address by opening a socket towards a public server. This variable makes it use loopback."""
REGISTRATION_SECONDS = 10.0
"""A node that takes longer than this to register is left to Ray's own wait, which reports its failure."""


class KvStore:
    """The key-value store on the connected cluster's head. Every method raises RayError if it does not answer."""

    def __init__(self) -> None:
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        self._client = internal_kv_get_gcs_client()

    async def get(self, namespace: bytes, key: str, timeout: float) -> bytes | None:
        value: bytes | None = await self._client.async_internal_kv_get(key.encode(), namespace, timeout)
        return value

    async def get_all(self, namespace: bytes, timeout: float) -> dict[str, bytes]:
        keys = await self._client.async_internal_kv_keys(b"", namespace, timeout)
        found = await self._client.async_internal_kv_multi_get(keys, namespace, timeout)
        return {key.decode(): value for key, value in found.items()}

    async def put(self, namespace: bytes, key: str, value: bytes, timeout: float) -> None:
        await self._client.async_internal_kv_put(key.encode(), value, True, namespace, timeout)

    async def delete(self, namespace: bytes, key: str, timeout: float) -> None:
        await self._client.async_internal_kv_del(key.encode(), False, namespace, timeout)


def head_address(address: str) -> str | None:
    """Return the HOST:PORT that `ray.init` would connect to for this address, which may be "auto"."""
    from ray._private.services import canonicalize_bootstrap_address

    return canonicalize_bootstrap_address(address)


def free_resources_by_node() -> dict[str, dict[str, float]]:
    from ray._private.state import available_resources_per_node

    free: dict[str, dict[str, float]] = available_resources_per_node()
    return free


@contextmanager
def lean_start(meanwhile: Callable[[], object]) -> Iterator[None]:
    """Make `ray.init` start only what a private cluster needs, and call `meanwhile` while those processes start.

    Ray has no settings for this. It would start an autoscaler, a forwarder of logs, and a dashboard that it waits for.
    A private cluster needs none of them, and only the minimal form of the node's agent.
    """
    from unittest.mock import DEFAULT, patch

    from ray._private import utils
    from ray._private.node import Node

    start_ray_processes: Callable[[Node], None] = Node.start_ray_processes

    def start_and_work(node: Node) -> None:
        start_ray_processes(node)
        meanwhile()
        deadline = time.monotonic() + REGISTRATION_SECONDS
        while not node.get_gcs_client().get_all_node_info(REGISTRATION_SECONDS) and time.monotonic() < deadline:
            time.sleep(0.02)  # Ray would look only once a second.

    with (
        patch.multiple(Node, start_monitor=DEFAULT, start_log_monitor=DEFAULT, start_api_server=DEFAULT),
        patch.object(Node, "start_ray_processes", start_and_work),
        patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def listen_on_node_address() -> None:
    """Bind the gRPC port that Serve opens in this replica to the node's address, which is loopback if it is private.

    Serve would open it on every interface, and has no setting for that. A deployment's constructor must call this,
    since it runs before the port is opened.
    """
    import ray
    from ray._common.network_utils import build_address  # type: ignore[attr-defined]
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    if "add_port_to_grpc_server" not in vars(replica):
        raise ShardlineError(
            f"Ray {ray.__version__} would open a port on every interface. Install the Ray that Shardline requires."
        )
    address = build_address(ray.util.get_node_ip_address(), 0)
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(server, address)


def is_serve_running() -> bool:
    return _serve_client() is not None


def serve_http_address() -> tuple[str, int]:
    """Return the host and port of Serve's proxies. Serve must be running."""
    config = _serve_client().http_config
    return config.host, config.port


def application_details() -> dict[str, dict[str, Any]]:
    """Return each application's details by name, with its `route_prefix` and `source`. Serve must be running."""
    applications: dict[str, dict[str, Any]] = _serve_client().get_serve_details()["applications"]
    return applications


def application_statuses() -> dict[str, str]:
    """Return each Serve application's status by name, such as RUNNING or DELETING. The call blocks.

    `serve.status` says the same, but rebuilds every deployment's config to do so, which took a fifth of a core in a
    gateway of six models.
    """
    import ray
    from ray.serve._private.application_state import StatusOverview
    from ray.serve.generated.serve_pb2 import StatusOverview as Encoded  # type: ignore[attr-defined]

    if (client := _serve_client()) is None:
        return {}
    encoded = ray.get(client._controller.list_serve_statuses.remote())
    overviews = (StatusOverview.from_proto(Encoded.FromString(each)) for each in encoded)
    return {overview.name: overview.app_status.status.value for overview in overviews}


def delete_applications(names: Sequence[str]) -> None:
    """Delete the applications together and wait until they are gone, if Serve is running."""
    if client := _serve_client():
        client.delete_apps(list(names))


def begin_deleting(application: str) -> None:
    """Ask Serve to delete the application, and return at once."""
    from ray import serve

    serve.delete(application, _blocking=False)


def with_version(deployment: "Deployment", version: str) -> "Deployment":
    """Return the deployment with a code version. Serve restarts no replica while that version stays the same."""
    return deployment.options(version=version, _internal=True)


def unchecked_handle(deployment: str, application: str) -> "DeploymentHandle[Any]":
    """Return a handle to a deployment that may not exist yet."""
    from ray import serve

    return serve.get_deployment_handle(deployment, application, _check_exists=False)


def route_on_own_loop(handle: "DeploymentHandle[Any]") -> None:
    """Let a thread without an event loop use the handle. In Serve's throughput mode it would need the caller's."""
    if not handle.is_initialized:
        handle._init(_run_router_in_separate_loop=True)


def _serve_client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False)
