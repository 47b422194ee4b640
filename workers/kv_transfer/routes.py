"""Who sends what to whom: a pure function of the model and the two layouts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from shardline.models.config import ModelConfig
from shardline.models.nn.cache_groups import caches_of
from shardline.models.nn.cache_spec import CacheSpec, PagedSpec
from shardline.models.sharding import Layout, ModelShard, Owner
from shardline.workers.kv_cache.layout import BlockLayout, BlockSection


@dataclass(frozen=True)
class Route:
    """All that one prefill rank sends to one decode rank of the caches of one shape. Layer and head ids are global."""

    source_rank: int
    target_rank: int
    layers: range
    kv_heads: range
    spec: CacheSpec
    """The shape of the caches, with no window. Most models have only one."""
    source_owner: Owner
    target_owner: Owner
    """It carries only the blocks that go from the one owner to the other."""

    def parts(self, layout: BlockLayout) -> Iterator[tuple[BlockSection, BlockSection]]:
        """Yields each section that the route touches, and the part that it carries. No group has two."""
        for section in layout.sections:
            if section.spec == self.spec and (part := section.part(self.layers, self.kv_heads)).keys:
                yield section, part


def plan_routes(config: ModelConfig, source: Layout, target: Layout) -> tuple[Route, ...]:
    senders = [ModelShard.of(config, mapping) for mapping in source.ranks()]
    stages = [senders[first : first + source.tp] for first in range(0, source.size, source.tp)]
    receivers = [ModelShard.of(config, mapping) for mapping in target.ranks()]
    layers_of: defaultdict[CacheSpec, set[int]] = defaultdict(set)
    for key, spec in caches_of(config).items():
        layers_of[replace(spec, window=None) if isinstance(spec, PagedSpec) else spec].add(key.layer)
    return tuple(
        route
        for receiver in receivers
        for stage in stages
        for spec, layers in layers_of.items()
        for owner in source.owners()
        for route in _from_stage([each for each in stage if each.mapping.owner == owner], receiver, spec)
        if not layers.isdisjoint(route.layers)
    )


def _from_stage(stage: list[ModelShard], receiver: ModelShard, spec: CacheSpec) -> list[Route]:
    """`stage` has the ranks of a stage that belong to one owner."""
    theirs, ours, rank = stage[0].cached_layers, receiver.cached_layers, receiver.mapping.rank
    layers = range(max(theirs.start, ours.start), min(theirs.stop, ours.stop))

    def sender_of(head: int) -> int:
        # Where several ranks hold a head, different receivers ask different ones.
        holders = [shard.mapping.rank for shard in stage if head in shard.own_heads(spec.num_heads)]
        return holders[rank % len(holders)]

    runs = ((sender, list(heads)) for sender, heads in groupby(receiver.own_heads(spec.num_heads), sender_of))
    owners = stage[0].mapping.owner, receiver.mapping.owner
    return [Route(sender, rank, layers, range(heads[0], heads[-1] + 1), spec, *owners) for sender, heads in runs]
