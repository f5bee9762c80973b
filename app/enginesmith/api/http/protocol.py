"""Extends uvicorn's HTTP/1.1 for pipelining, offers to upgrade, and broken requests.

This relies on uvicorn's internals, so pyproject.toml allows only the releases that were tested.
"""

import asyncio
from collections.abc import Sized
from contextvars import Context
from functools import partial
from typing import Any, cast

import httptools
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from enginesmith.api.http.errors import BadRequest, error_response
from enginesmith.api.http.sender import Sender
from enginesmith.core.errors import ServiceError

_STAND_IN = b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n"


class _Flow(FlowControl):
    """Reads nothing while requests wait their turn, so that they cannot pile up."""

    def __init__(self, transport: asyncio.Transport, waiting: Sized) -> None:
        super().__init__(transport)
        self._waiting = waiting

    def resume_reading(self) -> None:
        if not self._waiting:
            super().resume_reading()


class Protocol(HttpToolsProtocol):
    """Adds limits and hang-ups to uvicorn's HTTP protocol.

    In uvicorn, a *cycle* is one request with its reply, and `cycle` is the last one parsed.
    """

    answering: RequestResponseCycle | None = None
    # The task of `answering` is cancelled if the client hangs up.
    cancels_on_hang_up = False
    _task: "asyncio.Task[None] | None" = None
    # The body of `cycle` is still arriving.
    is_in_body = False
    is_refused = False
    # Bytes that the parser has taken, and keeps, since it last gave any.
    unparsed = 0
    # The server counts the seconds for which the client has owed us something.
    silent_seconds = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.socket_transport = transport
        self.sender = Sender(transport, self._has_unread)
        super().connection_made(cast(asyncio.Transport, self.sender))
        self.flow = _Flow(self.transport, self.pipeline)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lose_request()
        super().connection_lost(exc)
        # These refer back to this, and would keep it until a full collection.
        self.pipeline.clear()
        self.app_state.clear()
        del self.cycle, self.scope, self.transport, self.sender, self.flow

    def data_received(self, data: bytes) -> None:
        self.unparsed += len(data)
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as upgrade:
                # The parser skips the body of a request that offers another protocol, as
                # `curl --http2` does. So it reads that request again, without the offer.
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":
                    break
                lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
                lines += [b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
        self.refuse(BadRequest("The request is not valid HTTP/1.1."))

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_headers_complete(self)
            self.headers = []  # Or trailers, which no proxy has checked, would join them.
            self.is_in_body = True
            self.unparsed = self.silent_seconds = 0

    def on_body(self, body: bytes) -> None:
        self.unparsed = self.silent_seconds = 0
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        if self.is_in_body:
            self.is_in_body, self.unparsed = False, 0
            HttpToolsProtocol.on_message_complete(self)

    def on_response_complete(self) -> None:
        """Starts the next request. It sets no timer, as the server's sweep ends idle clients."""
        self.answering, self.cancels_on_hang_up, self.silent_seconds = None, False, 0
        if self.sender.is_lingering or self.sender.is_closing():
            return
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())
        elif self.sender.has_ended:
            self.sender.close()
        if self.flow.read_paused:
            self.flow.resume_reading()

    def end_bypassed_body(self) -> None:
        """Ends a request whose body did not pass through the parser, which still waits for it."""
        self.parser = httptools.HttpRequestParser(self)
        self.on_message_complete()

    def refuse(self, error: ServiceError) -> None:
        """Answers with the error after the whole requests that came before, and then closes."""
        self.is_refused = True
        if self.is_in_body and self.cycle.response_started:
            self._lose_request()
            self.sender.close()
            return
        if self.is_in_body and self.pipeline:
            self.pipeline.popleft()
        elif self.is_in_body:
            self._lose_request()
            self.cycle.response_complete = True
        # uvicorn only answers what it has parsed, so a request stands in for the broken one.
        self.app = partial(_send_error, error)
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(_STAND_IN)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self.answering = cycle
        self._task = self.loop.create_task(cycle.run_asgi(app), context=Context())

    def _lose_request(self) -> None:
        if cycle := self.answering:
            cycle.disconnected = True
            cycle.message_event.set()
            if self.cancels_on_hang_up and self._task:
                self._task.cancel()
        self.answering, self.cancels_on_hang_up = None, False

    def _has_unread(self) -> bool:
        return self.is_in_body or self.is_refused or bool(self.pipeline)


async def _send_error(error: ServiceError, scope: Scope, receive: Receive, send: Send) -> None:
    await error_response(error)(scope, receive, send)
