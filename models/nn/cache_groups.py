"""The groups of caches that share a block table.

The groups follow from the whole config and from nothing else, so every pipeline stage and both sides of a transfer
agree on them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from shardline.models.arrays import cdiv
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
    return {
        CacheKey(layer, ordinal): spec
        for layer in range(config.num_cached_layers)
        for ordinal, spec in enumerate(layer_spec(config, layer).caches)
    }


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
    largest = {window: max(_elements([layer]) for layer in layers) for window, layers in layers_of.items()}

    def num_groups(window: int | None, room: int) -> int:
        return cdiv(len(layers_of[window]), room // largest[window])

    def padding(room: int) -> float:
        """A short context fills every layer alike, and a long one mostly those without a window. The worse counts."""
        contexts: list[list[int | None]] = [list(layers_of), [None]] if None in layers_of else [list(layers_of)]
        return max(
            sum(num_groups(each, room) * room for each in windows) / sum(_elements(layers_of[each]) for each in windows)
            for windows in contexts
        )

    rooms = {count * largest[window] for window, layers in layers_of.items() for count in range(1, len(layers) + 1)}
    room = min(
        (each for each in rooms if each >= max(largest.values())),
        key=lambda room: (max(padding(room), 1 + MAX_PADDING), -room),
    )
    groups = []
    for window in sorted(layers_of, key=lambda window: window or 0):
        count = num_groups(window, room)
        for first in range(count):
            caches = {key: spec for layer in layers_of[window][first::count] for key, spec in layer.items()}
            groups.append(PagedGroup(window, caches))
    return tuple(groups)


def _elements(layers: Iterable[PagedCaches]) -> int:
    return sum(spec.elements_per_token for layer in layers for spec in layer.values())
