"""Sends server-sent events, and keeps the connection alive while there are none."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Send

from shardline.cluster.api.errors import ApiError

KEEP_ALIVE = b": keep-alive\n\n"
HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class EventStream:
    def __init__(self, send: Send, silent_seconds: float) -> None:
        self._send, self._silent_seconds, self._has_spoken = send, silent_seconds, False

    def write(self, events: bytes) -> Awaitable[None]:
        self._has_spoken = True
        return self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def run(
        self, opening: bytes, produce: Callable[[], Awaitable[bytes]], failure: Callable[[ApiError], bytes]
    ) -> None:
        """Sends the whole response. `produce` writes the events, and returns the last ones."""
        await self._send({"type": "http.response.start", "status": 200, "headers": list(HEADERS)})
        if opening:
            await self.write(opening)
        keep_alive = asyncio.create_task(self._keep_alive())
        try:
            last = await produce()
        except Exception as error:
            last = failure(ApiError.of(error))
        finally:
            keep_alive.cancel()
        await self._send({"type": "http.response.body", "body": last})

    async def _keep_alive(self) -> None:
        """Sends a comment when the stream is silent. It looks twice in each period, so tokens need reset no timer."""
        while True:
            self._has_spoken = False
            await asyncio.sleep(self._silent_seconds / 2)
            if not self._has_spoken:
                await self.write(KEEP_ALIVE)
