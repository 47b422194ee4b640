"""Makes the kind of rank that a model calls for."""

from collections.abc import Callable

from shardline.models.hub import open_checkpoint
from shardline.models.sharding import RankMapping
from shardline.workers.encoding.rank import EncoderRank
from shardline.workers.rank import Rank
from shardline.workers.settings import ReplicaSettings
from shardline.workers.site import Site

AnyRank = Rank | EncoderRank


def make_rank(settings: ReplicaSettings, mapping: RankMapping, site: Site, progress: Callable[[str], None]) -> AnyRank:
    generates = open_checkpoint(settings.checkpoint, settings.revision).config.task == "generate"
    return (Rank if generates else EncoderRank)(settings, mapping, site, progress)
