"""Typed messages on a socket: a length, then MessagePack."""

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

import msgspec

_LENGTH = struct.Struct("<Q")
_ENCODER = msgspec.msgpack.Encoder()


def append_frame(buffer: bytearray, message: object) -> bytearray:
    start = len(buffer)
    _ENCODER.encode_into(message, buffer, start + _LENGTH.size)
    _LENGTH.pack_into(buffer, start, len(buffer) - start - _LENGTH.size)
    return buffer


class FrameReader:
    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._unread = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """The messages that `data` completes."""
        self._unread += data
        messages, start, available = [], 0, len(self._unread)
        with memoryview(self._unread) as view:
            while (body := start + _LENGTH.size) <= available:
                end = body + _LENGTH.unpack_from(view, start)[0]
                if end > available:
                    break
                messages.append(self._decode(view[body:end]))
                start = end
        del self._unread[:start]
        return messages


class Channel(asyncio.Protocol):
    """One end of a connection between two of our processes."""

    def __init__(self, kind: Any, on_message: Callable[[Any], None]) -> None:
        self._reader = FrameReader(kind)
        self._on_message = on_message
        self._transport: asyncio.Transport
        self._unsent = bytearray()
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def open(self, connected: socket.socket) -> "Channel":
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connected)
        return self

    def send(self, message: object) -> None:
        append_frame(self._unsent, message)
        self._flush()

    def send_soon(self, message: object) -> None:
        """In one write with all the others of this turn of the loop."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        append_frame(self._unsent, message)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def _flush(self) -> None:
        data, self._unsent = self._unsent, bytearray()
        if data and not self._transport.is_closing():
            self._transport.write(data)
