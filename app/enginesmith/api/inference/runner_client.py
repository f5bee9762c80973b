"""An API process's connection to one loaded engine."""

import asyncio
import itertools
import math
import secrets
import time
from collections.abc import Sequence
from operator import attrgetter, itemgetter

import numpy as np
from msgspec import Struct

from enginesmith.answering.pieces import reply_too_large
from enginesmith.api.inference.replicas import ReplicaClient, RunnerLost
from enginesmith.core.errors import (
    Conflict,
    InvalidInput,
    Overloaded,
    ServiceError,
    deadline_passed,
    out_of_memory,
)
from enginesmith.core.resizing import Resize
from enginesmith.core.tensor_bytes import from_bytes
from enginesmith.core.tensors import Array, TensorSpec
from enginesmith.ipc.busy_poll import BusyPoll
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.journal import IDLE, SEVERAL
from enginesmith.ipc.runner_messages import Cancel, Failure, FromPort, Jpeg, Reply, Request, Step
from enginesmith.ipc.shared_memory import MIN_SHARED_BYTES, Arena
from enginesmith.system.settings import Settings

# A runner's journal names a request by its id alone.
_IDS = itertools.count(1 + secrets.randbits(62))
# Beyond the expected outputs, for their alignment.
_SLACK_BYTES = 1024
_MOST_EXPECTATIONS = 256
# The least time between two looks at the deadlines.
_SWEEP_SECONDS = 0.001
_SHAPE, _BYTES, _PLACE = attrgetter("shape"), attrgetter("nbytes"), itemgetter(0)


class Terms(Struct):
    outputs: tuple[str, ...]
    profile: str | None
    priority: int
    deadline: float
    alone: bool
    step: Step | None = None


class JpegRefused(ServiceError):
    """The GPU cannot decode it now. The CPU may."""


