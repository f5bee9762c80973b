"""Sends ready-made requests over and over. An HTTP library would be slower than the server."""

import asyncio
import json
import random
import ssl
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, cast

import httptools

_PATIENCE_SECONDS = 120
_RECONNECT_SECONDS = 0.1


@dataclass(frozen=True)
class Load:
    host: str
    port: int
    # Whole HTTP messages. Each is as likely to be sent as the others.
    requests: Sequence[bytes]
    # By `time.monotonic`.
    start: float
    end: float
    # The mean time between one connection's requests, which are due at random moments.
    # With 0, each is sent as soon as the last one is answered.
    interval: float = 0.0
    tls: ssl.SSLContext | None = None


class Outcome(NamedTuple):
    sent: float
    ended: float
    # None if the status was 200.
    error_code: str | None


async def generate(load: Load, connections: int) -> list[Outcome]:
    """Keeps that many connections busy until the load ends, and replaces any that is lost."""
    loop, outcomes = asyncio.get_running_loop(), list[Outcome]()

    async def use_connection() -> None:
        transport, connection = await loop.create_connection(
            lambda: _Connection(load, outcomes), load.host, load.port, ssl=load.tls
        )
        with closing(transport):
            await asyncio.sleep(load.start - time.monotonic() + random.random() * load.interval)
            connection.begin()
            if not await connection.ended_well:
                raise ConnectionResetError

    async def keep_asking() -> None:
        while (left := load.end - time.monotonic()) > 0:
            try:
                await asyncio.wait_for(use_connection(), left + _PATIENCE_SECONDS)
            except OSError:
                now = time.monotonic()
                outcomes.append(Outcome(now, now, "connection_lost"))
                await asyncio.sleep(_RECONNECT_SECONDS)

    await asyncio.gather(*(keep_asking() for _ in range(connections)))
    return outcomes


class _Connection(asyncio.Protocol):
    def __init__(self, load: Load, outcomes: list[Outcome]) -> None:
        self._load, self._outcomes = load, outcomes
        self._parser = httptools.HttpResponseParser(self)
        self._error = bytearray()
        self._loop = asyncio.get_running_loop()
        self.ended_well: asyncio.Future[bool] = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(False)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._end(False)

    def begin(self) -> None:
        self._due = time.monotonic()
        self._send()

    def on_body(self, data: bytes) -> None:
        if self._parser.get_status_code() != 200:
            self._error += data

    def on_message_complete(self) -> None:
        now, load = time.monotonic(), self._load
        self._outcomes.append(Outcome(self._sent, now, self._error_code()))
        self._error.clear()
        if now >= load.end or not self._parser.should_keep_alive():
            self._end(True)
        elif load.interval:
            self._due += random.expovariate(1 / load.interval)
            self._loop.call_later(min(self._due, load.end) - now, self._send)
        else:
            self._send()

    def _send(self) -> None:
        if not self.ended_well.done():
            self._sent = time.monotonic()
            self._transport.write(random.choice(self._load.requests))

    def _end(self, is_well: bool) -> None:
        if not self.ended_well.done():
            self.ended_well.set_result(is_well)

    def _error_code(self) -> str | None:
        if (status := self._parser.get_status_code()) == 200:
            return None
        try:
            return str(json.loads(self._error)["code"])
        except (ValueError, KeyError, TypeError):
            return f"status_{status}"
