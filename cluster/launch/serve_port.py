"""Serve opens a gRPC port in each of its replicas, on every interface, and has no setting for that."""

import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def listen_on_node_address() -> None:
    """For a deployment's constructor, which runs before the port is opened. A private cluster's address is loopback."""
    address = build_address(ray.util.get_node_ip_address(), 0)
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(server, address)
