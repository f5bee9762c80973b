"""A runner's one loop: read requests, advance the engine, write answers."""

import os
import select
import socket
import struct
import time
from collections.abc import Callable

import numpy as np

from enginesmith.backends.interface import Engine
from enginesmith.core.tensor_bytes import from_bytes
from enginesmith.core.tensors import Array
from enginesmith.ipc.runner_messages import Failure, Reply, Request, RunnerTask
from enginesmith.runner.batching import Job
from enginesmith.runner.scheduler import Scheduler
from enginesmith.runner.warmup import WarmLadder
from enginesmith.system.frames import FrameReader, append_frame

_HEARTBEAT_SECONDS = 1.0
# The loop spins while the GPU works, as CUDA's own waits do, and naps once a batch runs long.
_SPIN_SECONDS = 0.02
_NAP_SECONDS = 0.001
_SOCKET_BUFFER_BYTES = 4 * 2**20
_CREDENTIALS = struct.Struct("3i")


class _Client:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.reader = FrameReader(Request)
        self.unsent = bytearray()
        self.blocked = False


class RunnerLoop:
    def __init__(
        self,
        task: RunnerTask,
        engine: Engine,
        warm: WarmLadder,
        shared: Array,
        control: socket.socket,
    ) -> None:
        self._inputs = [(spec.name, spec.dtype) for spec in task.signature.inputs]
        self._batch_timeout = task.settings.batch_timeout_seconds
        self._busy_poll = task.settings.busy_poll_ms / 1000 if task.config.gpu else 0.0
        self._shared = shared
        self._control = control
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(task.address)
        self._listener.listen()
        self._wake_up = os.eventfd(0)
        self._poller = select.epoll()
        for descriptor in (self._listener.fileno(), control.fileno(), self._wake_up):
            self._poller.register(descriptor, select.EPOLLIN)
        self._clients: dict[int, _Client] = {}
        self._answered: set[_Client] = set()
        self._received = memoryview(bytearray(2**20))
        self._retiring = False
        self._scheduler = Scheduler(
            engine, task.signature, warm, self._answer, lambda: os.eventfd_write(self._wake_up, 1)
        )

    def run(self, heartbeat: Callable[[], None]) -> None:
        """Until it is retired and every client has hung up."""
        next_beat, awake_until, busy = 0.0, 0.0, False
        while self._clients or not self._retiring:
            now = time.monotonic()
            on_lane = self._scheduler.lane_seconds(now)
            if now >= next_beat:
                next_beat = now + _HEARTBEAT_SECONDS
                if max(on_lane, self._scheduler.thread_seconds(now)) < self._batch_timeout:
                    heartbeat()
            if busy:
                awake_until = now + self._busy_poll
                timeout = _NAP_SECONDS if on_lane > _SPIN_SECONDS else 0
            else:
                timeout = 0 if now < awake_until else _HEARTBEAT_SECONDS
            for descriptor, events in self._poller.poll(timeout):
                self._handle(descriptor, events)
            busy = self._scheduler.advance()
            while self._answered:
                self._flush(self._answered.pop())

    def _handle(self, descriptor: int, events: int) -> None:
        if client := self._clients.get(descriptor):
            if events & select.EPOLLOUT:
                self._answered.add(client)
            if events != select.EPOLLOUT:
                self._read(client)
        elif descriptor == self._wake_up:
            os.eventfd_read(descriptor)
        elif descriptor == self._control.fileno():
            # Retire is the only message that comes this way.
            self._poller.unregister(descriptor)
            self._retiring = True
        else:
            self._accept()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        # An abstract socket has no file permissions to keep other users out.
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
            connection.close()
            return
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._clients[connection.fileno()] = _Client(connection)
        self._poller.register(connection, select.EPOLLIN)

    def _read(self, client: _Client) -> None:
        # Read to the end, so that all that has arrived can join the next batch.
        while True:
            try:
                size = client.connection.recv_into(self._received)
            except BlockingIOError:
                return
            except ConnectionError:
                size = 0
            if size == 0:
                del self._clients[client.connection.fileno()]
                client.connection.close()
                return
            for request in client.reader.feed(self._received[:size]):
                self._queue(request, client)
            if size < len(self._received):
                return

    def _queue(self, request: Request, client: _Client) -> None:
        inputs = {
            name: np.ndarray(shape, dtype, self._shared, data)
            if isinstance(data, int)
            else from_bytes(shape, dtype, data)
            for (name, dtype), shape, data in zip(
                self._inputs, request.shapes, request.data, strict=True
            )
        }
        self._scheduler.add(request, inputs, client)

    def _answer(self, job: Job, answer: Reply | Failure) -> None:
        append_frame(job.client.unsent, answer)
        self._answered.add(job.client)

    def _flush(self, client: _Client) -> None:
        try:
            del client.unsent[: client.connection.send(client.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It has hung up.
            client.unsent.clear()
            return
        if client.blocked != bool(client.unsent):
            client.blocked = bool(client.unsent)
            events = select.EPOLLIN | (select.EPOLLOUT if client.blocked else 0)
            self._poller.modify(client.connection, events)
