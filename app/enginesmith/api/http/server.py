"""Accepts connections, drops those that hold resources for nothing, and drains."""

import asyncio
import resource
import socket
from contextlib import suppress
from email.utils import formatdate
from functools import partial

from starlette.types import ASGIApp

from enginesmith.api.budget import MemoryBudget
from enginesmith.api.http.connection import Connection
from enginesmith.api.http.writer import Writer
from enginesmith.core.errors import too_many_files
from enginesmith.system.settings import Settings

# Longer than a load balancer's usual 60, so that it is never we who close a connection in use.
_KEEP_ALIVE_SECONDS = 75
# For a connection that is closing, or whose unread reply keeps another's out.
_GRACE_SECONDS = 2
# Descriptors that connections may not take: for runners, the database, uploads and imports.
_SPARE_FILES = 256


class HttpServer:
    def __init__(self, app: ASGIApp, settings: Settings, replies: MemoryBudget) -> None:
        self._app = app
        self._settings = settings
        self._replies = replies
        self._connections: set[Connection] = set()
        self._emptied = asyncio.Event()

    async def serve(self, listener: socket.socket, stopping: asyncio.Event) -> None:
        """Until `stopping` is set, and the requests under way are answered."""
        connect = partial(Connection, self._app, self._admit, self._forget)
        server = await asyncio.get_running_loop().create_server(
            connect, sock=listener, backlog=socket.SOMAXCONN
        )
        sweeping = asyncio.create_task(self._sweep())
        await stopping.wait()
        server.close()
        for connection in list(self._connections):
            connection.close_when_answered()
        self._emptied.clear()
        if self._connections:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), self._settings.drain_seconds)
        sweeping.cancel()

    def _admit(self, connection: Connection) -> None:
        self._connections.add(connection)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = min(_SPARE_FILES, files // 2)
        if (excess := len(self._connections) - (files - spare)) > 0:
            connection.refuse(too_many_files())
            if excess > spare // 4:
                connection.transport.close()

    def _forget(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if not self._connections:
            self._emptied.set()

    async def _sweep(self) -> None:
        """One timer for all, as one for each request is costly."""
        while True:
            await asyncio.sleep(1)
            Writer.date = formatdate(usegmt=True).encode()
            to_read = self._settings.request_timeout_ms / 1000
            if self._replies.is_contended:
                to_read, self._replies.is_contended = min(to_read, _GRACE_SECONDS), False
            for connection in list(self._connections):
                _drop_if_silent(connection, to_read)


def _drop_if_silent(connection: Connection, seconds_to_read: float) -> None:
    connection.silent_seconds += 1
    if connection.writer.blocked:
        if connection.writer.has_moved():
            connection.silent_seconds = 0
        elif connection.silent_seconds > seconds_to_read:
            connection.transport.abort()
    elif connection.exchanges and not connection.is_closing:
        connection.silent_seconds = 0
    elif connection.silent_seconds > (
        _GRACE_SECONDS if connection.is_closing else _KEEP_ALIVE_SECONDS
    ):
        connection.transport.close()
