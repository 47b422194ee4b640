"""Sends an answer, whole or as server-sent events, and ends its generations however the connection ends."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline.cluster.api.batch_memory import ModelResponse
from shardline.cluster.api.connection import while_connected, within
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.offload import offload
from shardline.cluster.api.output.answer import Answer
from shardline.cluster.api.output.choice import Choice, Delta
from shardline.cluster.api.output.events import EventStream

LOGPROB_WORK_BYTES = 8
"""Writing a log-probability takes about as long as tokenizing this many bytes."""


class WireFormat(Protocol):
    """The way in which a route writes one answer. All methods but `body` return whole events, perhaps none."""

    def body(self, wholes: Sequence[Delta]) -> bytes: ...

    def opening(self) -> bytes: ...

    def chunk(self, choice: Choice, delta: Delta) -> bytes:
        """Returns the events for a delta. It is called for nearly every token, and on a thread for a large delta."""

    def closing(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes: ...


class Reply(ModelResponse):
    """The response of a route that generates."""

    def __init__(self, answer: Answer, wire: WireFormat, is_streamed: bool, limits: ApiLimits) -> None:
        super().__init__()
        self._answer, self._wire, self._is_streamed = answer, wire, is_streamed
        self._silent_seconds = limits.silent_seconds
        self._timeout_seconds = limits.request_timeout_s
        self.batch_bytes = answer.batch_bytes
        self.image_bytes = sum(item.data.nbytes for item in answer.choices[0].prompt.media)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._stream(send) if self._is_streamed else self._send_whole(scope, receive, send)
        try:
            await while_connected(reply, receive)
        finally:
            self._answer.close()

    @property
    def num_choices(self) -> int:
        return len(self._answer.choices)

    def start(self) -> None:
        self._answer.start()

    async def finish(self) -> None:
        """Is awaited when the answer is whole and written, before its end is sent."""

    async def whole(self) -> bytes:
        """Generates the answer, and returns it as one JSON document."""
        try:
            self.start()
            async with within(self._timeout_seconds):
                wholes = await self._answer.collect()
            work_bytes = sum(map(_work_bytes, self._answer.choices, wholes))
            body = await offload(work_bytes, lambda: self._wire.body(wholes))
            await self.finish()
            return body
        finally:
            self._answer.close()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Response(await self.whole(), media_type="application/json")(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        answer, wire, turn = self._answer, self._wire, asyncio.Lock()
        stream = EventStream(send, self._silent_seconds)

        async def emit(choice: Choice, delta: Delta) -> None:
            if delta.scores or delta.is_first:
                events = await offload(_work_bytes(choice, delta), lambda: wire.chunk(choice, delta))
            else:
                events = wire.chunk(choice, delta)
            if events:
                await stream.write(events)

        async def emit_in_turn(choice: Choice, delta: Delta) -> None:
            """Writes for one choice at a time, so that a slow reader has one chunk waiting and not one for each."""
            async with turn:
                await emit(choice, delta)

        async def produce() -> bytes:
            with closing(answer):
                async with within(self._timeout_seconds):
                    await answer.run(emit_in_turn if self.num_choices > 1 else emit)
            last = wire.closing()
            await self.finish()
            return last

        self.start()  # This comes before the headers, so that a refusal still gets its own status.
        await asyncio.sleep(0)  # The request leaves for its replica first, and the headers go while that works.
        await stream.run(wire.opening(), produce, wire.failure)


def _work_bytes(choice: Choice, delta: Delta) -> int:
    """Returns how costly the delta is to write, in the terms of `offload`. Text is little more than copied."""
    num_rows = len(delta.scores) + len(choice.prompt_logprobs)
    num_ids = len(delta.token_ids) + len(choice.prompt.token_ids) * (delta.is_first and choice.options.has_token_ids)
    num_logprobs = num_rows * (1 + (choice.prompt.sampling.num_logprobs or 0))
    return LOGPROB_WORK_BYTES * (1 + num_logprobs) + len(delta.text) // 64 + num_ids
