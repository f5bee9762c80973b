"""Runs uvicorn, and drops the connections that hold resources for nothing."""

import asyncio
import resource
import socket
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from enginesmith.api.budget import MemoryBudget
from enginesmith.api.http.connection import Connection
from enginesmith.core.errors import too_many_files
from enginesmith.system.periodic import every
from enginesmith.system.settings import Settings

# Longer than a load balancer's usual 60, so that it is never we who close a connection in use.
_KEEP_ALIVE_SECONDS = 75
# For a connection that is closing, or whose unread reply keeps another's out.
_GRACE_SECONDS = 2
# Descriptors that connections may not take: for runners, the database, uploads and imports.
_SPARE_FILES = 256


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings, replies: MemoryBudget) -> None:
        config = uvicorn.Config(
            app,
            http=cast(Any, partial(Connection, self._admit, self._forget)),
            ws="none",
            lifespan="off",
            interface="asgi3",
            workers=1,
            backlog=socket.SOMAXCONN,
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            root_path=settings.root_path,
            proxy_headers=False,  # The middleware applies them, to the requests that have any.
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            timeout_graceful_shutdown=cast(int, settings.drain_seconds),
        )
        super().__init__(config)
        self._settings = settings
        self._replies = replies
        self._connections: set[Connection] = set()

    def capture_signals(self) -> Any:
        """Leaves signals to the process, which has gRPC to stop as well."""
        return nullcontext()

    async def serve_on(self, listener: socket.socket) -> None:
        """Serves until `should_exit` is set, and the requests under way are answered."""
        sweeping = asyncio.create_task(every(1, self._sweep))
        await self.serve([listener])
        sweeping.cancel()

    def _admit(self, connection: Connection) -> None:
        self._connections.add(connection)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = min(_SPARE_FILES, files // 2)
        if (excess := len(self._connections) - (files - spare)) > 0:
            connection.protocol.refuse(too_many_files())
            # Too many that linger would use up the spare descriptors.
            connection.sender.may_linger = excess <= spare // 4

    def _forget(self, connection: Connection) -> None:
        self._connections.discard(connection)

    async def _sweep(self) -> None:
        """Looks at every connection, once a second, as a timer for each request is costly."""
        to_read = self._settings.request_timeout_ms / 1000
        if self._replies.is_contended:
            to_read, self._replies.is_contended = min(to_read, _GRACE_SECONDS), False
        for connection in list(self._connections):
            connection.expire_filling()
            _drop_if_silent(connection, to_read)


def _drop_if_silent(connection: Connection, seconds_to_read: float) -> None:
    protocol, sender = connection.protocol, connection.sender
    transport = protocol.socket_transport
    protocol.silent_seconds += 1
    if transport.get_write_buffer_size() or (transport.is_closing() and sender.unread_bytes()):
        if sender.has_moved():
            protocol.silent_seconds = 0
        elif protocol.silent_seconds > seconds_to_read:
            transport.abort()
    elif transport.is_closing():
        transport.abort()  # TLS waits for the client's goodbye, which an idle one never sends.
    elif protocol.answering and not sender.is_lingering:
        protocol.silent_seconds = 0
    elif protocol.silent_seconds > (_GRACE_SECONDS if sender.is_lingering else _KEEP_ALIVE_SECONDS):
        transport.close()
