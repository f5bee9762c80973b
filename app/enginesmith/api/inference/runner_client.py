"""An API process's connection to one runner."""

import asyncio
import itertools
import math
import socket
import time
from collections.abc import Sequence

from enginesmith.api.inference.busy_poll import BusyPoll
from enginesmith.core.errors import (
    DeadlinePassed,
    InvalidInput,
    Overloaded,
    ServiceError,
    Unavailable,
    out_of_memory,
)
from enginesmith.core.tensors import Array
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.runner_messages import Failure, Reply, Request
from enginesmith.ipc.shared_memory import Arena


class RunnerClient:
    def __init__(self, arena: Arena, max_queue: int, busy_poll: BusyPoll | None = None) -> None:
        self._arena = arena
        self._max_queue = max_queue
        self._busy_poll = busy_poll
        # What the last request took, if it ran alone. Under load, polling would only waste a core.
        self._lone_seconds = math.inf
        self._ids = itertools.count()
        # A request keeps its shared memory until the runner answers, even if nobody waits.
        self._pending: dict[int, tuple[asyncio.Future[Reply], asyncio.TimerHandle, object]] = {}
        self._channel = Channel(Reply | Failure, self._hear)
        self._channel.closed.add_done_callback(self._lost)
        self._loop = asyncio.get_running_loop()
        self.is_open = False

    async def open(self, address: str) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(address)
        except OSError:  # It has ended already, and new routes will follow.
            connection.close()
            return
        await self._channel.open(connection)
        self.is_open = True

    def close_when_answered(self) -> None:
        was_open, self.is_open = self.is_open, False
        if was_open and not self._pending:
            self._channel.close()

    def require_room(self) -> None:
        if len(self._pending) >= self._max_queue:
            raise Overloaded(
                f"{self._max_queue} requests already wait for this model. Try again shortly."
            )

    def submit(
        self,
        inputs: Sequence[Array],
        outputs: tuple[str, ...],
        profile: str | None,
        priority: int,
        deadline: float,
    ) -> "asyncio.Future[Reply]":
        shared = [self._arena.share(array) for array in inputs]
        shapes, data = tuple(array.shape for array in inputs), tuple(pair[0] for pair in shared)
        now, future = time.monotonic(), self._loop.create_future()
        request = Request(next(self._ids), shapes, data, outputs, profile, priority, now, deadline)
        if self._pending:  # The runner has work, and need not be woken for each request.
            self._channel.send_soon(request)
        else:
            self._channel.send(request)
            if self._busy_poll:
                self._busy_poll.extend(self._lone_seconds)
        self._pending[request.id] = (
            future,
            self._loop.call_later(deadline - now, _expire, future),
            shared,
        )
        return future

    def _hear(self, answer: Reply | Failure) -> None:
        future, timer, _ = self._pending.pop(answer.id)
        timer.cancel()
        if isinstance(answer, Failure):
            if answer.cause == "deadline":
                _expire(future)
            elif answer.cause == "memory":
                _fail(future, out_of_memory(answer.reason))
            else:
                message = f"The model cannot run these inputs: {answer.reason}"
                _fail(future, InvalidInput(message, "inference_failed"))
        elif not future.done():
            future.set_result(answer)
            self._lone_seconds = answer.compute_seconds if answer.batch_size == 1 else math.inf
        if not self.is_open and not self._pending:
            self._channel.close()

    def _lost(self, _closed: object) -> None:
        # They are not sent again: one of them may be what ended the runner.
        self.is_open = False
        for future, timer, _ in self._pending.values():
            timer.cancel()
            message = (
                "The model's runner ended during this request, and is being replaced. Try again."
            )
            _fail(future, Unavailable(message, "runner_lost"))
        self._pending.clear()


def deadline_passed() -> DeadlinePassed:
    return DeadlinePassed(
        "The request was not answered in time. Raise timeout_ms, or send fewer at once."
    )


def _expire(future: "asyncio.Future[Reply]") -> None:
    _fail(future, deadline_passed())


def _fail(future: "asyncio.Future[Reply]", error: ServiceError) -> None:
    if not future.done():
        future.set_exception(error)
