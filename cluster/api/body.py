"""Receives request bodies, within the limits on their time, their size and their size together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from starlette.requests import Request

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.offload import LARGE_BYTES, SMALL_BYTES
from shardline.cluster.served_model import Overloaded

PIECE_BYTES = 2**12
"""Smaller chunks are joined, since each object has an overhead."""
OBJECT_BYTES = 512
"""About what a JSON object takes once it has been validated."""
PLAIN_BYTE_WORK, MARK_WORK = 1 / 32, 4
"""In the terms of `offload`, what parsing costs for a byte of text or numbers, and for a quote or a bracket."""


@dataclass
class RawBody:
    """A body in the pieces in which it came. One growing buffer for each of many bodies would fragment the heap."""

    timeout: asyncio.Timeout
    turn: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Holds its turn to be parsed, if it is large."""
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0
    num_objects: int = 0
    """No less than its JSON objects, once it has been taken."""

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.pieces and len(self.pieces[-1]) < PIECE_BYTES:
            self.pieces[-1] += chunk
        else:
            self.pieces.append(chunk)

    def json_work(self) -> int:
        """Returns how costly the body is to parse, for `offload`. A long prompt among few items needs no thread."""
        if self.size > SMALL_BYTES:
            return self.size
        num_marks = sum(piece.count(mark) for piece in self.pieces for mark in b'"[{')
        return min(self.size, int(PLAIN_BYTE_WORK * self.size) + MARK_WORK * num_marks)

    def take(self) -> bytes:
        """Returns the whole body, and lets go of the pieces."""
        pieces, self.pieces = self.pieces, []
        self.num_objects = sum(piece.count(b"{") for piece in pieces)
        return b"".join(pieces)


class BodyReceiver:
    """The bodies that one gateway holds, from their first byte until they have been tokenized.

    When they outgrow `receiving_bytes` the largest is refused, so a client that fills the room keeps no smaller request
    out.
    """

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Timeout, int] = {}
        """The bytes of each body, under the timeout that can end its request."""
        self._total = 0
        # A parsed body takes many times its size, so only a few large ones are parsed ahead of their tokenizing.
        self._large_turns, self._huge_turn = asyncio.Semaphore(4), asyncio.Semaphore(1)

    @asynccontextmanager
    async def receive(self, request: Request, limits: ApiLimits) -> AsyncIterator[RawBody]:
        """Yields the request's body once it is its turn to be parsed. The body is emptied afterwards."""
        if int(request.headers.get("content-length", 0)) > limits.body_bytes:
            raise _too_large(limits)
        raw = RawBody(timeout := asyncio.timeout(limits.receive_s))
        try:
            async with timeout, raw.turn:
                self._sizes[timeout] = 0
                async for chunk in request.stream():
                    raw.add(chunk)
                    if raw.size > limits.body_bytes:
                        raise _too_large(limits)
                    self._count(timeout, len(chunk), limits)
                timeout.reschedule(None)
                if raw.size > SMALL_BYTES:
                    await raw.turn.enter_async_context(self._huge_turn if raw.size > LARGE_BYTES else self._large_turns)
                yield raw
        except TimeoutError:
            if timeout not in self._sizes:
                raise _crowded_out() from None
            message = f"The body did not arrive within this server's limit of {limits.receive_s:g} s."
            raise ApiError(408, message, code="body_timeout", headers={"Connection": "close"}) from None
        finally:
            self._total -= self._sizes.pop(timeout, 0)
            raw.pieces.clear()  # An error's traceback would keep them until the next garbage collection.

    async def end_turn(self, raw: RawBody, limits: ApiLimits) -> None:
        """Lets the next body be parsed while slow work is done for this one, whose objects are counted instead."""
        self._count(raw.timeout, min(OBJECT_BYTES * raw.num_objects, limits.body_bytes - raw.size), limits)
        await raw.turn.aclose()

    def _count(self, own: asyncio.Timeout, num_bytes: int, limits: ApiLimits) -> None:
        if own in self._sizes:
            self._sizes[own] += num_bytes
            self._total += num_bytes
        while self._total > max(limits.receiving_bytes, limits.body_bytes):
            largest = max(self._sizes, key=self._sizes.__getitem__)
            self._total -= self._sizes.pop(largest)
            if not largest.expired():
                largest.reschedule(0)
        if own not in self._sizes:
            raise _crowded_out()


def _too_large(limits: ApiLimits) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limits.body_bytes:,} bytes.", code="request_too_large")


def _crowded_out() -> Overloaded:
    return Overloaded("The server is receiving too many large bodies, and this is the largest. Try again shortly.")
