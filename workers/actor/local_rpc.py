"""Calls to an actor on the same machine, over a Unix socket.

A call through Ray changes threads several times on each side, which adds milliseconds to a request on its way in and
again to its first token. Here a method may also answer early and often, from any thread, with no change of threads.

The socket is abstract, so it leaves no file and no other machine can reach it. What it carries is pickled, so each end
deals only with processes of its own user.
"""

import asyncio
import os
import pickle
import secrets
import socket
import struct
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

from shardline.models.errors import ShardlineError

Method = Callable[..., Awaitable[Any]]
HEADER = struct.Struct("Q?")  # A part's length, and whether it is the pickle, which ends a message.
LARGE_BYTES = 2**16
SEND_BUFFER_BYTES = 2**22
"""A busy event loop sends one bufferful in each turn, and a picture is megabytes. The kernel may grant less."""
CREDENTIALS = struct.Struct("iII")  # Process, user and group.


class AnswerWriter:
    """Writes to one caller. It never waits, and wakes the event loop only if the caller has fallen behind."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._loop = connection, asyncio.get_running_loop()
        self._unsent, self._lock = bytearray(), threading.Lock()

    def send(self, answer: object, ends_call: bool = False) -> None:
        """Send an answer from any thread. It is dropped if the caller has gone."""
        pickled = pickle.dumps((answer, ends_call), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            is_behind = bool(self._unsent)
            self._unsent += HEADER.pack(len(pickled), True) + pickled
            if not is_behind and not self._write():
                self._loop.call_soon_threadsafe(self._catch_up)

    def close(self) -> None:
        with self._lock:
            self._loop.remove_writer(self._connection)
            self._connection.close()
            self._unsent.clear()

    def _catch_up(self) -> None:
        with self._lock:
            if self._unsent:
                if self._write():
                    self._loop.remove_writer(self._connection)
                else:
                    self._loop.add_writer(self._connection, self._catch_up)

    def _write(self) -> bool:
        """Write what the socket has room for, and return whether nothing is left."""
        try:
            del self._unsent[: self._connection.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        return not self._unsent


class LocalRpcServer:
    """The actor's end of the socket. Its methods run on the event loop that serves it."""

    def __init__(self, *methods: Method, streaming: Collection[Method] = ()) -> None:
        """A `streaming` method is also given `answer_early`, which it may keep and call from any thread."""
        self.address = f"\0shardline-{secrets.token_hex(16)}"
        self._methods = {method.__name__: method for method in (*methods, *streaming)}
        self._streaming = {method.__name__ for method in streaming}

    async def serve(self) -> None:
        """Answer calls until this task is cancelled."""
        with (
            socket.create_server(self.address, family=socket.AF_UNIX) as listener,
            closing(await asyncio.start_unix_server(self._answer, sock=listener)),
        ):
            await asyncio.Event().wait()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = socket.socket(fileno=os.dup(writer.get_extra_info("socket").fileno()))
        connection.setblocking(False)
        with closing(writer), closing(AnswerWriter(connection)) as answers, suppress(ConnectionError):
            if not _is_own_user(connection):
                return
            while True:
                name, arguments = await _read(reader)
                options = {"answer_early": answers.send} if name in self._streaming else {}
                try:
                    answer = await self._methods[name](*arguments, **options)
                except ShardlineError as error:
                    answer = error
                answers.send(answer, ends_call=True)


@asynccontextmanager
async def connect_local(address: str, name: str, ray_fallback: Method) -> AsyncIterator[Method]:
    """Yield the actor's method of that name, or `ray_fallback` if the socket cannot be reached.

    The method takes one call at a time. A call raises the method's ShardlineError, or ConnectionError if the actor has
    gone. No call may follow a cancelled one. After an early answer, the next call only waits for the method's next.
    """
    if (connection := _connect(address)) is None:
        yield ray_fallback
        return
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    has_ended = True

    async def call(*arguments: Any) -> Any:
        nonlocal has_ended
        if writer.is_closing():
            raise ConnectionResetError
        if has_ended:
            _write(writer, (name, arguments))
        answer, has_ended = await _read(reader)
        if isinstance(answer, ShardlineError):
            raise answer
        return answer

    with closing(writer):
        yield call


def _connect(address: str) -> socket.socket | None:
    try:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    except OSError:  # Clients have taken every file that the process may open.
        return None
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    if connection.connect_ex(address) == 0 and _is_own_user(connection):
        return connection
    connection.close()
    return None


def _is_own_user(connection: socket.socket) -> bool:
    _, user, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return bool(user == os.geteuid())


def _write(writer: asyncio.StreamWriter, message: object) -> None:
    """Write a call without draining. The caller waits for its answer, so at most one is buffered.

    Large read-only arrays, such as pixels, go ahead of the pickle from where they lie. Copying them all into it, and
    out again, would keep the GIL from the streams at one end and from the engine at the other.
    """
    parts: list[bytes | memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes < LARGE_BYTES or not view.readonly:
            return True
        parts.extend([HEADER.pack(view.nbytes, False), view])
        return False

    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_pickle)
    writer.writelines([*parts, HEADER.pack(len(pickled), True) + pickled])


async def _read(reader: asyncio.StreamReader) -> Any:
    buffers: list[bytes] = []
    try:
        while True:
            length, is_pickle = HEADER.unpack(await reader.readexactly(HEADER.size))
            part = await reader.readexactly(length)
            if is_pickle:
                return pickle.loads(part, buffers=buffers)
            buffers.append(part)
    except asyncio.IncompleteReadError:
        raise ConnectionResetError from None
