"""Where a rank runs, as its launcher knows it."""

from dataclasses import dataclass

import psutil

from shardline.models.registry import Claims


@dataclass(frozen=True)
class Site:
    nodes: tuple[str, ...] = ("local",)
    """For each rank of the replica. Equal strings mean the same host."""
    rendezvous: tuple[str, int] | None = None
    """None for a replica of one rank."""
    gpu: int = 0
    """An ordinal among the GPUs that CUDA shows this process."""
    shares_gpu: bool = False
    """Whether another rank of the replica is on the same GPU."""
    address: str = "127.0.0.1"
    """Where other nodes reach this one."""
    plugins: Claims | None = None
    """The launcher's. None for a rank in the launcher's own process."""


def interface_of(address: str) -> str:
    """The network interface that has this address. Linux gives all of 127.0.0.0/8 to the loopback."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, owned in interfaces if any(each.address == address for each in owned)), "lo")
