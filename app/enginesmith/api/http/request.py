"""One HTTP request and its reply, on bare ASGI. Inference uses this in place of a framework."""

import asyncio
import time
from collections.abc import Iterable, Iterator

import numpy as np
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from enginesmith.api.budget import Holding, MemoryBudget
from enginesmith.api.http.connection import Connection
from enginesmith.api.http.errors import BodyTimeout, ClientGone, request_too_large
from enginesmith.api.http.sender import Piece
from enginesmith.api.stages import Stages
from enginesmith.core.tensors import Array
from enginesmith.ipc.shared_memory import Arena

JSON = b"application/json"
EVENT_STREAM = b"text/event-stream"
SERVER_TIMING = b"server-timing"

Body = bytes | list[Piece]
Headers = Iterable[tuple[bytes, bytes]]

# Up to this size, one copy is cheaper than a write of several pieces.
_JOINED_BYTES = 64 * 1024
# TLS takes a write of any size, so only between writes does it show that the client has stalled.
_WRITTEN_BYTES = 512 * 1024
# The last two keep a proxy from holding events back.
_EVENT_HEADERS = (
    (b"content-type", EVENT_STREAM),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class HttpRequest:
    # The reply's status, or 0 until the reply has begun.
    status = 0
    sends_events = False
    id = b""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        bodies: MemoryBudget,
        replies: MemoryBudget,
    ) -> None:
        self.stages = Stages()
        self.scope = scope
        # Without the root path, which uvicorn puts before it.
        self.path: str = scope["path"].removeprefix(scope["root_path"])
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._connection: Connection = scope["state"]["connection"]
        # uvicorn's own record of the request tells how much of the body has arrived.
        self._cycle: RequestResponseCycle = receive.__self__  # type: ignore[attr-defined]
        self._send = send
        self._replies = replies
        self._holding = Holding(bodies)
        # `hold` counts memory that this request keeps until it is answered.
        self.hold, self.release = self._holding.add, self._holding.release

    def cancel_on_hang_up(self) -> None:
        """Has the current task cancelled if the client hangs up before it is answered."""
        if self._cycle.disconnected:
            raise asyncio.CancelledError
        self._connection.protocol.cancels_on_hang_up = True

    async def read_body(
        self, limit: int, seconds: float, arena: Arena | None = None, aligned_at: int = 0
    ) -> Array:
        """Returns the body's bytes. A large one of known length goes into `arena`, if given.

        Bytes count in the budget as they arrive, so a client that only promises them uses none.
        """
        cycle = self._cycle
        if not cycle.more_body and len(cycle.body) <= limit:
            body, cycle.body = cycle.body, bytearray()
            self.hold(len(body))
            return np.frombuffer(body, np.uint8)
        deadline = self.stages.started + seconds
        try:
            if b"content-length" not in self.headers:
                async with asyncio.timeout(deadline - time.monotonic()):
                    return await self._read_chunks(limit)
            if (length := int(self.headers[b"content-length"])) > limit:
                raise request_too_large(limit)
            self._holding.require_room(length)
            room = arena.allocate(length, aligned_at) if arena else np.empty(length, np.uint8)
            await self._connection.fill(room.data, self.hold, deadline)
        except TimeoutError:
            raise BodyTimeout(f"The request's body did not arrive within {seconds:g} s.") from None
        return room

    async def reply(
        self, status: int, body: Body, content_type: bytes, headers: Headers = ()
    ) -> None:
        """Sends the reply. A large one counts in the budget until the client has nearly read it."""
        pieces: list[Piece] = [body] if isinstance(body, bytes) else body
        size = sum(map(len, pieces))
        head = [
            (b"content-type", content_type),
            (b"content-length", b"%d" % size),
            (b"x-request-id", self.id),
            (SERVER_TIMING, self.stages.server_timing()),
            *headers,
        ]
        self.status, send = status, self._send
        self.release()
        self._connection.sender.holds_head = not self._cycle.disconnected
        start = {"type": "http.response.start", "status": status, "headers": head}
        if size <= _JOINED_BYTES:
            await send(start)
            await send({"type": "http.response.body", "body": b"".join(pieces)})
            return
        with Holding(self._replies) as unread:
            unread.count(size)
            await send(start)
            for piece in _writes(pieces):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})

    async def send_event(self, data: list[Piece], name: bytes = b"") -> None:
        """Sends a server-sent event, whose data is one line. Waits while the client is behind."""
        await self._start_events()
        with Holding(self._replies) as unread:
            unread.count(sum(map(len, data)))
            event = b"".join([b"event: %b\n" % name if name else b"", b"data: ", *data, b"\n\n"])
            for piece in _writes([event]):
                await self.send({"type": "http.response.body", "body": piece, "more_body": True})

    async def end_events(self) -> None:
        await self._start_events()
        await self.send({"type": "http.response.body"})

    async def _start_events(self) -> None:
        if not self.sends_events:
            self.sends_events = True
            head = [*_EVENT_HEADERS, (SERVER_TIMING, self.stages.server_timing())]
            await self.send({"type": "http.response.start", "status": 200, "headers": head})

    async def send(self, message: Message) -> None:
        """Passes on a message of the framework's reply, or of an error's."""
        cycle, is_old = self._cycle, self.scope["http_version"] == "1.0"
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), (b"x-request-id", self.id)]
            if cycle.waiting_for_100_continue and cycle.more_body:
                cycle.keep_alive = False  # Its next bytes may be its body, or a new request.
            if is_old:
                cycle.chunked_encoding = False  # uvicorn would use chunks, which came with 1.1.
        elif is_old:
            cycle.expected_content_length = len(message.get("body", b""))
        await self._send(message)

    async def _read_chunks(self, limit: int) -> Array:
        body = bytearray()
        while (message := await self._cycle.receive())["type"] == "http.request":
            if len(body) + len(message["body"]) > limit:
                raise request_too_large(limit)
            self.hold(len(message["body"]))
            body += message["body"]
            if not message["more_body"]:
                return np.frombuffer(body, np.uint8)
        raise ClientGone


def _writes(pieces: list[Piece]) -> Iterator[Piece]:
    """Cuts up the large pieces. The first write is joined to the head, and so is a short one."""
    if len(pieces[0]) > _JOINED_BYTES:
        yield b""
    for piece in pieces:
        for start in range(0, len(piece), _WRITTEN_BYTES):
            yield memoryview(piece)[start : start + _WRITTEN_BYTES]
