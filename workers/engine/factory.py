"""Makes the kind of rank that a model calls for."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from shardline.models.families.registry import check_same_plugin
from shardline.models.sharding import RankMapping
from shardline.workers.backends.devices import start_context
from shardline.workers.backends.gpu_support import check_gpu_support
from shardline.workers.engine.pooling_rank import EncoderRank
from shardline.workers.engine.rank import Rank
from shardline.workers.settings import RankPlacement, ReplicaSettings

AnyRank = Rank | EncoderRank


def make_rank(
    settings: ReplicaSettings, mapping: RankMapping, placement: RankPlacement, progress: Callable[[str], None]
) -> AnyRank:
    config = settings.open_checkpoint().config
    with ThreadPoolExecutor(1) as background:
        if settings.device == "cuda":
            # MPI's start changes the environment, which may crash a thread in which the driver is reading it.
            if placement.rendezvous is None:
                background.submit(start_context, placement.gpu)
            check_gpu_support(settings, mapping)
        if placement.plugins is not None:
            check_same_plugin(config.architecture, placement.plugins)
        return (Rank if config.task == "generate" else EncoderRank)(settings, mapping, placement, progress)
