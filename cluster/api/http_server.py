"""The HTTP server of a gateway that listens itself, with the limits on connections that uvicorn has no setting for."""

import asyncio
import math
import socket
import ssl
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.middleware import headers_too_large

BACKLOG = 4096
STARTS_PER_TURN = 64
"""With fewer, a gateway that is busy writing tokens would let requests in more slowly than a replica takes them."""
ACCEPTS_PER_TURN = 32


class _ReadQueue:
    """Connections that wait to read on. One of them does in each turn of the event loop.

    Otherwise hundreds of uploads would each be read in every turn, and streams and new connections would wait for all.
    """

    def __init__(self) -> None:
        self._resumes: deque[Callable[[], None]] = deque()

    def add(self, resume: Callable[[], None]) -> None:
        if not self._resumes:
            asyncio.get_running_loop().call_soon(self._resume_first)
        self._resumes.append(resume)

    def _resume_first(self) -> None:
        resume = self._resumes.popleft()
        if self._resumes:
            asyncio.get_running_loop().call_soon(self._resume_first)
        resume()


class _QueuedFlow(FlowControl):
    """uvicorn's flow control, which pauses after each large piece of a body. This resumes through a queue."""

    def __init__(self, transport: asyncio.Transport, queue: _ReadQueue) -> None:
        super().__init__(transport)
        self._queue, self._is_queued = queue, False

    def resume_reading(self) -> None:
        if self.read_paused and not self._is_queued:
            self._is_queued = True
            self._queue.add(self._resume)

    def go_to_back(self) -> None:
        """Pauses reading until the queue has come round, as is due after bytes that were only discarded."""
        self.pause_reading()
        self.resume_reading()

    def _resume(self) -> None:
        self._is_queued = False
        super().resume_reading()


class _PacedStarts:
    """An app whose requests start a few in each turn of the event loop, in the order of their arrival.

    A request takes several turns to reach its replica. If a burst of thousands went through those turns together, the
    replica would idle and the streams under way would stand still until the last request had been parsed.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._starts = app, asyncio.Semaphore(STARTS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._starts.acquire()
        asyncio.get_running_loop().call_soon(self._starts.release)
        await self._app(scope, receive, send)


@dataclass
class _Listener:
    """The state that the connections of one server share."""

    limits: Callable[[], ApiLimits]
    idle: OrderedDict[asyncio.BaseTransport, None] = field(default_factory=OrderedDict)
    """The connections that have yet to send a whole request, the oldest first."""
    reads: _ReadQueue = field(default_factory=_ReadQueue)

    def add_idle(self, transport: asyncio.BaseTransport) -> None:
        self.idle[transport] = None
        self.idle.move_to_end(transport)
        while len(self.idle) > self.limits().idle_connections:
            self.idle.popitem(last=False)[0].close()


def http_server(app: ASGIApp, limits: Callable[[], ApiLimits], tls: ssl.SSLContext | None = None) -> uvicorn.Server:
    """Returns a server for the app, which follows `limits` as they change. Serve runs the app's lifespan."""
    protocol = partial(SilentProtocol, _Listener(limits))
    config = uvicorn.Config(
        _PacedStarts(app),
        http=cast(type[asyncio.Protocol], protocol),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
    )
    config.load()
    config.ssl = tls  # uvicorn's own settings take files, which it reads only once.
    return uvicorn.Server(config)


def copies_to_accept_on(listener: socket.socket) -> list[socket.socket]:
    """Returns the sockets to serve on, which all share the listener's backlog.

    uvloop accepts one connection on each in a turn. A turn that writes to a thousand streams takes tens of
    milliseconds, so on one socket a busy gateway would take only a few dozen connections a second.
    """
    return [listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))]


class SilentProtocol(asyncio.Protocol):
    """A connection until its first byte, when it becomes a LimitedProtocol.

    This is much cheaper to make, so a flood of silent connections does not overflow the kernel's backlog. Each overflow
    makes some other client wait a second for its connection.
    """

    def __init__(self, listener: _Listener, **options: Any) -> None:
        self._listener, self._options = listener, options
        self._connections = options["server_state"].connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._timer = asyncio.get_running_loop().call_later(self._listener.limits().idle_s, transport.abort)
        self._connections.add(self)
        self._listener.add_idle(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.idle.pop(self._transport, None)
        self._connections.discard(self)
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        self.connection_lost(None)
        self._transport.set_protocol(protocol := LimitedProtocol(self._listener, **self._options))
        protocol.connection_made(self._transport)
        protocol.data_received(data)

    def shutdown(self) -> None:
        """uvicorn calls this as the server stops."""
        self._transport.close()


class LimitedProtocol(HttpToolsProtocol):
    """One connection, which is closed if it keeps the server waiting or sends headers without end.

    uvicorn's keep-alive timeout begins only after a response, and any byte stops it. Its `limit_concurrency` would let
    one client's idle connections get all others a 503.
    """

    flow: _QueuedFlow

    def __init__(self, listener: _Listener, **options: Any) -> None:
        super().__init__(**options)
        self._listener, self._limits, self._idle = listener, listener.limits, listener.idle
        self._timer: asyncio.TimerHandle | None = None
        self._unconsumed_bytes = 0
        """The bytes that the parser holds back: unfinished headers or trailers, and pipelined requests."""
        self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _QueuedFlow(transport, self._listener.reads)
        self._become_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle.pop(self.transport, None)
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            self.flow.go_to_back()
            return
        self._unconsumed_bytes += len(data)
        super().data_received(data)
        if self._unconsumed_bytes > self._limits().header_bytes:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._note_consumed()
        if not self.flow.write_paused:
            self._stop_timer()  # The application times the body.

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._note_consumed()
        if not self._is_answering:
            self.flow.go_to_back()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._is_answering:
            self._idle.pop(self.transport, None)

    def on_response_complete(self) -> None:
        self.timeout_keep_alive = math.ceil(self._limits().idle_s)
        super().on_response_complete()
        if not self._is_answering:
            self._become_idle()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._is_answering:
            self._stop_timer()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _note_consumed(self) -> None:
        if not self.pipeline:
            self._unconsumed_bytes = 0

    def _become_idle(self) -> None:
        self._start_timer()
        self._listener.add_idle(self.transport)

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(self._limits().idle_s, self._expire, self.transport.get_write_buffer_size())

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _expire(self, unsent_before: int) -> None:
        """Drops the connection, unless its client is still reading a long response."""
        if 0 < self.transport.get_write_buffer_size() < unsent_before:
            self._start_timer()
        else:
            self.transport.abort()

    def _refuse_headers(self) -> None:
        """Answers 431 and discards what follows. Closing with bytes unread would reset the connection instead."""
        self._is_refused = True
        if self._is_answering or self.transport.is_closing():
            self.transport.abort()
            return
        response = headers_too_large(self._limits()).response("")
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\n%b\r\n%b" % (headers, bytes(response.body))
        )
        if self.transport.can_write_eof():  # TLS cannot close one direction.
            self.transport.write_eof()
