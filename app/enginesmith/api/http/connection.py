"""One client's HTTP/1.1 connection: it parses requests, and answers them in their order."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import cast
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp

from enginesmith.api.http.exchange import EXCHANGE, Exchange
from enginesmith.api.http.request import JSON, error_body, error_headers
from enginesmith.api.http.writer import Writer
from enginesmith.core.errors import ServiceError

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 80 * 1024

# All connections share it, as each read is parsed before the next.
_BUFFER = memoryview(bytearray(256 * 1024))
# A request's first read is short, so that most of a large body goes straight to its place.
_FIRST_READ_BYTES = 16 * 1024
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class BadRequest(ServiceError):
    status = 400
    default_code = "bad_request"


class HeadTooLarge(ServiceError):
    status = 431
    default_code = "headers_too_large"


class Connection(asyncio.BufferedProtocol):
    def __init__(
        self, app: ASGIApp, opened: Callable[["Connection"], None], closed: Callable[..., None]
    ) -> None:
        self._app, self._opened, self._closed = app, opened, closed
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._headers = b"", list[tuple[bytes, bytes]]()
        # The first is being answered.
        self.exchanges: deque[Exchange] = deque()
        self._task: asyncio.Task[None] | None = None
        # The one whose body is arriving, and how much of that is to come if it was declared.
        self._incoming: Exchange | None = None
        self._undelivered = 0
        # Bytes that the parser has taken, and keeps, since it last gave any.
        self._unparsed = 0
        self._refusal: ServiceError | None = None
        self._is_reading, self._has_ended = True, False
        self.is_closing = False
        # The server counts the seconds for which the client has owed us something.
        self.silent_seconds = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.writer = Writer(self.transport)
        self._opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closing = True
        self._closed(self)
        for exchange in self.exchanges:
            exchange.lose()
        self.writer.unblock()
        # Both refer back to this.
        self._incoming = None
        del self._parser

    def pause_writing(self) -> None:
        self.writer.block()

    def resume_writing(self) -> None:
        self.writer.unblock()

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._incoming is None:
            return _BUFFER[: min(_FIRST_READ_BYTES, MAX_HEAD_BYTES - self._unparsed)]
        if (sink := self._incoming.sink) and sink.room:
            return sink.room
        return _BUFFER[: self._undelivered or None]

    def buffer_updated(self, nbytes: int) -> None:
        if self.is_closing or self._refusal:
            return
        if (incoming := self._incoming) and self._undelivered:
            self._take_declared_body(incoming, nbytes)
        else:
            self._unparsed += nbytes
            self._parse(_BUFFER[:nbytes])
        if self._unparsed >= MAX_HEAD_BYTES:
            message = f"The URL and headers are over the limit of {MAX_HEAD_BYTES} bytes."
            self.refuse(HeadTooLarge(message))
        self._pace_reading()

    def eof_received(self) -> bool:
        """True keeps the connection, for a client that may still wait for its answers."""
        self._has_ended = True
        if self._incoming or not self.exchanges or self.is_closing:
            return False
        if not self.exchanges[0].has_begun:
            self.writer.open_early()
        self._watch_for_reset(0.001)
        return True

    def refuse(self, error: ServiceError) -> None:
        """After the whole requests that came before. It ends the connection."""
        self._refusal, self._unparsed = error, 0
        if broken := self._incoming:
            self._incoming, self._undelivered = None, 0
            broken.lose()
            if broken.has_begun:
                self._close(lingers=True)
                return
        if not self.exchanges:
            self._advance()

    def close_when_answered(self) -> None:
        if self.exchanges:
            self.exchanges[0].keeps_alive = False
        else:
            self.transport.close()

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._incoming is None:  # Trailers are ignored.
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        url, version = httptools.parse_url(self._url), parser.get_http_version()
        scope = {
            "type": "http",
            "asgi": _ASGI,
            "http_version": version,
            "method": parser.get_method().decode(),
            "path": unquote(url.path.decode("ascii")),
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        keeps_alive = version == "1.1" and parser.should_keep_alive()
        self._incoming = exchange = Exchange(scope, self.writer, self._pace_reading, keeps_alive)
        self._undelivered = int(exchange.headers.get(b"content-length", 0))
        self._unparsed = self.silent_seconds = 0
        self.exchanges.append(exchange)
        if len(self.exchanges) == 1:
            self._advance()

    def on_body(self, body: bytes) -> None:
        assert self._incoming is not None
        self._undelivered = max(self._undelivered - len(body), 0)
        self._unparsed = self.silent_seconds = 0
        self._incoming.add_body(body)

    def on_message_complete(self) -> None:
        if exchange := self._incoming:
            self._incoming, self._unparsed, exchange.is_whole = None, 0, True
            exchange.wake()

    def _take_declared_body(self, exchange: Exchange, size: int) -> None:
        """Past the parser, which would copy it."""
        self._undelivered -= size
        self.silent_seconds = 0
        room = exchange.sink.room if exchange.sink else None
        exchange.add_body((room or _BUFFER)[:size], is_in_place=bool(room))
        if not self._undelivered:
            self._parser = httptools.HttpRequestParser(self)
            self.on_message_complete()

    def _parse(self, data: bytes | memoryview) -> None:
        while True:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as upgrade:
                # The parser skips the body of a request that offers another protocol, as
                # `curl --http2` does. So it reads that request again, without the offer.
                method, version = self._parser.get_method(), self._parser.get_http_version()
                if method == b"CONNECT":
                    break
                lines = [b"%b %b HTTP/%b" % (method, self._url, version.encode())]
                lines += [b"%b: %b" % pair for pair in self._headers if pair[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self._parser = httptools.HttpRequestParser(self)
        self.refuse(BadRequest("The request is not valid HTTP/1.1."))

    def _pace_reading(self) -> None:
        """Nothing is read while requests wait their turn, so they cannot pile up."""
        is_wanted = self.is_closing or (
            len(self.exchanges) <= 1 and (self._incoming is None or self._incoming.takes_more())
        )
        if is_wanted != self._is_reading and not (self._has_ended or self.transport.is_closing()):
            self._is_reading = is_wanted
            (self.transport.resume_reading if is_wanted else self.transport.pause_reading)()

    def _advance(self) -> None:
        if self.exchanges:
            self._task = self._loop.create_task(self._answer(self.exchanges[0]))
        elif error := self._refusal:
            body = error_body(error)
            headers = [(b"content-type", JSON), (b"content-length", b"%d" % len(body))]
            headers += [(k.encode(), v.encode()) for k, v in error_headers(error).items()]
            head = self.writer.head(error.status, [*headers, (b"connection", b"close")])
            self.writer.write(head, body)
            self._close(lingers=True)
        elif self._has_ended:
            self._close()

    async def _answer(self, exchange: Exchange) -> None:
        try:
            if not exchange.is_gone:
                await self._app(exchange.scope, exchange.receive, exchange.send)
        except Exception:
            log.exception("A request failed")
        finally:
            del exchange.scope[EXCHANGE]  # Or the two would keep each other, and the body.
            self.exchanges.popleft()
            self._task, self.silent_seconds = None, 0
            is_refused = self._refusal and exchange.is_gone and not exchange.has_begun
            if not self.is_closing and (
                is_refused or (exchange.is_answered and exchange.keeps_alive)
            ):
                self._advance()
                self._pace_reading()
            else:
                self._close(lingers=not exchange.is_whole or bool(self.exchanges))

    def _close(self, lingers: bool = False) -> None:
        """To close with bytes unread would reset the connection, and destroy the last reply."""
        if self.is_closing:
            return
        self.is_closing, self.silent_seconds = True, 0
        if lingers and not (self._has_ended or self.transport.is_closing()):
            self.transport.write_eof()
            self._pace_reading()
        else:
            self.transport.close()

    def _watch_for_reset(self, seconds: float) -> None:
        """The loop no longer listens to a socket that has ended."""
        if self.transport.is_closing():
            return
        if self.writer.is_reset():
            self.transport.abort()
        else:
            self._loop.call_later(seconds, self._watch_for_reset, min(2 * seconds, 1))
