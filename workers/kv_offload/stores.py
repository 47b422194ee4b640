"""The tiers below the device. Each rank has its own, which hold its share of each block.

The ranks of an owner are given the same entries in the same order, and have room for equally many, so rank 0 can tell
what all of them hold. Where that is wrong, a load fails and the request computes those tokens again.
"""

import logging
import os
import threading
import zlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints
from shardline.workers.kv_cache.offload import KeyedBlock
from shardline.workers.kv_cache.prefix import BlockKey
from shardline.workers.kv_transfer.transport import HostCopier

logger = logging.getLogger(__name__)
Entry = TypeVar("Entry")
CHECKSUM_BYTES = 4
FILES_AT_ONCE = 8
"""This many files are read at a time, and as many written. One thread's checksums would be slower than a prefill."""


class BlockStore(ABC, Generic[Entry]):
    """Holds a fixed number of entries, and evicts the least recently used. One thread may load while another saves."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[BlockKey, Entry] = OrderedDict()
        self._changing = threading.RLock()

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def list_keys(self) -> list[BlockKey]:
        """Returns the keys, least recently used first."""
        return list(self._entries)

    def touch(self, key: BlockKey) -> None:
        with self._changing:
            if key in self._entries:
                self._entries.move_to_end(key)

    def discard(self, key: BlockKey) -> None:
        with self._changing:
            if key in self._entries:
                self._delete(self._entries.pop(key))

    def save(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> None:
        """Copies from the pool those blocks that it lacks. If they are more than it has room for, the last stay."""
        new = [each for each in blocks if each.key not in self][-self.capacity :]
        self._trim(self.capacity - len(new))
        for key, entry in self._write(new, copier):
            with self._changing:
                self._entries[key] = entry

    @abstractmethod
    def load(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> set[BlockKey]:
        """Copies blocks into the pool, and returns the keys of those that now hold the very bytes that were saved."""

    @abstractmethod
    def _write(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> Iterator[tuple[BlockKey, Entry]]:
        """Yields each entry that has been written, in the order given."""

    @abstractmethod
    def _delete(self, entry: Entry) -> None: ...

    def _trim(self, size: int) -> None:
        with self._changing:
            while len(self._entries) > max(size, 0):
                self.discard(next(iter(self._entries)))


class MirrorStore(BlockStore[None]):
    """Follows another owner's store through the same jobs, and so knows its keys. It moves no bytes."""

    def __init__(self, capacity: int, keys: Sequence[BlockKey]) -> None:
        super().__init__(capacity)
        self._entries.update(dict.fromkeys(keys))

    def load(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> set[BlockKey]:
        """It is for the owner to report what it lacks."""
        return {each.key for each in blocks}

    def _write(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> Iterator[tuple[BlockKey, None]]:
        return ((each.key, None) for each in blocks)

    def _delete(self, entry: None) -> None:
        pass


@dataclass(frozen=True, eq=False)
class HostEntry:
    """It is compared by identity, since a key may be evicted and then saved again to the same row."""

    row: int


class HostStore(BlockStore[HostEntry]):
    def __init__(self, memory: NDArray[np.uint8]) -> None:
        """`memory` has a row for each entry."""
        super().__init__(len(memory))
        self._memory, self._free_rows = memory, list(reversed(range(len(memory))))

    def load(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> set[BlockKey]:
        """A save does not wait for a load. An entry that it evicts meanwhile may be torn, and so does not count."""
        found = {each: entry for each in blocks if (entry := self._entries.get(each.key))}
        copier.from_host(_numbers(list(found)), self._memory, np.array([each.row for each in found.values()], np.int32))
        return {each.key for each, entry in found.items() if self._entries.get(each.key) is entry}

    def _write(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> Iterator[tuple[BlockKey, HostEntry]]:
        with self._changing:
            rows = [self._free_rows.pop() for _ in blocks]
        copier.to_host(_numbers(blocks), self._memory, np.array(rows, np.int32))
        return ((each.key, HostEntry(row)) for each, row in zip(blocks, rows, strict=True))

    def _delete(self, entry: HostEntry) -> None:
        self._free_rows.append(entry.row)


class DiskStore(BlockStore[Path]):
    """A file for each entry, named GROUP-HASH.kv: the fingerprint, a CRC-32 of the name and the data, and the data."""

    def __init__(self, capacity: int, folder: Path, fingerprint: bytes, buffers: NDArray[np.uint8]) -> None:
        """Takes over the entries that an earlier replica left in the folder. Blocks pass through rows of `buffers`."""
        super().__init__(capacity)
        self._folder, self._fingerprint, self._has_warned = folder, fingerprint, False
        self._read_buffer, self._write_buffer = np.split(buffers, 2)
        self._readers, self._writers = (ThreadPoolExecutor(FILES_AT_ONCE, name) for name in ("kv-read", "kv-write"))
        for path in sorted(folder.glob("*.kv"), key=lambda path: path.stat().st_mtime_ns):
            group, _, digits = path.stem.partition("-")
            with suppress(ValueError):  # A file with another kind of name is not Shardline's.
                self._entries[int(group), bytes.fromhex(digits)] = path
        self._trim(capacity)

    def touch(self, key: BlockKey) -> None:
        super().touch(key)
        with suppress(OSError):
            os.utime(self._path(key))  # The order of eviction outlives the replica.

    def load(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> set[BlockKey]:
        loaded = set()
        for chunk in _chunks([each for each in blocks if each.key in self], len(self._read_buffer)):
            rows = np.flatnonzero(list(self._readers.map(self._read_file, chunk, self._read_buffer))).astype(np.int32)
            copier.from_host(_numbers(chunk)[rows], self._read_buffer, rows)
            loaded |= {chunk[row].key for row in rows.tolist()}
        return loaded

    def close(self) -> None:
        self._readers.shutdown()
        self._writers.shutdown()

    def _write(self, blocks: Sequence[KeyedBlock], copier: HostCopier) -> Iterator[tuple[BlockKey, Path]]:
        for chunk in _chunks(blocks, len(self._write_buffer)):
            copier.to_host(_numbers(chunk), self._write_buffer, np.arange(len(chunk), dtype=np.int32))
            for each, error in zip(chunk, self._writers.map(self._write_file, chunk, self._write_buffer), strict=True):
                if error is None:
                    yield each.key, self._path(each.key)
                else:
                    self._recover(each.key, error)

    def _read_file(self, block: KeyedBlock, data: NDArray[np.uint8]) -> bool:
        try:
            with self._path(block.key).open("rb", buffering=0) as file:
                header, num_read = file.read(len(self._fingerprint) + CHECKSUM_BYTES), file.readinto(data.data)
        except OSError:
            return False
        return num_read == len(data) and header == self._header(block.key, data)

    def _write_file(self, block: KeyedBlock, data: NDArray[np.uint8]) -> OSError | None:
        try:
            with self._path(block.key).open("wb") as file:
                file.writelines([self._header(block.key, data), data.data])
        except OSError as error:
            return error
        return None

    def _recover(self, key: BlockKey, error: OSError) -> None:
        if not self._has_warned:
            logger.warning("KV cannot be written to %s, so less of it is kept: %s", self._folder, error)
        self._has_warned = True
        with suppress(OSError):  # Someone may have deleted the folder. Only its owner may open the new one.
            self._folder.mkdir(mode=0o700, parents=True)
        self._delete(self._path(key))
        self._trim(len(self._entries) - 1)  # On a full disk, the next entry takes the oldest one's place.

    def _delete(self, entry: Path) -> None:
        with suppress(OSError):
            entry.unlink()

    def _header(self, key: BlockKey, data: NDArray[np.uint8]) -> bytes:
        checksum = zlib.crc32(data.data, zlib.crc32(self._path(key).name.encode()))
        return self._fingerprint + checksum.to_bytes(CHECKSUM_BYTES)

    def _path(self, key: BlockKey) -> Path:
        return self._folder / f"{key[0]}-{key[1].hex()}.kv"


def _numbers(blocks: Sequence[KeyedBlock]) -> Ints:
    return np.array([each.block for each in blocks], np.int32)


def _chunks(blocks: Sequence[KeyedBlock], size: int) -> Iterator[Sequence[KeyedBlock]]:
    return (blocks[first : first + size] for first in range(0, len(blocks), size))
