"""Runs `shardline serve`: checks, gets a cluster, deploys, announces, and reports until interrupted.

Modules that import Ray are imported late, for the sake of `private_ray`, and the API last, while the ranks load.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from shardline.cluster.control.state_store import DesiredState
from shardline.cluster.endpoint import Endpoint
from shardline.cluster.keyring import check_keys
from shardline.cluster.launch import console, preflight
from shardline.cluster.launch.private_ray import at_home, private_ray
from shardline.cluster.launch.signals import SignalFlags
from shardline.cluster.metrics.request_log import check_request_log
from shardline.cluster.metrics.tracing import otlp_protocol
from shardline.cluster.topology.pinning import pin_topology
from shardline.cluster.topology.spec import GatewayConfig, Topology
from shardline.models.errors import InputError, ShardlineError
from shardline.workers.settings import Device

if TYPE_CHECKING:
    from shardline.cluster.launch.deployer import Deployer


@dataclass(frozen=True)
class _Cluster:
    desired_states: list[DesiredState]
    choose_devices: Callable[[Topology], Mapping[str, Device]]
    is_serving: bool = False


def run_server(
    read: Callable[[], Topology],
    can_reload: bool,
    endpoint: Endpoint,
    api_keys: frozenset[str],
    address: str | None,
    detach: bool,
) -> None:
    home = str(Path.home())
    topology = _checked(read(), endpoint, api_keys)
    otlp_protocol()  # A mistake in it would otherwise show only as a gateway that does not start.
    preflight.raise_open_file_limit()
    with _private(topology, endpoint) if address is None else _joined(topology, endpoint, address, detach) as cluster:
        from shardline.cluster.control.replica import start_ahead

        def read_again() -> tuple[GatewayConfig, list[DesiredState]]:
            with at_home(home):
                changed = _checked(read(), endpoint, api_keys)
            return changed.gateway_config, _desired_states(changed, cluster.choose_devices(changed))

        if not cluster.is_serving:
            start_ahead(cluster.desired_states)
            console.say("Starting the ranks and the gateway")

        from shardline.cluster.launch.deployer import Deployer

        deployer = Deployer(endpoint, api_keys, behind_proxy=address is not None, on_head=detach)
        if cluster.is_serving:
            return _change_detached(deployer, topology.gateway_config, cluster.desired_states)
        deployer.start(topology.gateway_config, cluster.desired_states)
        flags = None if detach else SignalFlags(can_reload)
        console.announce(topology, deployer.tables, endpoint, has_key=bool(api_keys or topology.tenants))
        if flags:
            _follow(deployer, flags, read_again)
        return console.say(f"It goes on serving. To remove it: shardline down --address {address}")


def _follow(
    deployer: "Deployer", flags: SignalFlags, read_again: Callable[[], tuple[GatewayConfig, list[DesiredState]]]
) -> NoReturn:
    from shardline.cluster.launch.changes import Superseded, TopologyUpdate
    from shardline.cluster.launch.deployments import drain_gateways

    while not flags.to_stop:
        time.sleep(1.0)
        deployer.refresh()
        if flags.to_reload:
            flags.to_reload = False
            console.say("Reading the topology again")
            try:
                with suppress(Superseded):
                    TopologyUpdate(deployer, lambda: flags.to_stop or flags.to_reload).apply(*read_again())
                    console.say("The topology is applied.")
            except InputError as error:
                console.say(f"Error: {error}\nNothing was changed.")
            except Exception as error:  # Whatever has gone wrong with the change, the server must outlive it.
                console.say(f"Error: {error}\nThe topology is not fully applied.")
    console.say(f"Finishing the requests in flight, for up to {deployer.drain_seconds:g} s")
    drain_gateways()
    raise KeyboardInterrupt


def _change_detached(deployer: "Deployer", gateway_config: GatewayConfig, desired_states: list[DesiredState]) -> None:
    from shardline.cluster.launch.changes import TopologyUpdate

    try:
        TopologyUpdate(deployer, lambda: False).apply(gateway_config, desired_states)
    except KeyboardInterrupt:
        raise ShardlineError("Interrupted. A rollout that has begun goes on. Run this again to finish.") from None
    console.say("The topology is applied.")


def _checked(topology: Topology, endpoint: Endpoint, api_keys: frozenset[str]) -> Topology:
    if api_keys or not topology.tenants:
        preflight.check_access(endpoint, api_keys)
    if not api_keys and not topology.tenants and os.environ.get("VLLM_API_KEY"):
        console.warn("VLLM_API_KEY is not read, and this server asks for no key. Add --api-key-env VLLM_API_KEY.")
    check_keys(api_keys, topology.tenants)
    check_request_log(topology.request_log)
    topology = pin_topology(topology)
    preflight.check_models(topology)
    return topology


def _desired_states(topology: Topology, devices: Mapping[str, Device]) -> list[DesiredState]:
    return [DesiredState.as_stored(model, devices[model.name]) for model in topology.models]


@contextmanager
def _private(topology: Topology, endpoint: Endpoint) -> Iterator[_Cluster]:
    devices = preflight.check_this_machine(topology)
    desired_states: Future[list[DesiredState]] = Future()

    def digest_files() -> None:
        try:
            desired_states.set_result(_desired_states(topology, devices))
        except Exception as error:
            desired_states.set_exception(error)

    def meanwhile() -> None:
        threading.Thread(target=digest_files, daemon=True).start()  # A slow disk must not hold up Ctrl-C.
        import_module("ray.serve")

    with endpoint.hold():
        console.say("Starting Ray")
        with private_ray(devices.values(), meanwhile):
            yield _Cluster(desired_states.result(), preflight.check_this_machine)


@contextmanager
def _joined(topology: Topology, endpoint: Endpoint, address: str, detach: bool) -> Iterator[_Cluster]:
    from shardline.cluster.launch.joined_ray import cluster_devices, joined_ray

    def choose_devices(topology: Topology) -> Mapping[str, Device]:
        preflight.check_kernels(topology, devices := cluster_devices(topology))
        return devices

    console.say(f"Joining the Ray cluster at {address}")
    with joined_ray(address, topology, endpoint, detach) as is_serving:
        yield _Cluster(_desired_states(topology, choose_devices(topology)), choose_devices, is_serving)
