"""One HTTP request and its reply, on bare ASGI. Inference uses this in place of a framework."""

import time
from collections.abc import Callable, Iterable

import numpy as np
import orjson
from starlette.types import Scope, Send

from enginesmith.api.budget import Holding, MemoryBudget
from enginesmith.api.http.exchange import EXCHANGE, BodySink, Exchange
from enginesmith.api.http.writer import Piece
from enginesmith.api.text.errors import error_form
from enginesmith.core.errors import ServiceError, TooLarge
from enginesmith.core.tensors import Array

JSON = b"application/json"

Body = bytes | list[Piece]
Headers = Iterable[tuple[bytes, bytes]]


class ClientGone(ServiceError):
    status = 400
    default_code = "incomplete_request"


class BodyTimeout(ServiceError):
    status = 408
    default_code = "request_timeout"


class HttpRequest:
    def __init__(self, scope: Scope, send: Send, bodies: MemoryBudget, replies: MemoryBudget):
        self.scope = scope
        self.exchange: Exchange = scope[EXCHANGE]
        self.headers = self.exchange.headers
        self.started = time.monotonic()
        self._send = send
        self._replies = replies
        self._holding = Holding(bodies)
        # `hold` counts memory that this request keeps until it is answered.
        self.hold, self.release = self._holding.add, self._holding.release

    async def read_body(
        self, limit: int, seconds: float, allocate: Callable[[int], Array] | None = None
    ) -> Array:
        """As bytes in an array, which `allocate` provides for a large body of known length."""
        exchange = self.exchange
        if exchange.is_whole and len(exchange.body) <= limit:
            self.hold(len(exchange.body))
            return np.frombuffer(exchange.body, np.uint8)
        if b"content-length" not in self.headers:
            return np.frombuffer((await self._fill(None, limit, seconds)).grown, np.uint8)
        if (length := int(self.headers[b"content-length"])) > limit:
            raise request_too_large(limit)
        self._holding.require_room(length)
        body = allocate(length) if allocate else np.empty(length, np.uint8)
        await self._fill(body.data, limit, seconds)
        return body

    async def reply(
        self, status: int, body: Body, content_type: bytes, headers: Headers = ()
    ) -> None:
        size = len(body) if isinstance(body, bytes) else sum(map(len, body))
        start = [(b"content-type", content_type), (b"content-length", b"%d" % size), *headers]
        self.release()
        with Holding(self._replies) as unread:
            unread.count(size)
            await self._send({"type": "http.response.start", "status": status, "headers": start})
            await self._send({"type": "http.response.body", "body": body})

    async def refuse(self, error: ServiceError) -> None:
        headers = [(name.encode(), value.encode()) for name, value in error_headers(error).items()]
        await self.reply(error.status, error_body(error, self.scope["path"]), JSON, headers)

    async def _fill(self, room: memoryview | None, limit: int, seconds: float) -> BodySink:
        """Bytes count as they arrive, so a client that only promises them uses no budget."""
        received = 0

        def admit(size: int) -> None:
            nonlocal received
            received += size
            if received > limit:
                raise request_too_large(limit)
            self.hold(size)

        sink = BodySink(admit, room)
        await self.exchange.fill(sink, self.started + seconds - time.monotonic())
        if sink.failure:
            raise sink.failure
        if self.exchange.is_gone:
            raise ClientGone("The client hung up before its request was complete.")
        # Room that is left over would still hold an earlier request's data.
        if sink.room or not self.exchange.is_whole:
            raise BodyTimeout(f"The request's body did not arrive within {seconds:g} s.")
        return sink


def request_too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The request is over the limit of {limit} bytes. Send fewer rows at a time, "
        "or raise ENGINESMITH_MAX_REQUEST_BYTES."
    )


def error_body(error: ServiceError, path: str = "") -> bytes:
    return orjson.dumps(error_form(error, path))


def error_headers(error: ServiceError) -> dict[str, str]:
    if error.status == 401:
        return {"www-authenticate": "Bearer"}
    return {"retry-after": "1"} if error.status == 429 or error.code == "too_many_files" else {}
