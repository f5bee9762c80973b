"""One request on a connection, as ASGI sees it, with a short cut for its body."""

import asyncio
from collections.abc import Callable

from starlette.types import Message, Scope

from enginesmith.api.http.writer import Writer
from enginesmith.core.errors import ServiceError

# The key of the Exchange in its scope.
EXCHANGE = "enginesmith.exchange"

# Reading stops once this much of a body waits for its handler.
_WAITING_BYTES = 64 * 1024


class BodySink:
    """Fills `room` or, for a body of unknown length, `grown`. `admit` may refuse more bytes."""

    def __init__(self, admit: Callable[[int], None], room: memoryview | None) -> None:
        self._admit = admit
        self.room = room
        self.grown = bytearray()
        self.failure: ServiceError | None = None

    def take(self, chunk: bytes | bytearray | memoryview, is_in_place: bool = False) -> None:
        try:
            self._admit(size := len(chunk))
        except ServiceError as error:
            self.failure = error
            return
        if self.room is None:
            self.grown += chunk
            return
        if not is_in_place:
            self.room[:size] = chunk
        self.room = self.room[size:]


class Exchange:
    # The body's last byte has arrived.
    is_whole = False
    # The reply's head has been made, and its last byte written.
    has_begun = False
    is_answered = False
    is_gone = False
    # Cancelled if the client hangs up.
    task: "asyncio.Task[None] | None" = None
    sink: BodySink | None = None
    _is_asked_for = False
    _is_handed_over = False
    _is_chunked = False
    _head = b""
    _waiter: "asyncio.Future[None] | None" = None

    def __init__(
        self, scope: Scope, writer: Writer, read_on: Callable[[], None], keeps_alive: bool
    ) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.keeps_alive = keeps_alive
        # What has arrived, and has not been taken.
        self.body = bytearray()
        self._writer = writer
        self._read_on = read_on
        self._awaits_continue = self.headers.get(b"expect", b"").lower() == b"100-continue"
        scope[EXCHANGE] = self

    def takes_more(self) -> bool:
        """A large body waits in the kernel until its handler has room for it, or has answered."""
        return self.is_answered or (self._is_asked_for and len(self.body) < _WAITING_BYTES)

    def add_body(self, chunk: bytes | memoryview, is_in_place: bool = False) -> None:
        if self.sink:
            self.sink.take(chunk, is_in_place)
            if self.sink.failure:
                self.sink, self._is_asked_for = None, False
                self.wake()
        elif not self.is_answered:
            self.body += chunk
            self.wake()

    def lose(self) -> None:
        self.is_gone = True
        self.wake()
        if self.task and not self.is_answered:
            self.task.cancel()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def fill(self, sink: BodySink, seconds: float) -> None:
        """Until the body is whole, the sink refuses it, the client is gone or the time is up."""
        sink.take(self.body)
        self.body.clear()
        if sink.failure or self.is_whole or self.is_gone:
            return
        self.sink, timer = sink, asyncio.get_running_loop().call_later(seconds, self.wake)
        try:
            await self._wait()
        finally:
            self.sink = None
            timer.cancel()

    async def receive(self) -> Message:
        while not (self.is_gone or self.is_answered):
            if self.body or (self.is_whole and not self._is_handed_over):
                body, self._is_handed_over = bytes(self.body), self.is_whole
                self.body.clear()
                return {"type": "http.request", "body": body, "more_body": not self.is_whole}
            await self._wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        """Returns once the kernel has it all. A body may also be a list of pieces."""
        if self.is_gone:
            return
        if message["type"] == "http.response.start":
            self._begin(message["status"], message["headers"])
            if not self._is_chunked:
                return  # It leaves with the body, as two writes would wake the client twice.
            message = {"more_body": True}
        body, is_last = message.get("body", b""), not message.get("more_body")
        pieces = [] if self.scope["method"] == "HEAD" else body if type(body) is list else [body]
        if self._is_chunked:
            pieces = [b"%x\r\n" % len(body), body, b"\r\n"] if body else []
            pieces += [b"0\r\n\r\n"] * is_last
        self._writer.write(self._head, *pieces)
        self._head, self.is_answered = b"", is_last
        if is_last and not self.is_whole:
            self._read_on()  # Some clients read nothing until they have sent all.
        if self._writer.blocked:
            await asyncio.shield(self._writer.blocked)
        if is_last:
            self.wake()

    def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        has_body = self.scope["method"] != "HEAD" and status not in (204, 304)
        if has_body and b"content-length" not in dict(headers):
            self._is_chunked = self.scope["http_version"] == "1.1"
            headers = [*headers, *[(b"transfer-encoding", b"chunked")] * self._is_chunked]
        # Such a client may or may not send its body, so the next bytes could be either.
        self.keeps_alive &= self.is_whole or not self._awaits_continue
        if not self.keeps_alive:
            headers = [*headers, (b"connection", b"close")]
        self._head, self.has_begun = self._writer.head(status, headers), True

    async def _wait(self) -> None:
        if self._awaits_continue and not (self.is_whole or self.has_begun):
            self._awaits_continue = False
            self._writer.write(self._writer.head(100, ()))
        self._is_asked_for = True
        self._read_on()
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter
