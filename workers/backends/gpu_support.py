"""Asks the kernel table whether a GPU can run a model, before any weight is downloaded. It needs no GPU."""

from importlib.util import find_spec

from shardline.models.errors import InputError
from shardline.models.sharding import RankMapping
from shardline.workers.loading import networks_of
from shardline.workers.settings import ReplicaSettings

HOPPER = 90


def has_gpu_packages() -> bool:
    return bool(find_spec("cuda") and (find_spec("tensorrt") or find_spec("tensorrt_rtx")))


def check_gpu_support(settings: ReplicaSettings, mapping: RankMapping) -> None:
    """Refuses a rank's share if it has an operation that no row takes on Hopper, which has every row.

    Without the GPU packages there is no table to ask. The rank asks it again, for its own GPU and the stored formats.
    """
    if not has_gpu_packages():
        return
    from shardline.workers.backends.cuda.graph.launch import Target
    from shardline.workers.backends.cuda.kernel_table import select
    from shardline.workers.backends.cuda.programs import programs_of

    for network in networks_of(settings.open_checkpoint(), mapping):
        target = Target(network.shard, settings, HOPPER)
        for bucketed in programs_of(settings, network).bucketed:
            for operation in (each for subgraph in bucketed.program.subgraphs for each in subgraph.operations):
                select(operation, target, bucketed.buckets[-1])


def gpu_refusal(settings: ReplicaSettings) -> str | None:
    """Returns why no GPU can run a replica, if none can."""
    layout = settings.layout
    try:
        # An uneven split gives its largest share to the first rank of a stage, and its smallest to the last.
        for mapping in (each for each in layout.ranks() if each.tp_rank in (0, layout.tp - 1)):
            check_gpu_support(settings, mapping)
    except InputError as error:
        return str(error)
    return None
