"""Each engine's socket, on which API processes send requests and read answers."""

import select
import socket
import time
from collections.abc import Callable

import numpy as np

from enginesmith.core.tensor_bytes import from_bytes
from enginesmith.core.tensors import Array, Arrays
from enginesmith.ipc.channel import is_from_this_user
from enginesmith.ipc.runner_messages import Failure, FromPort, Jpeg, Load, Reply, Request, ToPort
from enginesmith.runner.jpegs import Jpegs
from enginesmith.runner.scheduler import Scheduler
from enginesmith.runner.sequences import Answer, Sequences
from enginesmith.system.frames import FrameReader, append_frame
from enginesmith.system.settings import Settings

_SOCKET_BUFFER_BYTES = 4 * 2**20
# Past this, an engine waits for its answers to be read, as no budget counts them here.
_MOST_UNSENT_BYTES = 32 * 2**20
# But not for long, as an API process that hangs must not hold up the others.
_WAIT_SECONDS = 1.0
# An answer with a larger output ends its message.
_MOST_SHARING_BYTES = 256 * 1024
# All connections share it, as each read is parsed before the next.
_RECEIVED = memoryview(bytearray(2**20))


class Poller:
    """Calls a handler with the events of each descriptor that has some."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], object]] = {}
        self.modify = self._epoll.modify

    def add(self, descriptor: int, handler: Callable[[int], object]) -> None:
        self._handlers[descriptor] = handler
        self._epoll.register(descriptor, select.EPOLLIN)

    def close(self, connection: socket.socket) -> None:
        del self._handlers[connection.fileno()]
        connection.close()

    def poll(self, seconds: float) -> None:
        for descriptor, events in self._epoll.poll(seconds):
            self._handlers[descriptor](events)


class Port:
    def __init__(
        self,
        task: Load,
        settings: Settings,
        scheduler: Scheduler,
        jpegs: Jpegs,
        shared: Array,
        poller: Poller,
        stirred: dict["Port", None],
    ) -> None:
        """Listens for one engine's requests.

        It enters itself in `stirred` whenever it has something to do.
        """
        self.slot = task.slot
        self.scheduler = scheduler
        self.sequences = Sequences(task.signature, settings, self._add_step)
        self.jpegs = jpegs
        self.poller = poller
        self._steps: list[tuple[Request, Arrays, Answer]] = []
        self.clients: set[_Client] = set()
        self.answered: set[_Client] = set()
        # A client with too much to read, and until when it is waited for.
        self.behind: tuple[_Client, float] | None = None
        self._inputs = [(spec.name, spec.dtype) for spec in task.signature.inputs]
        self._shared = shared
        self._stirred = stirred
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(task.address)
        self._listener.listen()
        poller.add(self._listener.fileno(), self._accept)

    def stir(self) -> None:
        self._stirred[self] = None

    def queue(self, request: Request, answer: Answer) -> None:
        inputs = {}
        for (name, dtype), shape, data in zip(
            self._inputs, request.shapes, request.data, strict=True
        ):
            if isinstance(data, int):
                inputs[name] = np.ndarray(shape, dtype, self._shared, data)
            else:
                inputs[name] = from_bytes(shape, dtype, data)
        (self.sequences if request.step else self.scheduler).add(request, inputs, answer)

    def advance(self) -> bool:
        """Advances the scheduler, and sends the replies that are ready."""
        while self._steps:
            self.scheduler.add(*self._steps.pop(0))
        if self.behind and self._waits_for(*self.behind):
            return False
        self.behind = None
        is_busy = self.scheduler.advance() or bool(self._steps)
        self._flush()
        return is_busy

    def close(self) -> None:
        self.poller.close(self._listener)

    def _flush(self) -> None:
        while self.answered:
            self.answered.pop().flush()

    def _waits_for(self, client: "_Client", until: float) -> bool:
        self._flush()
        is_behind = client in self.clients and len(client.unsent) > _MOST_UNSENT_BYTES
        return is_behind and time.monotonic() < until

    def _add_step(self, request: Request, inputs: Arrays, answer: Answer) -> None:
        """Keeps a sequence's step for later, as the scheduler may be going through its queues."""
        self._steps.append((request, inputs, answer))

    def _accept(self, _events: int) -> None:
        connection, _ = self._listener.accept()
        if not is_from_this_user(connection):
            connection.close()
            return
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self.clients.add(client := _Client(self, connection))
        self.poller.add(connection.fileno(), client.handle)


class _Client:
    def __init__(self, port: Port, connection: socket.socket) -> None:
        self._port = port
        self._connection = connection
        self._reader = FrameReader(ToPort)
        self._unanswered: dict[int, Request | Jpeg] = {}
        self._answers: FromPort = []
        self.unsent = bytearray()
        self._is_blocked = False

    def handle(self, events: int) -> None:
        self._port.stir()
        if events & select.EPOLLOUT:
            self._port.answered.add(self)
        if events != select.EPOLLOUT:
            self._read()

    def answer(self, answer: Reply | Failure) -> None:
        del self._unanswered[answer.id]
        self._answers.append(answer)
        self._port.answered.add(self)
        for place in answer.data if isinstance(answer, Reply) else ():
            # An API process can use nothing of a message before it has all of it.
            if isinstance(place, bytes) and len(place) > _MOST_SHARING_BYTES:
                self._seal()

    def flush(self) -> None:
        self._seal()
        try:
            del self.unsent[: self._connection.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It has hung up.
            self.unsent.clear()
            return
        if self._is_blocked != bool(self.unsent):
            self._is_blocked = bool(self.unsent)
            events = select.EPOLLIN | (select.EPOLLOUT if self._is_blocked else 0)
            self._port.poller.modify(self._connection, events)

    def _seal(self) -> None:
        """Makes one message of the answers so far."""
        if self._answers:
            if len(append_frame(self.unsent, self._answers)) > _MOST_UNSENT_BYTES:
                self._port.behind = self, time.monotonic() + _WAIT_SECONDS
            self._answers.clear()

    def _answer_jpeg(self, answer: Reply | Failure) -> None:
        if self in self._port.clients:  # Or its engine may be unloaded by now.
            self.answer(answer)
            self._port.stir()

    def _read(self) -> None:
        # Read to the end, so that all that has arrived can join the next batch.
        while True:
            try:
                size = self._connection.recv_into(_RECEIVED)
            except BlockingIOError:
                return None
            except ConnectionError:
                size = 0
            if size == 0:
                return self._hang_up()
            for messages in self._reader.feed(_RECEIVED[:size]):
                self._take(messages)
            if size < len(_RECEIVED):
                return None

    def _take(self, messages: ToPort) -> None:
        port, answer = self._port, self.answer
        for message in messages:
            if isinstance(message, Request):
                self._unanswered[message.id] = message
                port.queue(message, answer)
            elif isinstance(message, Jpeg):
                self._unanswered[message.id] = message
                port.jpegs.add(message, port.slot, self._answer_jpeg)
            elif request := self._unanswered.get(message.id):
                request.deadline = 0

    def _hang_up(self) -> None:
        for request in self._unanswered.values():
            # The next API process takes over that shared memory.
            request.deadline, request.room = 0, None
        if self._unanswered:
            self._port.scheduler.finish_copies()
        self._port.clients.remove(self)
        self._port.poller.close(self._connection)
