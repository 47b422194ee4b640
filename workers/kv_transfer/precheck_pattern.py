"""What the precheck writes into blocks, and how it finds the first element that is not as written.

Layer and head ids come from the weight sharding, never from the routes, so a mistake in those cannot cancel out.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.nn.cache_spec import StateSpec
from shardline.workers.kv_cache.layout import BlockLayout, BlockSection
from shardline.workers.kv_transfer.transport import KvPool


@dataclass(frozen=True)
class Label:
    """What a block is filled with: the layers of one cache group, with values that follow from a seed."""

    group: int
    seed: int


@dataclass(frozen=True)
class Difference:
    block: int
    group: int
    place: str
    """Where in the block it is, in words."""


def fill(pool: KvPool, labels: Mapping[int, Label]) -> None:
    layout = BlockLayout(pool.shard, pool.block_size, pool.kv_dtype)
    for _, local, label in _own(pool, labels):
        pool.write(local, label.group, [_pattern(section, label.seed) for section in layout.sections_of(label.group)])


def first_difference(pool: KvPool, labels: Mapping[int, Label]) -> Difference | None:
    """Returns the first element of these blocks that differs from the pattern of its label, if there is one."""
    layout = BlockLayout(pool.shard, pool.block_size, pool.kv_dtype)
    for block, local, label in _own(pool, labels):
        for section, bits in zip(layout.sections_of(label.group), pool.read(local, label.group), strict=True):
            if (wrong := bits != _pattern(section, label.seed)).any():
                place = _describe(section, *map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                return Difference(block, label.group, place)
    return None


def _own(pool: KvPool, labels: Mapping[int, Label]) -> Iterator[tuple[int, int, Label]]:
    """Yields the blocks that are in this pool, each with its number there and its label."""
    owner = pool.shard.mapping.owner
    return ((block, owner.to_local(block), label) for block, label in labels.items() if owner.owns(block))


def _pattern(section: BlockSection, seed: int) -> NDArray[Any]:
    """Returns finite values, hashed from their place in the whole model."""
    keys = _scramble(_scramble(np.array([key.layer for key in section.keys], np.uint32)) ^ np.uint32(seed))
    keys = _scramble(keys + np.array([key.ordinal for key in section.keys], np.uint32))
    planes, heads = np.ix_(np.arange(section.planes), np.array(section.heads))
    places = _scramble(keys[:, None, None] + (planes * section.spec.num_heads + heads).astype(np.uint32))
    cells = np.arange(section.tokens * section.size, dtype=np.uint32).reshape(section.tokens, -1)
    bits = _scramble(places[..., None, None] + cells).astype(section.bits)
    # Without the exponent's top bit, nothing is NaN or infinite.
    bits &= ~np.array(1 << 8 * bits.itemsize - 2, bits.dtype)
    return bits


def _describe(section: BlockSection, cache: int, plane: int, head: int, token: int, element: int) -> str:
    layer, of_head = f"layer {section.keys[cache].layer}", f"of head {section.heads[head]}"
    if isinstance(section.spec, StateSpec):
        return f"{layer}, the state {of_head}, element {element}"
    kind = "KV"[plane] if section.planes == 2 else "the cache"
    return f"{layer}, {kind} {of_head}, token {token}, element {element}"


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A bijection of 32-bit integers in which every input bit reaches every output bit."""
    for _ in range(2):
        x = (x ^ (x >> np.uint32(16))) * np.uint32(0x45D9F3B)
    return x ^ (x >> np.uint32(16))
