"""Makes the kind of rank that a model calls for."""

from collections.abc import Callable

from shardline.models.hub import open_checkpoint
from shardline.models.registry import check_same_plugin
from shardline.models.sharding import RankMapping
from shardline.workers.encoding.rank import EncoderRank
from shardline.workers.rank import Rank
from shardline.workers.settings import ReplicaSettings
from shardline.workers.site import Site

AnyRank = Rank | EncoderRank


def make_rank(settings: ReplicaSettings, mapping: RankMapping, site: Site, progress: Callable[[str], None]) -> AnyRank:
    config = open_checkpoint(settings.checkpoint, settings.revision).config
    if site.plugins is not None:
        check_same_plugin(config.architecture, site.plugins)
    return (Rank if config.task == "generate" else EncoderRank)(settings, mapping, site, progress)
