"""The transport that uvicorn writes to. It finds out whether the client reads, or is there."""

import asyncio
import fcntl
import socket
import struct
import termios
from collections.abc import Callable

Piece = bytes | memoryview

_OPENING = b"HTTP/1.1 "
_INT = struct.Struct("i")


class Sender:
    def __init__(self, transport: asyncio.Transport, has_unread: Callable[[], bool]) -> None:
        """Wraps the transport. `has_unread` tells whether the client may still be sending."""
        self._transport = transport
        self._has_unread = has_unread
        self.get_extra_info = transport.get_extra_info
        self.is_closing = transport.is_closing
        # The next write waits for the one after it, as two would wake the client twice.
        self.holds_head = False
        self._head = b""
        self._sent_early = 0
        self._unread = 0
        # The client has closed its sending side.
        self.has_ended = False
        # We have closed ours, and discard what still comes.
        self.is_lingering = False
        self.may_linger = True

    def write(self, data: Piece) -> None:
        if self._sent_early:
            data, self._sent_early = data[self._sent_early :], 0
        if self.holds_head:
            self.holds_head, self._head = False, bytes(data)
            return
        if self._head:
            data, self._head = self._head + data, b""
        if not (self.is_lingering or self.is_closing()):
            self._transport.write(data)

    def pause_reading(self) -> None:
        if not (self.has_ended or self.is_lingering or self.is_closing()):
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if not (self.has_ended or self.is_closing()):
            self._transport.resume_reading()

    def close(self) -> None:
        """Lingers while bytes may come, as those would reset the connection and lose the reply."""
        if self.is_lingering or self.is_closing():
            return
        if self.has_ended or not (self.may_linger and self._has_unread()):
            self._transport.close()
            return
        self.is_lingering = True
        self.resume_reading()
        if self._transport.can_write_eof():
            self._transport.write_eof()

    def open_early(self) -> None:
        """Sends the bytes that every reply begins with.

        A client that has hung up resets the connection in return, which tells it from one that has
        only closed its sending side.
        """
        self._transport.write(_OPENING)
        self._sent_early = len(_OPENING)

    def watch_for_reset(self, seconds: float = 0.001) -> None:
        """Polls for a reset, as the loop no longer listens to a socket that has ended."""
        if self.is_closing():
            return
        if self.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            loop = asyncio.get_running_loop()
            loop.call_later(seconds, self.watch_for_reset, min(2 * seconds, 1))

    def unread_bytes(self) -> int:
        """Counts what was written and has not reached the client, in the kernel too."""
        # Under TLS, the socket is gone one turn of the loop before the protocol is told so.
        if (ours := self.get_extra_info("socket")) is None or ours.fileno() < 0:
            return 0
        (in_kernel,) = _INT.unpack(fcntl.ioctl(ours.fileno(), termios.TIOCOUTQ, bytes(_INT.size)))
        return self._transport.get_write_buffer_size() + int(in_kernel)

    def has_moved(self) -> bool:
        """Tells whether the client has read anything since the last call."""
        before, self._unread = self._unread, self.unread_bytes()
        return self._unread != before
