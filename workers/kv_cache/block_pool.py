"""The pool of KV blocks, and the prefix cache that lives in its unused ones."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from shardline.models.arrays import cdiv
from shardline.workers.kv_cache.prefix import BlockKey

NO_BLOCK, NO_HASH = -1, b""


class BlockPool:
    """Every block is in one of three states: held by requests, idle but cached, or empty. Any group may take any."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_references = 0
        """The sum of all reference counts, kept up so that an audit need not visit the blocks."""
        self.on_cached: Callable[[BlockKey], None] | None = None
        self._ref_counts = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._cached: defaultdict[int, dict[bytes, int]] = defaultdict(dict)  # By group, then by hash.
        self._hash_of = [NO_HASH] * num_blocks
        self._group_of = [0] * num_blocks
        self._loans: dict[str, list[int]] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def num_in_use(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_lent(self) -> int:
        return sum(map(len, self._loans.values()))

    def match(self, group: int, hashes: Sequence[bytes]) -> list[int]:
        """Returns a group's cached blocks for these hashes, up to the first that is missing."""
        blocks, cached = [], self._cached[group]
        for block_hash in hashes:
            if (block := cached.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def find(self, group: int, block_hash: bytes) -> int:
        """Returns a group's cached block for a hash, or NO_BLOCK."""
        return self._cached[group].get(block_hash, NO_BLOCK)

    def is_idle(self, block: int) -> bool:
        return block in self._idle

    def num_idle(self, blocks: Sequence[int]) -> int:
        """Returns how many free blocks it would use up to hold these cached ones."""
        return sum(block in self._idle for block in blocks)

    def acquire(self, blocks: Sequence[int]) -> None:
        self.num_references += len(blocks)
        for block in blocks:
            self._idle.pop(block, None)
            self._ref_counts[block] += 1

    def allocate(self) -> int:
        """Holds a free block and returns it. It evicts from the cache only when no empty one is left."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._cached[self._group_of[block]][self._hash_of[block]]
            self._hash_of[block] = NO_HASH
        self._ref_counts[block] = 1
        self.num_references += 1
        return block

    def allocate_many(self, count: int) -> list[int]:
        """Does the same for many blocks, in a part of the time."""
        assert count <= self.num_free
        kept = max(0, len(self._empty) - count)
        blocks, self._empty[kept:] = self._empty[kept:][::-1], []
        idle, cached, group_of, hash_of = self._idle, self._cached, self._group_of, self._hash_of
        for block in (evicted := list(islice(idle, count - len(blocks)))):
            del idle[block], cached[group_of[block]][hash_of[block]]
            hash_of[block] = NO_HASH
        ref_counts = self._ref_counts
        for block in (blocks := blocks + evicted):
            ref_counts[block] = 1
        self.num_references += count
        return blocks

    def cache_block(self, group: int, block: int, block_hash: bytes) -> None:
        """Offers a full, computed block to later requests. The first block with a given content keeps the entry."""
        if self._cached[group].setdefault(block_hash, block) == block:
            self._hash_of[block], self._group_of[block] = block_hash, group
            if self.on_cached:
                self.on_cached((group, block_hash))

    def cache_instead(self, hashes_of: Mapping[int, Sequence[bytes]], blocks: Iterable[int]) -> None:
        """Caches blocks in place of any that have their hashes, so that the pieces of a snapshot age together.

        The hashes are by group, and the blocks follow them end to end.
        """
        remaining, group_of, hash_of = iter(blocks), self._group_of, self._hash_of
        for group, hashes in hashes_of.items():
            cached = self._cached[group]
            self.uncache([cached[each] for each in hashes if each in cached])
            for block_hash, block in zip(hashes, remaining, strict=False):
                cached[block_hash], hash_of[block], group_of[block] = block, block_hash, group
            if self.on_cached:
                for block_hash in hashes:
                    self.on_cached((group, block_hash))

    def uncache(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            del self._cached[self._group_of[block]][self._hash_of[block]]
            self._hash_of[block] = NO_HASH
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        self.num_references -= len(blocks)
        ref_counts, hash_of, idle = self._ref_counts, self._hash_of, self._idle
        # Last block first, so that a prefix is evicted from its end and what remains can still be matched.
        for block in reversed(blocks):
            ref_counts[block] = count = ref_counts[block] - 1
            if count == 0:
                if hash_of[block]:
                    idle[block] = None
                else:
                    self._empty.append(block)

    def lend(self, borrower: str, most: int) -> list[int]:
        """Returns up to half of the free blocks, for a use outside of any request."""
        blocks = self.allocate_many(min(most, cdiv(self.num_free, 2)))
        self._loans.setdefault(borrower, []).extend(blocks)
        return blocks

    def hold(self, borrower: str, blocks: Sequence[int]) -> None:
        """Lends cached blocks, which then cannot be evicted."""
        self.acquire(blocks)
        self._loans.setdefault(borrower, []).extend(blocks)

    def is_sole_holder(self, borrower: str) -> bool:
        """Returns whether a borrower holds any block that no one else does."""
        return any(self._ref_counts[block] == 1 for block in self._loans.get(borrower, ()))

    def take_back(self, borrower: str) -> None:
        self.release(self._loans.pop(borrower, []))
