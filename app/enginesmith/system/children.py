"""Calls to a child process, for work that may crash or hang: both ends of the connection."""

import socket
import subprocess
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

from enginesmith.system.frames import FrameReader, frame
from enginesmith.system.processes import begin_child, describe_exit, spawn

_READ_BYTES = 2**20
# A child hangs up as it exits. It gets this long to finish, so that its own status is known.
_EXIT_SECONDS = 10


class ChildEnded(Exception):
    """The child ended before it replied. The message is such as "was ended by SIGSEGV"."""

    def __init__(self, status: int) -> None:
        super().__init__(describe_exit(status))
        self.status = status


class Child:
    """Starts the `main` of `module`, which gets `task` and its connection from `Parent`."""

    def __init__(
        self,
        module: str,
        task: object,
        reply_type: Any,
        environment: Mapping[str, str],
        stdout: int | IO[bytes] | None = subprocess.DEVNULL,
        stderr: int | IO[bytes] | None = None,
    ) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs:
            self._process = spawn(
                module,
                (theirs.fileno(), task),
                environment=environment,
                pass_fds=[theirs.fileno()],
                stdout=stdout,
                stderr=stderr,
            )
        self.pid = self._process.pid
        self._reader, self._replies = FrameReader(reply_type), deque[Any]()

    def send(self, request: object, seconds: float) -> None:
        """Raises TimeoutError if the child does not take it. `receive` tells if it has ended."""
        self._connection.settimeout(seconds)
        with suppress(ConnectionError):
            self._connection.sendall(frame(request))

    def receive(self, seconds: float) -> Any:
        """Gives the next reply. Raises ChildEnded, or TimeoutError after `seconds` of silence."""
        self._connection.settimeout(seconds)
        with suppress(ConnectionError):
            while not self._replies and (data := self._connection.recv(_READ_BYTES)):
                self._replies += self._reader.feed(data)
        if self._replies:
            return self._replies.popleft()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.close()
        raise ChildEnded(self._process.returncode)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class Parent:
    """A `Child`'s own end of its connection."""

    def __init__(self, task_type: Any) -> None:
        descriptor, task = begin_child(tuple[int, task_type])
        self.task: Any = task
        self._connection = socket.socket(fileno=descriptor)
        self._lock = threading.Lock()

    def requests(self, request_type: Any) -> Iterator[Any]:
        """Gives each request, until the parent hangs up."""
        reader = FrameReader(request_type)
        while data := self._connection.recv(_READ_BYTES):
            yield from reader.feed(data)

    def send(self, reply: object) -> None:
        """Sends a reply, from any thread."""
        with self._lock:
            self._connection.sendall(frame(reply))
