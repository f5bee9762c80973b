"""A short cut for request bodies, from the socket to where a handler wants them."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from enginesmith.core.errors import ServiceError

# A handler may put a BodySink here, in its scope, to take the rest of the body as it arrives.
BODY_SINK = "enginesmith.body_sink"
# In the scope of a request whose whole body has been read from the socket.
BODY_ARRIVED = "enginesmith.body_arrived"


class BodySink:
    """Fills `room` or, for a body of unknown length, `grown`. `admit` may refuse more bytes."""

    def __init__(self, admit: Callable[[int], None], room: memoryview | None) -> None:
        self._admit = admit
        self.room = room
        self.grown = bytearray()
        self.failure: ServiceError | None = None

    def take(self, chunk: bytes, is_in_place: bool = False) -> None:
        size = len(chunk)
        self._admit(size)
        if self.room is None:
            self.grown += chunk
            return
        if not is_in_place:
            self.room[:size] = chunk
        self.room = self.room[size:]


class Receiver(Protocol):
    def next_buffer(self) -> memoryview: ...
    def data_received(self, data: bytes) -> None: ...
    def connection_lost(self, exc: Exception | None) -> None: ...
    def pause_writing(self) -> None: ...
    def resume_writing(self) -> None: ...


class DirectReader(asyncio.BufferedProtocol):
    """Lets a plain protocol choose the memory that the kernel writes into."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._buffer: memoryview | None = None

    def get_buffer(self, sizehint: int) -> memoryview:
        self._buffer = self._receiver.next_buffer()
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        buffer, self._buffer = self._buffer, None  # Or an idle connection would keep a body.
        self._receiver.data_received(buffer[:nbytes])  # type: ignore[arg-type, index]

    def connection_lost(self, exc: Exception | None) -> None:
        self._buffer = None
        self._receiver.connection_lost(exc)

    def pause_writing(self) -> None:
        self._receiver.pause_writing()

    def resume_writing(self) -> None:
        self._receiver.resume_writing()