class RunnerClient(ReplicaClient):
    def __init__(
        self,
        address: str,
        outputs: Sequence[TensorSpec],
        arena: Arena,
        settings: Settings,
        busy_poll: BusyPoll | None,
    ) -> None:
        """Prepares a connection to one runner.

        `busy_poll` is for an engine on a GPU. One on the CPU has better use for the core.
        """
        super().__init__(address, Channel(FromPort, self._hear), settings)
        self._dtypes = {spec.name: spec.dtype for spec in outputs}
        self._arena = arena
        self._busy_poll = busy_poll
        self.decodes_jpegs = busy_poll is not None and settings.gpu_jpeg
        # What the last request took, if it ran alone. Under load, polling would only waste a core.
        self._lone_seconds = math.inf
        # Where the last reply was large: its bytes for each element of the first input.
        self._growth: dict[tuple[str, ...], float] = {}
        # With each deadline. A request keeps its shared memory until the runner answers it.
        self.pending: dict[int, tuple[asyncio.Future[Reply], float, object]] = {}
        self._sweep_at = math.inf
        self._sweeper: asyncio.TimerHandle | None = None
        self._channel.closed.add_done_callback(self._lost)
        self._loop = asyncio.get_running_loop()
        self._is_dropped = self._is_wound_up = False

    def close_when_answered(self) -> None:
        self.is_open, self._is_dropped = False, True
        self._loop.call_soon(self._wind_up)

    async def run(self, inputs: Sequence[Array], terms: Terms) -> tuple[list[Array], Reply]:
        """Returns the outputs, and how they came about. To cancel this cancels the request."""
        names, step = terms.outputs, terms.step
        shared = list(map(self._arena.share, inputs))
        is_large = names in self._growth
        room, span = self._reserve(names, inputs) if is_large and not step else (None, None)
        request = Request(
            next(_IDS),
            tuple(map(_SHAPE, inputs)),
            tuple(map(_PLACE, shared)),
            names,
            terms.profile,
            terms.priority,
            time.monotonic(),
            terms.deadline,
            span,
            terms.alone,
            step,
        )
        try:
            reply = await self._send(request, (shared, room))
        except BaseException:
            self._withdraw(request.id)
            raise
        outputs = []
        for name, shape, place in zip(names, reply.shapes, reply.data, strict=True):
            if isinstance(place, int):
                outputs.append(np.ndarray(shape, self._dtypes[name], room, place))
            else:
                outputs.append(from_bytes(shape, self._dtypes[name], place))
        reply.data.clear()  # The reply is kept until it is counted.
        if (size := sum(map(_BYTES, outputs))) >= MIN_SHARED_BYTES or is_large:
            self._expect(names, size / _elements(inputs))
        return outputs, reply

    async def decode(
        self, file: bytes | bytearray, resize: Resize, deadline: float
    ) -> Array | None:
        """Decodes a JPEG on the runner's GPU. Returns None if the CPU must do it."""
        data, kept = self._arena.share(np.frombuffer(file, np.uint8))
        size = 3 * math.prod(resize.size)
        start, room = self._arena.reserve(size) or (0, None)
        span = None if room is None else (start, start + size)
        jpeg = Jpeg(next(_IDS), data, len(file), resize, deadline, span)
        try:
            reply = await self._send(jpeg, (kept, room))
        except (JpegRefused, RunnerLost):
            return None
        finally:
            self._withdraw(jpeg.id)
        (shape,), (place,) = reply.shapes, reply.data
        return np.ndarray(shape, np.uint8, room if isinstance(place, int) else place)

    def _send(self, request: Request | Jpeg, memory: object) -> "asyncio.Future[Reply]":
        """Sends a request. Whoever stops waiting for its answer must withdraw it."""
        if self._is_wound_up:
            raise RunnerLost(may_resend=True)
        # While requests come together, this turn's travel as one, and the runner wakes once.
        if self.pending or self._lone_seconds == math.inf:
            self._channel.send_soon(request)
        else:
            self._channel.send([request])
            if self._busy_poll:
                self._busy_poll.extend(self._lone_seconds, self._channel)
        future: asyncio.Future[Reply] = self._loop.create_future()
        self.pending[request.id] = (future, request.deadline, memory)
        if request.deadline < self._sweep_at:
            self._plan_sweep(request.deadline)
        return future

    def _withdraw(self, number: int) -> None:
        if number in self.pending:
            self._channel.send_soon(Cancel(number))

    def _plan_sweep(self, deadline: float) -> None:
        """Sets the one timer, for the earliest deadline. A timer for each request is costly."""
        if self._sweeper:
            self._sweeper.cancel()
        self._sweep_at, self._sweeper = deadline, None
        if deadline < math.inf:
            self._sweeper = self._loop.call_later(deadline - time.monotonic(), self._sweep)

    def _sweep(self) -> None:
        """Fails the requests whose deadline has passed."""
        now, earliest = time.monotonic(), math.inf
        for future, deadline, _ in self.pending.values():
            if deadline > now:
                earliest = min(earliest, deadline)
            elif not future.done():
                future.set_exception(deadline_passed())
        self._plan_sweep(max(earliest, now + _SWEEP_SECONDS))

    def _reserve(
        self, names: tuple[str, ...], inputs: Sequence[Array]
    ) -> tuple[Array | None, tuple[int, int] | None]:
        """Reserves room for outputs like the last ones.

        Any that do not fit come through the socket.
        """
        size = math.ceil(self._growth[names] * _elements(inputs)) + _SLACK_BYTES
        if found := self._arena.reserve(size):
            start, room = found
            return room, (start, start + size)
        return None, None

    def _expect(self, names: tuple[str, ...], growth: float) -> None:
        if len(self._growth) > _MOST_EXPECTATIONS:
            self._growth.clear()
        self._growth[names] = growth

    def _hear(self, answers: FromPort) -> None:
        for answer in answers:
            future = self.pending.pop(answer.id)[0]
            if isinstance(answer, Failure):
                _fail(future, self._explain(answer))
            elif not future.done():
                future.set_result(answer)
                self._lone_seconds = answer.compute_seconds if answer.batch_size == 1 else math.inf
        if self._is_dropped and not self.pending:
            # After those who waited, as a split request may have more pieces to send.
            self._loop.call_soon(self._wind_up)

    def _explain(self, failure: Failure) -> ServiceError:
        if failure.cause == "deadline":
            return deadline_passed()
        if failure.cause == "memory":
            return out_of_memory(failure.reason)
        if failure.cause == "size":
            return reply_too_large(self._settings.max_reply_bytes)
        if failure.cause == "jpeg":
            return JpegRefused("")
        if failure.cause == "sequence_lost":
            return Conflict(
                "This sequence has no state here. It was not started, has ended, had a step that "
                f"failed, was idle for {self._settings.sequence_idle_seconds} s, or its engine was "
                "replaced. Start it again with sequence_start.",
                "sequence_lost",
            )
        if failure.cause == "sequences_full":
            message = (
                f"{self._settings.max_sequences} sequences are open (ENGINESMITH_MAX_SEQUENCES)."
            )
            return Overloaded(f"{message} End some with sequence_end.", "too_many_sequences")
        message = f"The model cannot run these inputs: {failure.reason}"
        return InvalidInput(message, "inference_failed")

    def _lost(self, _closed: object) -> None:
        self.is_open = False
        if self._is_dropped:  # Or the supervisor is yet to say what happened.
            self._wind_up()

    def _wind_up(self) -> None:
        self._is_wound_up = not self.pending or self._channel.closed.done()
        if self._is_wound_up:
            self._plan_sweep(math.inf)
        if not self.pending:
            self._channel.close()
        elif self._is_wound_up:
            running = self.ending.running.get(self.address, IDLE) if self.ending else SEVERAL
            # The one at fault first, as the pieces of its request end with the first error.
            for number in sorted(self.pending, key=lambda number: number != running):
                future = self.pending.pop(number)[0]
                is_clear = running not in (number, SEVERAL)
                _fail(future, RunnerLost(True) if is_clear else self._blame(running))

    def _blame(self, running: int) -> ServiceError:
        """Returns the error for a request that was running, or may have been."""
        ending = self.ending
        if ending is None or ending.kind != "crashed":
            return RunnerLost(may_resend=False)
        if running == SEVERAL or len(ending.running) > 1:
            # A second crash tells which it was. On a GPU, a reload takes too long for that.
            return RunnerLost(may_resend=self._busy_poll is None, alone=True)
        return InvalidInput(
            f"These inputs crashed the model: its runner {ending.how}, and is being replaced. Do "
            "not send them again. An integer division or an index out of range can do that.",
            "inference_crashed",
        )


def _elements(inputs: Sequence[Array]) -> int:
    return (inputs[0].size or 1) if inputs else 1


def _fail(future: "asyncio.Future[Reply]", error: ServiceError) -> None:
    if not future.done():
        future.set_exception(error)
