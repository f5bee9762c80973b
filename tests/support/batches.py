"""Makes requests meet in a runner's queue, whatever the machine's speed."""

import json
import select
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import httpx
import numpy as np
import psutil

from tests.support.service import eventually


def together(service, model, requests):
    """Send each request's `inputs` and options while the runner is paused. Returns the replies."""
    runner = service.runner(model)
    with ExitStack() as closing:
        connections = [closing.enter_context(connect(service)) for _ in requests]
        runner.suspend()
        try:
            eventually(lambda: runner.status() == psutil.STATUS_STOPPED)
            for connection, request in zip(connections, requests, strict=True):
                _send(connection, {"model": model, **request})
            # Each of these passes through every API process, behind what it had been sent.
            for _ in range(3):
                service.http.get("/system")
            for connection, request in zip(connections, requests, strict=True):
                if "timeout_ms" in request:
                    select.select([connection], [], [], 60)
        finally:
            runner.resume()
        return [receive(connection) for connection in connections]


def connect(service):
    """A connection that an API process has already accepted."""
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=120)
    connection.sendall(b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
    receive(connection)
    return connection


def _send(connection, request):
    body = json.dumps(request, default=np.ndarray.tolist).encode()
    head = b"POST /infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    connection.sendall(head + body)


def receive(connection):
    response = HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())
