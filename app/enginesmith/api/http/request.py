"""One HTTP request and its reply, on bare ASGI. Inference uses this in place of a framework."""

import asyncio
import time
from collections.abc import Callable, Iterable

import numpy as np
import orjson
from starlette.types import Message, Receive, Scope, Send

from enginesmith.api.http.body_sink import BODY_ARRIVED, BODY_SINK, BodySink
from enginesmith.api.http.joined_writes import JOINER
from enginesmith.core.errors import Overloaded, ServiceError, TooLarge
from enginesmith.core.tensors import Array

JSON = b"application/json"

Headers = Iterable[tuple[bytes, bytes]]


class ClientGone(ServiceError):
    status = 400
    default_code = "incomplete_request"


class BodyTimeout(ServiceError):
    status = 408
    default_code = "request_timeout"


class MemoryBudget:
    """The bytes of the request bodies that one API process holds."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0


class HttpRequest:
    def __init__(self, scope: Scope, receive: Receive, send: Send, budget: MemoryBudget) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.started = time.monotonic()
        self._receive = receive
        self._send = send
        self._budget = budget
        self._held = 0

    def declared_length(self) -> int | None:
        length = self.headers.get(b"content-length")
        return int(length) if length else None

    async def read_body(
        self, limit: int, seconds: float, allocate: Callable[[int], Array] | None = None
    ) -> Array:
        """As bytes in an array, which `allocate` provides where the length is known."""
        length = self.declared_length()
        if length is None:
            return np.frombuffer((await self._pump(None, limit, seconds)).grown, np.uint8)
        if length > limit:
            raise request_too_large(limit)
        self._require_room(length)
        body = allocate(length) if allocate else np.empty(length, np.uint8)
        await self._pump(body.data, limit, seconds)
        return body

    def hold(self, size: int) -> None:
        """Count memory that this request keeps until it is answered."""
        self._require_room(size)
        self._held += size
        self._budget.used += size

    def release(self) -> None:
        self._budget.used -= self._held
        self._held = 0

    async def reply(
        self, status: int, body: bytes, content_type: bytes, headers: Headers = ()
    ) -> None:
        start = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *headers]
        self.scope["state"][JOINER].keeps_next = self.scope["method"] != "HEAD"
        await self._send({"type": "http.response.start", "status": status, "headers": start})
        await self._send({"type": "http.response.body", "body": body})

    async def refuse(self, error: ServiceError) -> None:
        headers = [(name.encode(), value.encode()) for name, value in error_headers(error).items()]
        await self.reply(error.status, error_body(error), JSON, headers)

    def _require_room(self, size: int) -> None:
        others = self._budget.used - self._held
        if others and self._budget.used + size > self._budget.limit:
            raise Overloaded(
                "The service holds all the request data that it may. Try again shortly."
            )

    async def _pump(self, room: memoryview | None, limit: int, seconds: float) -> BodySink:
        """Bytes count as they arrive, so a client that only promises them uses no budget."""
        received = 0

        def admit(size: int) -> None:
            nonlocal received
            received += size
            if received > limit:
                raise request_too_large(limit)
            self.hold(size)

        sink = BodySink(admit, room)
        try:
            while True:
                message = await self._receive_by(self.started + seconds)
                if sink.failure:
                    raise sink.failure
                if message["type"] == "http.request":
                    sink.take(message["body"])
                if not message.get("more_body"):
                    # Room that is left over would still hold an earlier request's data.
                    if message["type"] != "http.request" or sink.room:
                        raise ClientGone("The client hung up before its request was complete.")
                    return sink
                self.scope[BODY_SINK] = sink
        except TimeoutError:
            raise BodyTimeout(f"The request's body did not arrive within {seconds:g} s.") from None
        finally:
            self.scope.pop(BODY_SINK, None)

    async def _receive_by(self, deadline: float) -> Message:
        if BODY_ARRIVED in self.scope:  # Most do so with their head, and a timer is costly.
            return await self._receive()
        async with asyncio.timeout(deadline - time.monotonic()):
            return await self._receive()


def request_too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The request is over the limit of {limit} bytes. Send fewer rows at a time, "
        "or raise ENGINESMITH_MAX_REQUEST_BYTES."
    )


def error_body(error: ServiceError) -> bytes:
    return orjson.dumps(error.body())


def error_headers(error: ServiceError) -> dict[str, str]:
    if error.status == 401:
        return {"www-authenticate": "Bearer"}
    return {"retry-after": "1"} if error.status == 429 else {}
