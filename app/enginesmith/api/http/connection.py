"""One client's connection. It feeds uvicorn, except that it reads a large body in place."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from enginesmith.api.http.errors import ClientGone, HeadTooLarge
from enginesmith.api.http.protocol import Protocol
from enginesmith.core.errors import ServiceError

MAX_HEAD_BYTES = 80 * 1024

# All connections share it, as each read is parsed before the next.
_BUFFER = memoryview(bytearray(256 * 1024))
# A request's first read is short, so that most of a large body goes straight to its place.
_FIRST_READ = _BUFFER[: 16 * 1024]


@dataclass(slots=True)
class _Filling:
    room: memoryview
    # Counts the bytes that have arrived, or refuses them.
    admit: Callable[[int], None]
    deadline: float
    # Gets the error that has stopped it, if any.
    ended: "asyncio.Future[Exception | None]"


class Connection(asyncio.BufferedProtocol):
    """Reads a client's bytes.

    It wraps uvicorn's protocol, as the loop reads into the buffers of no subclass of that.
    """

    def __init__(
        self, opened: Callable[["Connection"], None], closed: Callable[..., None], **uvicorn: Any
    ) -> None:
        self._opened, self._closed = opened, closed
        uvicorn["app_state"] = {"connection": self}
        self.protocol = Protocol(**uvicorn)
        self._filling: _Filling | None = None
        # How many bytes of a body have yet to bypass the parser. With no filling, they are dropped.
        self._bypassing = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.protocol.connection_made(cast(asyncio.Transport, transport))
        self.sender = self.protocol.sender
        self._opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed(self)
        self._end_filling(ClientGone())
        self.protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self.protocol.pause_writing()

    def resume_writing(self) -> None:
        self.protocol.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._bypassing:
            return self._filling.room if self._filling else _BUFFER[: self._bypassing]
        protocol = self.protocol
        if protocol.is_in_body or protocol.is_refused:
            return _BUFFER
        if protocol.unparsed:
            return _FIRST_READ[: MAX_HEAD_BYTES - protocol.unparsed]
        return _FIRST_READ

    def buffer_updated(self, nbytes: int) -> None:
        protocol = self.protocol
        if protocol.is_refused or self.sender.is_lingering:
            return
        if self._bypassing:
            self._take_in_place(nbytes)
            return
        protocol.data_received(_BUFFER[:nbytes])  # type: ignore[arg-type]
        if protocol.unparsed >= MAX_HEAD_BYTES:
            message = f"The URL and headers are over the limit of {MAX_HEAD_BYTES} bytes."
            protocol.refuse(HeadTooLarge(message))
        elif protocol.is_in_body and protocol.cycle.body and not protocol.cycle.response_complete:
            protocol.flow.pause_reading()  # The rest waits in the kernel until it has a place.

    def eof_received(self) -> bool:
        """Returns True to keep the connection, for a client that may still wait for its answers."""
        protocol, sender = self.protocol, self.sender
        sender.has_ended = True
        if not protocol.answering or protocol.is_in_body or sender.is_lingering:
            return False
        if protocol.scheme == "https":  # The loop's TLS has no half-closed state.
            return False
        if not protocol.answering.response_started:
            sender.open_early()
        sender.watch_for_reset()
        return True

    async def fill(self, room: memoryview, admit: Callable[[int], None], deadline: float) -> None:
        """Reads the arriving body into `room`, which has its length. Raises TimeoutError."""
        cycle = self.protocol.cycle
        admit(arrived := len(cycle.body))
        room[:arrived] = cycle.body
        cycle.body.clear()
        if cycle.waiting_for_100_continue:
            cycle.waiting_for_100_continue = False
            self.sender.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        ended = self.protocol.loop.create_future()
        self._filling = _Filling(room[arrived:], admit, deadline, ended)
        self._bypassing = len(room) - arrived
        self.protocol.flow.resume_reading()
        try:
            if error := await ended:
                raise error
        finally:
            self._filling = None

    def expire_filling(self) -> None:
        if self._filling and self._filling.deadline < time.monotonic():
            self._end_filling(TimeoutError())

    def _take_in_place(self, size: int) -> None:
        self._bypassing -= size
        self.protocol.silent_seconds = 0
        if filling := self._filling:
            filling.room = filling.room[size:]
            try:
                filling.admit(size)
            except ServiceError as error:
                self._end_filling(error)
        if not self._bypassing:
            self._end_filling(None)
            self.protocol.end_bypassed_body()

    def _end_filling(self, error: Exception | None) -> None:
        filling, self._filling = self._filling, None
        if filling and not filling.ended.done():
            filling.ended.set_result(error)
