"""The limit on the memory that requests with many choices, images or recordings hold in a gateway.

A request counts once against `waiting_requests`, however many choices it has. What it holds beyond a request of one
choice is estimated and counted here instead, so that a client's batches never cost an ordinary request its place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.served_model import Overloaded

# These are the approximate sizes of the Python objects.
CHOICE_BYTES = 2048
TOKEN_BYTES = 40
LOGPROB_BYTES = 128
HEADROOM = 1.25
"""A request needs this much more room than it takes, so large ones always leave room for smaller ones."""


class ModelResponse(Response):
    """A response that waits for a model."""

    batch_bytes = 0
    """An estimate of what it holds for its echoes, and for each prompt and choice but the first."""
    image_bytes = 0
    """The size of its decoded images, which it keeps so that it can be resumed on another replica."""


def check_batch_bytes(num_bytes: int, limits: ApiLimits, param: str) -> None:
    """Refuses a request that would not be admitted even if it were alone."""
    if num_bytes * HEADROOM > limits.batch_bytes:
        message = (
            f"The prompts and choices of this request need more than the {limits.batch_bytes:,} bytes that this server "
            "has for them. Send them in several requests."
        )
        raise ApiError(400, message, param=param, code="request_too_large")


@dataclass
class BatchMemory:
    """The bytes that the requests under way in one gateway count against the limits on what they hold."""

    held: int = 0
    held_images: int = 0
    held_audio: int = 0

    @contextmanager
    def holding_audio(self, num_bytes: int, limits: ApiLimits) -> Iterator[None]:
        if self.held_audio >= limits.held_audio_bytes:
            raise Overloaded("Too many recordings are under way. Try again shortly.")
        self.held_audio += num_bytes
        try:
            yield
        finally:
            self.held_audio -= num_bytes


class BatchResponse(Response):
    """Sends a response if there is room for it, and counts its memory until it has been sent."""

    def __init__(self, response: ModelResponse, memory: BatchMemory, limits: ApiLimits) -> None:
        super().__init__()
        self._response, self._memory, self._limits = response, memory, limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_bytes, image_bytes = self._response.batch_bytes, self._response.image_bytes
        if image_bytes and self._memory.held_images >= self._limits.held_image_bytes:
            raise Overloaded("Too many requests with images are under way. Try again shortly.")
        if num_bytes and self._memory.held + num_bytes * HEADROOM > self._limits.batch_bytes:
            raise Overloaded("Too many requests with many prompts or choices are under way. Try again shortly.")
        self._memory.held += num_bytes
        self._memory.held_images += image_bytes
        try:
            await self._response(scope, receive, send)
        finally:
            self._memory.held -= num_bytes
            self._memory.held_images -= image_bytes
