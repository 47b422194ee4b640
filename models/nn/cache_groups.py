"""The groups of caches that share a block table.

The groups follow from the whole config and from nothing else, so every pipeline stage and both sides of a transfer
agree on them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from heapq import heapreplace
from operator import itemgetter

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.nn.cache_spec import CacheKey, CacheSpec, PagedSpec, StateSpec
from shardline.models.nn.spec import layer_spec

MAX_PADDING = 0.05
"""The share of the cache that may go unused because the layers do not divide into equal groups."""

PagedCaches = dict[CacheKey, PagedSpec]


@dataclass(frozen=True)
class PagedGroup:
    """Caches with the same window. One block holds the same tokens for each of them."""

    window: int | None
    caches: PagedCaches

    @property
    def elements_per_token(self) -> int:
        return _elements([self.caches])


@dataclass(frozen=True)
class StateGroup:
    """States of one shape. They are cut into pieces, and one block holds the same piece of each."""

    spec: StateSpec
    keys: tuple[CacheKey, ...]


@dataclass(frozen=True)
class CacheGroups:
    """A model's groups. They are numbered in this order, and the paged ones without a window come first."""

    paged: tuple[PagedGroup, ...]
    states: tuple[StateGroup, ...]

    def __len__(self) -> int:
        return len(self.paged) + len(self.states)


def caches_of(config: ModelConfig) -> dict[CacheKey, CacheSpec]:
    caches = {
        CacheKey(layer, ordinal): spec
        for layer in range(config.num_cached_layers)
        for ordinal, spec in enumerate(layer_spec(config, layer).caches)
    }
    # A draft head's window alone would need a group of one layer, and all groups would have to be that small.
    head = caches.get(key := CacheKey(config.num_layers))
    if isinstance(head, PagedSpec) and not (config.window and config.window.size == head.window):
        caches[key] = replace(head, window=None)
    return caches


@cache
def cache_groups(config: ModelConfig) -> CacheGroups:
    by_window: defaultdict[int | None, defaultdict[int, PagedCaches]] = defaultdict(lambda: defaultdict(dict))
    states: defaultdict[StateSpec, list[CacheKey]] = defaultdict(list)
    for key, spec in caches_of(config).items():
        if isinstance(spec, StateSpec):
            states[spec].append(key)
        else:
            by_window[spec.window][key.layer][key] = spec
    if not by_window:
        raise InputError("config.json gives the model no attention layer, and Shardline's cache needs at least one.")
    paged = _deal({window: list(layers.values()) for window, layers in by_window.items()})
    return CacheGroups(paged, tuple(StateGroup(spec, tuple(keys)) for spec, keys in states.items()))


def _deal(layers_of: Mapping[int | None, list[PagedCaches]]) -> tuple[PagedGroup, ...]:
    """Deals the layers of each window to groups of about equal size.

    Blocks come from one pool, so each has room for the largest group. The groups are as large as little padding allows,
    since each costs the scheduler time. Layers are dealt to them in turn, which keeps a pipeline stage's padding small.
    """
    deals = {
        window: [_deal_to(count, window, layers) for count in range(1, len(layers) + 1)]
        for window, layers in layers_of.items()
    }
    sizes = {window: [max(group.elements_per_token for group in deal) for deal in own] for window, own in deals.items()}

    def groups(window: int | None, room: int) -> list[PagedGroup]:
        return next(deal for deal, size in zip(deals[window], sizes[window], strict=True) if size <= room)

    def padding(room: int) -> float:
        """A short context fills every layer alike, and a long one mostly those without a window. The worse counts."""
        contexts: list[list[int | None]] = [list(layers_of), [None]] if None in layers_of else [list(layers_of)]
        return max(
            sum(len(groups(each, room)) * room for each in windows)
            / sum(_elements(layers_of[each]) for each in windows)
            for windows in contexts
        )

    least = max(map(min, sizes.values()))
    rooms = {size for own in sizes.values() for size in own if size >= least}
    room = min(rooms, key=lambda room: (max(padding(room), 1 + MAX_PADDING), -room))
    windows = sorted(layers_of, key=lambda window: window or 0)
    return tuple(group for window in windows for group in groups(window, room))


def _deal_to(count: int, window: int | None, layers: list[PagedCaches]) -> list[PagedGroup]:
    """Gives each layer, the largest first, to the group that holds least. Only a draft head's differs in size."""
    groups: list[tuple[int, int, PagedCaches]] = [(0, number, {}) for number in range(count)]
    for layer in sorted(layers, key=lambda layer: -_elements([layer])):
        size, number, caches = groups[0]
        heapreplace(groups, (size + _elements([layer]), number, caches | layer))
    return [PagedGroup(window, dict(sorted(caches.items()))) for _, _, caches in sorted(groups, key=itemgetter(1))]


def _elements(layers: Iterable[PagedCaches]) -> int:
    return sum(spec.elements_per_token for layer in layers for spec in layer.values())
