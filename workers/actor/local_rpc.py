"""Calls to an actor on the same machine, over a Unix socket.

A call through Ray changes threads several times on each side, which adds milliseconds to a request on its way in and
again to its first token. The socket is abstract, so it leaves no file and no other machine can reach it. What it
carries is pickled, so each end deals only with processes of its own user.
"""

import asyncio
import os
import pickle
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

from shardline.models.errors import ShardlineError

Method = Callable[..., Awaitable[Any]]
HEADER = struct.Struct("Q?")  # A part's length, and whether it is the pickle, which ends a message.
LARGE_BYTES = 2**16
SEND_BUFFER_BYTES = 2**22
"""A busy event loop sends one bufferful in each turn, and a picture is megabytes. The kernel may grant less."""
CREDENTIALS = struct.Struct("iII")  # Process, user and group.


class LocalRpcServer:
    """The actor's end of the socket. Its methods run on the event loop that serves it."""

    def __init__(self, *methods: Method) -> None:
        self.address = f"\0shardline-{secrets.token_hex(16)}"
        self._methods = {method.__name__: method for method in methods}

    async def serve(self) -> None:
        """Answer calls until this task is cancelled."""
        with (
            socket.create_server(self.address, family=socket.AF_UNIX) as listener,
            closing(await asyncio.start_unix_server(self._answer, sock=listener)),
        ):
            await asyncio.Event().wait()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            if not _is_own_user(writer.get_extra_info("socket")):
                return
            while True:
                name, arguments = await _read(reader)
                try:
                    answer = await self._methods[name](*arguments)
                except ShardlineError as error:
                    answer = error
                if not writer.is_closing():
                    _write(writer, answer)


@asynccontextmanager
async def connect_local(address: str, name: str, ray_fallback: Method) -> AsyncIterator[Method]:
    """Yield the actor's method of that name, or `ray_fallback` if the socket cannot be reached.

    The method takes one call at a time. A call raises the method's ShardlineError, or ConnectionError if the actor has
    gone. No call may follow a cancelled one.
    """
    if (connection := _connect(address)) is None:
        yield ray_fallback
        return
    reader, writer = await asyncio.open_unix_connection(sock=connection)

    async def call(*arguments: Any) -> Any:
        if writer.is_closing():
            raise ConnectionResetError
        _write(writer, (name, arguments))
        if isinstance(answer := await _read(reader), ShardlineError):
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
    """Write a message without draining. Each end waits for the other's next, so at most one is buffered.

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
