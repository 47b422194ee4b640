"""Compiled kernels and engine plans, kept between starts. Deleting the folder is always safe."""

import fcntl
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path

from shardline.models.cache_dir import cache_folder

logger = logging.getLogger(__name__)
CHECKSUM_BYTES = sha256().digest_size


class CacheEntry:
    """One file, named by everything that its content depends on. A damaged file counts as absent."""

    def __init__(self, kind: str, *key: object) -> None:
        self.path = cache_folder(kind) / sha256(repr(key).encode()).hexdigest()[:40]

    def read(self) -> bytes | None:
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        content = stored[CHECKSUM_BYTES:]
        return content if sha256(content).digest() == stored[:CHECKSUM_BYTES] else None

    def write(self, content: bytes) -> None:
        """Writes atomically, since the ranks of a node share the folder."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:  # A failed write leaves nothing behind.
                (part := Path(folder) / "part").write_bytes(sha256(content).digest() + content)
                part.replace(self.path)
        except OSError as error:
            logger.warning("Cannot write to the cache, so the next start will build again: %s", error)

    @contextmanager
    def lock(self, wait: bool = True) -> Iterator[bool]:
        """Keeps other threads and processes out, and yields False if it would have had to `wait` for one.

        Where the cache cannot be written there is nothing to share, and so nothing is locked.
        """
        with ExitStack() as held:
            is_free = True
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                file = held.enter_context(self.path.with_suffix(".lock").open("w"))
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                is_free = not isinstance(error, BlockingIOError)
            yield is_free

    def read_or_make(self, make: Callable[[], bytes]) -> bytes:
        if (content := self.read()) is None:
            self.write(content := make())
        return content
