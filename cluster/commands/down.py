"""`shardline down`."""

from typing import Annotated

from typer import Option


def down(address: Annotated[str, Option(help="The Ray cluster: HOST:PORT or auto.")]) -> None:
    """Remove Shardline's gateways and models from a Ray cluster, which goes on running."""
    from shardline.cluster.launch.joined_ray import take_down

    removed = take_down(address)
    print(f"Removed {', '.join(removed)}." if removed else "Shardline is not running on this cluster.")
