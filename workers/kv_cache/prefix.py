"""How much of a prompt need not be computed, given what a cache holds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from hashlib import blake2b
from typing import NamedTuple

from shardline.models.arrays import Ints
from shardline.workers.kv_cache.geometry import UNLIMITED, CacheGeometry
from shardline.workers.media.items import MediaItem, media_marks

Lookup = Callable[[int, Sequence[bytes]], list[int]]
"""Returns a group's block for each hash, up to the first that a cache lacks. One that only a tier has is NO_BLOCK."""
BlockKey = tuple[int, bytes]
"""A cache group and a hash, which together name the contents of a block."""


class BlockHashes:
    """The hashes of a request's full blocks. Each covers its block, everything before it, and the salt."""

    def __init__(self, salt: str, media: Sequence[MediaItem] = ()) -> None:
        """`salt` names whatever decides the KV apart from the tokens and the media, such as an adapter."""
        self._root, self._media = _digest(salt.encode()), media
        self.known: list[bytes] = []

    def of(self, token_ids: Ints, block_size: int) -> list[bytes]:
        """Returns a hash for at least each full block of the request's first tokens. None is computed twice."""
        hashes, width = self.known, block_size * token_ids.itemsize
        data = token_ids[len(hashes) * block_size :].tobytes()
        marks = media_marks(self._media, block_size) if len(data) >= width else {}
        for start in range(0, len(data) - width + 1, width):
            block = data[start : start + width] + marks.get(len(hashes), b"")
            hashes.append(_digest((hashes[-1] if hashes else self._root) + block))
        return hashes

    def of_all(self, token_ids: Ints, block_size: int) -> bytes:
        """Returns one hash of the request's first tokens, which need not end with a block."""
        num_full, rest = divmod(len(token_ids), block_size)
        before = self.of(token_ids, block_size)[num_full - 1] if num_full else self._root
        marks = media_marks((item for item in self._media if item.offset < len(token_ids)), block_size)
        return _digest(before + token_ids[-rest:].tobytes() + marks.get(num_full, b"")) if rest else before


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def snapshot_hashes(geometry: CacheGeometry, prefix_hash: bytes, length: int) -> dict[int, list[bytes]]:
    """Returns, by group, a snapshot after `length` tokens: any blocks that are part full, and each state's pieces."""
    last_blocks = {group: [prefix_hash] for group in range(geometry.num_groups) if length % geometry.block_size}
    states = enumerate(geometry.state_blocks, geometry.num_groups)
    return last_blocks | {group: [prefix_hash + each for each in _suffixes(count)] for group, count in states}


@cache
def _suffixes(num_pieces: int) -> list[bytes]:
    return [index.to_bytes(4) for index in range(num_pieces)]


class FoundBlocks(NamedTuple):
    """Some of a group's hashes, and what a Lookup gave for them."""

    group: int
    hashes: list[bytes]
    blocks: list[int]


@dataclass(frozen=True)
class PrefixHit:
    num_tokens: int
    shared: list[FoundBlocks]
    """For each paged group, the full blocks that the next token reads."""
    snapshot: list[FoundBlocks] = field(default_factory=list)
    """The blocks that the next token writes to as well, of which a request needs its own copy."""
    branches_at: int = 0
    """How far the paged groups alone would reach, in a model with states."""


class PrefixSearch:
    """Looks for a prefix of one request's tokens in a cache."""

    def __init__(self, geometry: CacheGeometry, lookup: Lookup, token_ids: Ints, hashes: BlockHashes) -> None:
        self._geometry, self._lookup, self._size = geometry, lookup, geometry.block_size
        self._token_ids, self._hashes = token_ids, hashes
        self._wanted = hashes.of(token_ids, self._size)[: len(token_ids) // self._size]
        self._found = [(0, list[int]())] * geometry.num_groups
        """For each paged group, the index at which its last look-up began, and the blocks that it gave."""

    def longest(self) -> PrefixHit:
        """Returns the longest prefix that every group can serve."""
        geometry, size = self._geometry, self._size
        num_blocks = self._within_windows(self._cached_until(geometry.full_groups, geometry.first_blocks(0)))
        if not geometry.state_blocks:
            return PrefixHit(num_blocks * size, self._read_at(num_blocks * size))
        # A snapshot in the middle of a block is the end of an answer, so no full block of that request follows it.
        for length in range(min(len(self._token_ids), (num_blocks + 1) * size - 1), num_blocks * size, -1):
            if snapshot := self._snapshot(self._hashes.of_all(self._token_ids[:length], size), length):
                return PrefixHit(length, self._read_at(length), snapshot)
        for end in range(num_blocks, 0, -1):
            if (snapshot := self._snapshot(self._wanted[end - 1], end * size)) and self._within_windows(end) == end:
                return PrefixHit(end * size, self._read_at(end * size), snapshot, num_blocks * size)
        return PrefixHit(0, self._read_at(0), branches_at=num_blocks * size)

    def for_pull(self, position: int) -> PrefixHit:
        """Returns the prefix that need not be pulled for the token at `position`. States are always pulled."""
        firsts = self._geometry.first_blocks(position)
        end = self._cached_until(range(len(firsts)), firsts)
        # Blocks behind every window are not wanted, which does not make them a hit.
        return PrefixHit(end * self._size if end > min(firsts) else 0, self._between(firsts, end))

    def _read_at(self, position: int) -> list[FoundBlocks]:
        return self._between(self._geometry.first_blocks(position), position // self._size)

    def _between(self, firsts: list[int], end: int) -> list[FoundBlocks]:
        """Returns each group's blocks from its first up to `end`. Its last look-up must have covered them."""
        return [
            FoundBlocks(group, hashes := self._wanted[first:end], blocks[first - begun :][: len(hashes)])
            for group, (first, (begun, blocks)) in enumerate(zip(firsts, self._found, strict=True))
        ]

    def _snapshot(self, prefix_hash: bytes, length: int) -> list[FoundBlocks] | None:
        # Most positions have none, which one piece tells.
        if not self._lookup(self._geometry.num_groups, [prefix_hash + _suffixes(1)[0]]):
            return None
        wanted = snapshot_hashes(self._geometry, prefix_hash, length).items()
        found = [FoundBlocks(group, hashes, self._lookup(group, hashes)) for group, hashes in wanted]
        return found if all(len(each.blocks) == len(each.hashes) for each in found) else None

    def _within_windows(self, end: int) -> int:
        """Returns the most blocks, up to `end`, after which every window has the blocks that the next token reads."""
        while end and self._geometry.windowed_groups:
            # A block that a window lacks rules out every longer hit whose window would cover it.
            firsts = self._geometry.first_blocks(end * self._size)
            if (shorter := self._cached_until(self._geometry.windowed_groups, firsts, end)) == end:
                break
            end = shorter
        return end

    def _cached_until(self, groups: Iterable[int], firsts: list[int], end: int = UNLIMITED) -> int:
        """Returns the index of the first block that one of the groups lacks, looking from its first up to `end`."""
        end = min(end, len(self._wanted))
        for group in groups:
            blocks = self._lookup(group, self._wanted[firsts[group] : end])
            self._found[group], end = (firsts[group], blocks), min(end, firsts[group] + len(blocks))
        return end
