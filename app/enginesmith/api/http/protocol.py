"""Uvicorn's HTTP, with limits on a request's head, a short cut for bodies, and our errors."""

import asyncio

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from enginesmith.api.http.body_sink import BODY_ARRIVED, BODY_SINK, BodySink, DirectReader
from enginesmith.api.http.joined_writes import JOINER, Joiner
from enginesmith.core.errors import ServiceError

MAX_HEAD_BYTES = 64 * 1024

# All connections share these, as each read is parsed before the next. The first read of a
# request is short, so that most of a large body waits until its handler has room for it.
_BUFFER = memoryview(bytearray(256 * 1024))
_HEAD_BUFFER = _BUFFER[: 16 * 1024]


class Protocol(HttpToolsProtocol):
    # Of the request line and headers that are still arriving. None during a body.
    _head_bytes: int | None = 0
    _heads = 0
    _is_in_place = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_protocol(DirectReader(self))
        self.transport = Joiner(transport)  # type: ignore[assignment]
        self.app_state = {JOINER: self.transport}
        self._close_if_idle()

    def next_buffer(self) -> memoryview:
        self._is_in_place = False
        if self._head_bytes is not None:
            return _HEAD_BUFFER
        if (sink := self._sink()) and sink.room:
            self._is_in_place = True
            return sink.room
        return _BUFFER

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is None:
            self._unset_keepalive_if_required()
            self._parse(data)
            return
        heads = self._heads
        self._parse(data)
        if heads != self._heads:
            self._unset_keepalive_if_required()  # The timer runs on until a head is whole.
            if self._head_bytes is None and len(data) == len(_HEAD_BUFFER):
                self.flow.pause_reading()  # Until the handler asks for the body, or answers.
        elif self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                message = f"The URL and headers are over the limit of {MAX_HEAD_BYTES} bytes."
                self._refuse(431, message, "headers_too_large")

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes = None
        self._heads += 1
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._head_bytes = 0
            self.scope[BODY_ARRIVED] = True  # type: ignore[literal-required]
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        # Through `receive`, each chunk would be copied twice more, and pause the socket.
        if sink := self._sink():
            try:
                sink.take(body, self._is_in_place)
            except ServiceError as error:
                sink.failure = error
                super().on_body(b"")  # Wakes the handler.
        else:
            super().on_body(body)

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self._refuse_as_invalid()
            except httptools.HttpParserUpgrade as upgrade:
                # The parser skips the body of a request that offers another protocol, as
                # `curl --http2` does. So it reads that request again, without the offer.
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":
                    return self._refuse_as_invalid()
                lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def _sink(self) -> BodySink | None:
        sink = self.scope.get(BODY_SINK)
        return sink if isinstance(sink, BodySink) and not sink.failure else None

    def _close_if_idle(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def _refuse_as_invalid(self) -> None:
        self._refuse(400, "The request is not valid HTTP/1.1.", "bad_request")

    def _refuse(self, status: int, message: str, code: str) -> None:
        body = orjson.dumps(ServiceError(message, code).body())
        head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(STATUS_LINE[status] + head % len(body) + body)
        self.transport.close()
