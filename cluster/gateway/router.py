"""Chooses a replica for a prompt, by what each is likely to have cached and by how busy each is.

The router never asks a replica what it holds. It remembers which prompts went where, and forgets the oldest as the
replica's own cache would. A wrong guess costs a prefill, never an answer.
"""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import accumulate, chain, repeat, takewhile

import numpy as np

from shardline.models.arrays import Ints
from shardline.workers.actor.output_router import PrefixKeys
from shardline.workers.media.items import MediaItem, media_marks

TOKENS_PER_REQUEST = 64
"""One more request on a replica weighs as much as this many more prompt tokens to compute."""
SLACK_REQUESTS = 8
"""No prefix is worth a replica that has this many requests more than twice those of the least busy."""
SNAPSHOTS_PER_REQUEST = 2
"""With recurrent states, a request leaves a snapshot of its prompt and one of its answer."""


def prefix_keys(token_ids: Ints, block_size: int, salt: str = "", media: Iterable[MediaItem] = ()) -> PrefixKeys:
    """Returns a key for each full block, which depends on the salt, and on every token and item up to its end."""
    blocks, marks = (
        token_ids[: len(token_ids) // block_size * block_size].reshape(-1, block_size),
        media_marks(media, block_size),
    )
    contents = (block.tobytes() + marks.get(index, b"") for index, block in enumerate(blocks))
    keys = accumulate(contents, lambda key, content: zlib.crc32(content, key), initial=zlib.crc32(salt.encode()))
    return np.fromiter(keys, np.uint32)[1:]


class CacheModel:
    """What one replica is taken to have cached."""

    def __init__(self, capacity: int, state_blocks: int) -> None:
        self._room, self._state_blocks = capacity, state_blocks
        self._sizes: OrderedDict[int, int] = OrderedDict()
        """The blocks that each key stands for, from the next to be evicted."""
        self._snapshots: set[int] = set()

    def num_matching(self, keys: list[int]) -> int:
        return sum(1 for _ in takewhile(self._sizes.__contains__, keys))

    def num_usable(self, keys: list[int]) -> int:
        """Returns the blocks that need not be computed. With recurrent states, they must end in a snapshot."""
        end = self.num_matching(keys)
        while end and self._state_blocks and keys[end - 1] not in self._snapshots:
            end -= 1
        return end

    def remember(self, keys: list[int], computes_prompt: bool) -> None:
        if self._state_blocks and computes_prompt:
            # A replica takes snapshots where a prompt branches, and at most two blocks before its end.
            self._snapshots.update(keys[: self.num_matching(keys)][-1:], keys[-2:-1])
        # Last block first: the tail of a prompt is evicted before its head, without which it is of no use.
        sizes = chain([1 + SNAPSHOTS_PER_REQUEST * self._state_blocks], repeat(1))
        for key, size in zip(reversed(keys), sizes, strict=False):
            before = self._sizes.pop(key, 0)
            self._sizes[key] = size = max(size, before)
            self._room -= size - before
        while self._room < 0:
            key, size = self._sizes.popitem(last=False)
            self._snapshots.discard(key)
            self._room += size


class Router:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._caches: OrderedDict[str, CacheModel] = OrderedDict()
        """The replicas, from the least recently chosen."""

    def add(self, replica: str, num_blocks: int, num_state_blocks: int = 0) -> None:
        """Adds a replica that has just started, with nothing cached.

        `num_blocks` counts blocks of all layers, in its largest tier. That holds with sliding windows too, because the
        blocks that a window has left behind stay cached, and wait their turn for eviction like any other.
        """
        self._caches[replica] = CacheModel(num_blocks, num_state_blocks)

    def choose(self, keys: PrefixKeys, loads: Mapping[str, int], is_pulled: bool = False) -> str:
        """Returns the best replica, and notes that it has the prompt from now on."""
        chosen = self._best(wanted := keys.tolist(), loads)
        self._caches.move_to_end(chosen)
        self._caches[chosen].remember(wanted, computes_prompt=not is_pulled)
        return chosen

    def best(self, keys: PrefixKeys, loads: Mapping[str, int]) -> tuple[str, int]:
        """Returns the best replica in `loads`, and the tokens that it should not have to compute.

        `loads` counts each replica's unfinished requests. Equals take turns.
        """
        chosen = self._best(wanted := keys.tolist(), loads)
        return chosen, self._block_size * self._caches[chosen].num_usable(wanted)

    def remember(self, replica: str, keys: PrefixKeys) -> None:
        """Notes a prompt that another gateway has sent to the replica."""
        self._caches[replica].remember(keys.tolist(), computes_prompt=False)

    def _best(self, keys: list[int], loads: Mapping[str, int]) -> str:
        """A prefix with no snapshot counts too, since the replica takes one there for the requests that follow."""
        limit = 2 * min(loads.values()) + SLACK_REQUESTS
        costs = {
            replica: loads[replica] * TOKENS_PER_REQUEST - self._block_size * cache.num_matching(keys)
            for replica, cache in self._caches.items()
            if replica in loads and loads[replica] <= limit
        }
        return min(costs, key=costs.__getitem__)
