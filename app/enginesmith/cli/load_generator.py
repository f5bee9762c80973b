"""Sends one request over and over. An HTTP library would be slower than the server."""

import asyncio
import json
import ssl
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import httptools
import httpx

_READ_BYTES = 2**20
_PATIENCE_SECONDS = 120


@dataclass
class Measurement:
    seconds: float = 0.0
    # Of the requests that were answered.
    latencies: list[float] = field(default_factory=list)
    # By error code.
    failures: Counter[str] = field(default_factory=Counter)
    # This process's, as a share of one core.
    cpu: float = 0.0


class _Reply:
    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.is_whole = self.keeps_open = False
        self.error = bytearray()

    def on_body(self, data: bytes) -> None:
        if self.parser.get_status_code() != 200:
            self.error += data

    def on_message_complete(self) -> None:
        self.is_whole, self.keeps_open = True, self.parser.should_keep_alive()

    def error_code(self) -> str | None:
        if (status := self.parser.get_status_code()) == 200:
            return None
        try:
            return str(json.loads(self.error)["code"])
        except (ValueError, KeyError, TypeError):
            return f"status_{status}"


async def measure(request: httpx.Request, connections: int, seconds: float) -> Measurement:
    """Each connection sends its next request when it has the last one's answer."""
    url, result = request.url, Measurement()
    fields = b"".join(b"%s: %s\r\n" % header for header in request.headers.raw)
    message = b"POST %s HTTP/1.1\r\n%s\r\n%s" % (url.raw_path, fields, request.content)
    tls = ssl.create_default_context() if url.scheme == "https" else None

    async def use_connection() -> None:
        port = url.port or (443 if tls else 80)
        reader, writer = await asyncio.open_connection(url.host, port, ssl=tls, limit=_READ_BYTES)
        with closing(writer):
            while (sent := time.perf_counter()) < end:
                writer.write(message)
                reply = _Reply()
                while not reply.is_whole:
                    if not (data := await reader.read(_READ_BYTES)):
                        raise ConnectionResetError
                    reply.parser.feed_data(data)
                if code := reply.error_code():
                    result.failures[code] += 1
                else:
                    result.latencies.append(time.perf_counter() - sent)
                if not reply.keeps_open:
                    return

    async def keep_asking() -> None:
        while time.perf_counter() < end:
            try:
                await asyncio.wait_for(use_connection(), seconds + _PATIENCE_SECONDS)
            except (OSError, httptools.HttpParserError):
                result.failures["connection_lost"] += 1
                await asyncio.sleep(0.1)

    started, used = time.perf_counter(), time.process_time()
    end = started + seconds
    await asyncio.gather(*(keep_asking() for _ in range(connections)))
    result.seconds = time.perf_counter() - started
    result.cpu = (time.process_time() - used) / result.seconds
    return result
