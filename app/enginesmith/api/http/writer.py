"""The sending side of a connection, which finds out whether the client reads, or is there."""

import asyncio
import fcntl
import socket
import struct
import termios
from collections.abc import Sequence
from email.utils import formatdate
from http import HTTPStatus

Piece = bytes | memoryview

_OPENING = b"HTTP/1.1 "
_STATUS = {status.value: b"%d %b" % (status, status.phrase.encode()) for status in HTTPStatus}
# Up to this size, one copy is cheaper than a write of several pieces.
_JOINED_BYTES = 16 * 1024
_INT = struct.Struct("i")


class Writer:
    # The server sets it each second.
    date = formatdate(usegmt=True).encode()

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(0)
        self._opening = _OPENING
        self._unread = 0
        # While the kernel has no room for what was written.
        self.blocked: asyncio.Future[None] | None = None

    def head(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
        opening, self._opening = self._opening, _OPENING
        lines = b"\r\n".join(map(b": ".join, headers))
        if lines and not lines.count(b"\n") == lines.count(b"\r") == len(headers) - 1:
            raise ValueError("A header holds a line break.")
        ending = b"\r\n\r\n" if lines else b"\r\n"
        return b"%b%b\r\ndate: %b\r\n%b%b" % (opening, _STATUS[status], self.date, lines, ending)

    def write(self, *pieces: Piece) -> None:
        if self._transport.is_closing():
            return
        if sum(map(len, pieces)) <= _JOINED_BYTES:
            self._transport.write(b"".join(pieces))
        else:
            self._transport.writelines(pieces)

    def open_early(self) -> None:
        """Send the bytes that every reply begins with. A client that has hung up resets the
        connection in return, which tells it from one that has only closed its sending side."""
        self.write(self._opening)
        self._opening = b""

    def is_reset(self) -> bool:
        connection = self._transport.get_extra_info("socket")
        return bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def has_moved(self) -> bool:
        """Whether the client has read any since the last call, or has nothing to catch up on."""
        before, self._unread = self._unread, 0
        if self.blocked:
            descriptor = self._transport.get_extra_info("socket").fileno()
            (in_kernel,) = _INT.unpack(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(_INT.size)))
            self._unread = self._transport.get_write_buffer_size() + in_kernel
        return not self._unread or self._unread != before

    def block(self) -> None:
        self.blocked = asyncio.get_running_loop().create_future()

    def unblock(self) -> None:
        blocked, self.blocked, self._unread = self.blocked, None, 0
        if blocked:
            blocked.set_result(None)
