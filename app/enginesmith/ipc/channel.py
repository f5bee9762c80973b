"""Typed messages on a socket, for a process that has an event loop."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

from enginesmith.system.frames import FrameReader, append_frame

_CREDENTIALS = struct.Struct("3i")


def is_from_this_user(connection: socket.socket) -> bool:
    """Checks who has connected, as an abstract socket has no file permissions."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class Channel(asyncio.Protocol):
    """One end of a connection between two of our processes."""

    def __init__(self, kind: Any, on_message: Callable[[Any], None]) -> None:
        self._reader = FrameReader(kind)
        self._on_message = on_message
        self._transport: asyncio.Transport | None = None
        self._unsent = bytearray()
        self._items: list[object] = []
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def open(self, connected: socket.socket) -> "Channel":
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connected)
        return self

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def send(self, message: object) -> None:
        if self._items:
            self._seal()
        append_frame(self._unsent, message)
        self._flush()

    def send_soon(self, item: object) -> None:
        """Sends it in one list with all the others of this turn of the loop."""
        if not self._items:
            asyncio.get_running_loop().call_soon(self._flush)
        self._items.append(item)

    def close(self) -> None:
        self._flush()
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def _seal(self) -> None:
        append_frame(self._unsent, self._items)
        self._items.clear()

    def _flush(self) -> None:
        if self._items:
            self._seal()
        if self._transport is None:  # Messages wait until it is open.
            return
        data, self._unsent = self._unsent, bytearray()
        if data and not self._transport.is_closing():
            self._transport.write(data)
