"""Chooses a rank's runner, importing only the backend that it needs."""

from collections.abc import Callable

from shardline.models.decoder import Decoder
from shardline.models.weights import WeightReader
from shardline.workers.group import Group
from shardline.workers.runner import Runner
from shardline.workers.settings import ReplicaSettings
from shardline.workers.site import Site
from shardline.workers.weightless import WeightlessRunner


def make_runner(
    settings: ReplicaSettings,
    decoder: Decoder,
    reader: WeightReader | None,
    group: Group,
    site: Site,
    progress: Callable[[str], None],
) -> Runner:
    if not settings.loads_weights:
        return WeightlessRunner(settings, decoder.shard, group, site)
    if settings.device == "cpu":
        from shardline.workers.cpu.runner import CpuRunner

        return CpuRunner(settings, decoder, reader, group, site, progress)
    from shardline.workers.cuda.runner import CudaRunner

    return CudaRunner(settings, decoder, reader, group, site, progress)
