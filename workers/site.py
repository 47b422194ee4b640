"""Where a rank runs, as its launcher knows it."""

from dataclasses import dataclass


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
