"""Sends an answer, whole or as server-sent events, and ends its generations however the connection ends."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline.cluster.api.answer import Answer, Choice, Usage
from shardline.cluster.api.errors import ApiError
from shardline.models.errors import ShardlineError

KEEP_ALIVE = b": keep-alive\n\n"


class WireFormat(Protocol):
    """How a route writes one answer. All but `body` return finished events."""

    def body(self, choices: Sequence[Choice], texts: Sequence[str], usage: Usage) -> bytes: ...

    def opening(self, choices: Sequence[Choice]) -> bytes: ...

    def chunk(self, choice: Choice, text: str) -> bytes:
        """Called for nearly every token."""

    def closing(self, usage: Usage) -> bytes: ...

    def failure(self, error: ApiError) -> bytes: ...


class PlainReply(Response):
    def __init__(self, answer: Answer, wire: WireFormat) -> None:
        super().__init__()
        self._answer, self._wire = answer, wire

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(self._answer, self._reply(scope, receive, send), receive)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        pieces: list[list[str]] = [[] for _ in answer.choices]

        async def collect(choice: Choice, text: str) -> None:
            pieces[choice.index].append(text)

        answer.start()
        await answer.run(collect)
        body = self._wire.body(answer.choices, ["".join(texts) for texts in pieces], answer.usage())
        await Response(body, media_type="application/json")(scope, receive, send)


class StreamedReply(Response):
    def __init__(self, answer: Answer, wire: WireFormat, silent_seconds: float) -> None:
        super().__init__()
        self._answer, self._wire, self._silent_seconds = answer, wire, silent_seconds
        self._has_spoken = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(self._answer, self._reply(send), receive)

    async def _reply(self, send: Send) -> None:
        answer, wire = self._answer, self._wire

        async def emit(choice: Choice, text: str) -> None:
            self._has_spoken = True
            await send({"type": "http.response.body", "body": wire.chunk(choice, text), "more_body": True})

        answer.start()  # Before the headers, so that a refusal still gets its own status.
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if opening := wire.opening(answer.choices):
            await send({"type": "http.response.body", "body": opening, "more_body": True})
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            await answer.run(emit)
            last = wire.closing(answer.usage())
        except ShardlineError as error:
            answer.close()
            last = wire.failure(ApiError.of(error))
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _keep_alive(self, send: Send) -> None:
        """Looks twice in each period, which spares the tokens a timer of their own."""
        while True:
            self._has_spoken = False
            await asyncio.sleep(self._silent_seconds / 2)
            if not self._has_spoken:
                await send({"type": "http.response.body", "body": KEEP_ALIVE, "more_body": True})


async def _while_connected(answer: Answer, reply: Coroutine[Any, Any, None], receive: Receive) -> None:
    """A queued or plain request writes nothing that could fail, so only listening finds its client gone."""
    replying, listening = asyncio.create_task(reply), asyncio.create_task(_wait_for_disconnect(receive))
    try:
        done, _ = await asyncio.wait((replying, listening), return_when=asyncio.FIRST_COMPLETED)
        if replying in done:
            replying.result()
    finally:
        replying.cancel()
        listening.cancel()
        answer.close()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
