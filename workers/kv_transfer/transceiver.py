"""One rank's side of its links to other replicas. Its methods are called through Peers, from many threads."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from numpy.typing import NDArray

from shardline.models.arrays import Ints
from shardline.models.checkpoint.fingerprint import Fingerprint
from shardline.workers.kv_transfer.host import HostEndpoint, HostReceiver
from shardline.workers.kv_transfer.peer import Deadline, Peer, TransferError
from shardline.workers.kv_transfer.precheck_pattern import Difference, Label, fill, first_difference
from shardline.workers.kv_transfer.routes import Route
from shardline.workers.kv_transfer.transport import POSTED, BlockBatch, KvPool, Transport, TransportEndpoint

# Raise this when ranks of two versions could no longer exchange blocks.
PROTOCOL_VERSION = 4


@dataclass(frozen=True)
class LinkId:
    source: str
    target: str
    transport: Transport
    nonce: str
    """A late call for an earlier link between the same replicas must find nothing."""


@dataclass
class Endpoints:
    by_route: dict[Route, TransportEndpoint] = field(default_factory=dict)
    busy: threading.Lock = field(default_factory=threading.Lock)
    closed: threading.Event = field(default_factory=threading.Event)
    posted: SimpleQueue[Exception | None] = field(default_factory=SimpleQueue)


class Transceiver:
    """A rank's links. Whatever writes to the pool does so under a link, and stops for good when that is closed."""

    def __init__(self, pool: KvPool, tensor_digests: dict[str, str]) -> None:
        self.pool = pool
        self._tensor_digests = tensor_digests
        self._links: dict[LinkId, Endpoints] = {}

    def fingerprint(self) -> Fingerprint:
        pool = self.pool
        terms = {
            "protocol version": PROTOCOL_VERSION,
            "dtype": pool.dtype,
            "the KV cache's dtype": pool.kv_dtype.name,
            "block size": pool.block_size,
        }
        return Fingerprint.of(pool.shard.config, terms, self._tensor_digests)

    def open(self, link: LinkId, routes: Sequence[Route], sources: Sequence[Peer] | None) -> dict[Route, Any]:
        """Make this rank's ends, and return their handshakes. Only the decode side is given `sources`."""
        self._links[link] = Endpoints()
        with self._using(link) as ends:
            for route in routes:
                if (route.source_rank if sources is None else route.target_rank) == self.pool.shard.mapping.rank:
                    ends.by_route[route] = self._make_endpoint(link, route, sources)
            return {route: end.handshake for route, end in ends.by_route.items()}

    def connect(self, link: LinkId, handshakes: dict[Route, Any], seconds: float) -> set[str]:
        """Connects this rank's ends, and returns their media.

        Every rank takes its routes in the same order, so none waits for another in a circle.
        """
        with self._using(link) as ends:
            deadline = Deadline(seconds, ends.closed)
            for route, end in ends.by_route.items():
                end.connect(handshakes[route], deadline)
            return {end.medium for end in ends.by_route.values() if end.medium}

    def post(self, link: LinkId, batch: BlockBatch, seconds: float) -> None:
        """Starts moving a batch. This runs on the engine's thread, so a failure is left for `wait` to raise."""
        if (found := self._links.get(link)) is None or found.closed.is_set():
            return
        try:
            with self._using(link) as ends:
                deadline = Deadline(seconds, ends.closed)
                for route, end in ends.by_route.items():
                    end.post(batch.on(route), deadline)
        except Exception as error:
            found.posted.put(error)
        else:
            found.posted.put(None)

    def wait(self, link: LinkId, batch: BlockBatch, seconds: float) -> float:
        """Waits for a batch, and returns the seconds taken. However it ends, its blocks are not written afterwards."""
        began = time.perf_counter()
        try:
            ends = self._find(link)
            deadline = Deadline(seconds, ends.closed)
            if link.transport in POSTED:
                deadline.poll(lambda: not ends.posted.empty(), "the engine to post the transfer")
                if (error := ends.posted.get()) is not None:
                    raise error
            with self._using(link):
                for route, end in ends.by_route.items():
                    end.wait(batch.on(route), deadline)
        except Exception:
            self.close(link)
            raise
        return time.perf_counter() - began

    def pack(self, link: LinkId, route: Route, group: int, blocks: Ints) -> NDArray[Any]:
        with self._using(link) as ends:
            end = ends.by_route[route]
            assert isinstance(end, HostEndpoint)
            return end.packer.pack(group, blocks)

    def close(self, link: LinkId) -> None:
        if (ends := self._links.get(link)) is not None:
            ends.closed.set()
            with ends.busy:
                with ThreadPoolExecutor(len(ends.by_route) or 1) as pool:
                    list(pool.map(lambda end: end.abort(), ends.by_route.values()))
                while ends.by_route:
                    ends.by_route.popitem()[1].close()
            self._links.pop(link, None)

    def disconnect(self, replica: str | None = None) -> None:
        """Close the links with one replica, or with all."""
        for link in list(self._links):
            if replica in (None, link.source, link.target):
                self.close(link)

    # For the precheck, on blocks that it has borrowed.

    def fill(self, link: LinkId, labels: dict[int, Label]) -> None:
        with self._using(link):
            fill(self.pool, labels)

    def compare(self, link: LinkId, labels: dict[int, Label]) -> Difference | None:
        with self._using(link):
            return first_difference(self.pool, labels)

    def zero(self, link: LinkId, blocks: Ints) -> None:
        owner = self.pool.shard.mapping.owner
        with self._using(link):
            self.pool.zero(owner.to_local(blocks[owner.owns(blocks)]))

    def _make_endpoint(self, link: LinkId, route: Route, sources: Sequence[Peer] | None) -> TransportEndpoint:
        if link.transport != "host":
            return self.pool.direct_endpoint(link.transport, route, is_source=sources is None)
        if sources is None:
            return HostEndpoint(self.pool.packer(route))
        peer, name = sources[route.source_rank], f"rank {route.source_rank} of {link.source}"
        return HostReceiver(
            self.pool.packer(route), lambda group, blocks: peer.ask(Transceiver.pack, link, route, group, blocks), name
        )

    def _find(self, link: LinkId) -> Endpoints:
        if (ends := self._links.get(link)) is None or ends.closed.is_set():
            raise TransferError(f"The link from {link.source} to {link.target} is closed.")
        return ends

    @contextmanager
    def _using(self, link: LinkId) -> Iterator[Endpoints]:
        with self._find(link).busy:
            yield self._find(link)
