"""A pipeline's connection to one API process, which sends it requests and makes its calls."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from enginesmith.core.tensors import Array, Arrays
from enginesmith.ipc.busy_poll import BusyPoll
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.pipeline_messages import (
    Borrow,
    Called,
    CallModel,
    Cancel,
    CancelCall,
    Ended,
    Lent,
    Release,
    Resume,
    Start,
    ToPipeline,
    Yielded,
)
from enginesmith.pipeline import ModelError
from enginesmith.pipeline.limits import Limits
from enginesmith.pipeline.loans import Loans, Parcel
from enginesmith.pipeline.running import as_problem, run_pipeline
from enginesmith.pipeline.source import Source
from enginesmith.pipeline.values import Value
from enginesmith.system.logs import REQUEST_ID


@dataclass(frozen=True)
class ConnectionSetup:
    """Holds what a pipeline's process gives each of its connections."""

    source: Source
    memory: Array
    limits: Limits
    busy_poll: BusyPoll
    start_run: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]
    on_farewell: Callable[[], None]


class Connection:
    def __init__(self, setup: ConnectionSetup) -> None:
        self._setup, self._source, self._limits = setup, setup.source, setup.limits
        self._lone_seconds = math.inf
        self._loop = asyncio.get_running_loop()
        self.channel = Channel(ToPipeline, self._hear)
        self.channel.closed.add_done_callback(self._lose)
        self._loans = Loans(setup.memory, self._borrow, self._release)
        self._runs: dict[int, asyncio.Task[None]] = {}
        # The runs that wait for their client to take a result.
        self._paused: dict[int, asyncio.Future[None]] = {}
        self._numbers = itertools.count()
        # By question. A call has its run's number.
        self._calls: dict[int, tuple[int, asyncio.Future[tuple[Called, dict[str, Any]]]]] = {}
        self._borrowings: dict[int, asyncio.Future[Array | None]] = {}
        self._turns_to_call = asyncio.Semaphore(setup.limits.calls_at_once)
        self.has_said_farewell = False

    def _hear(self, messages: ToPipeline) -> None:
        for message in messages:
            if isinstance(message, Called):
                self._take_answer(message)
            elif isinstance(message, Start):
                inputs = self._loans.unpack(message.inputs, message.run)
                self._runs[message.run] = task = self._setup.start_run(self._run(message, inputs))
                task.add_done_callback(partial(self._end, message.run))
            elif isinstance(message, Lent):
                block = message.block and self._loans.take(message.block)
                _settle(self._borrowings.pop(message.question), block)
            elif isinstance(message, Resume):
                _settle(self._paused.pop(message.run, None), None)
            elif isinstance(message, Cancel):
                if cancelled := self._runs.get(message.run):
                    self._limits.cancel(cancelled)
            else:
                self._take_farewell()

    def _take_farewell(self) -> None:
        self.has_said_farewell = True
        self._setup.on_farewell()

    def _lose(self, _closed: object) -> None:
        for run in self._runs.values():
            self._limits.cancel(run)
        self._take_farewell()

    async def _run(self, start: Start, inputs: dict[str, Value]) -> None:
        REQUEST_ID.set(start.request_id)
        run = start.run
        send = partial(self._send_result, run) if start.streams else None
        try:
            outputs = await run_pipeline(self._source, inputs, partial(self._call, run), send)
            parcel = None if outputs is None else self._loans.pack(outputs)
            ended = Ended(run, await self._loans.place(parcel) if parcel else None)
        except BaseException as error:  # Even `sys.exit` ends only its own request.
            if self._limits.was_cancelled(self._runs[run]):
                return
            ended = Ended(run, problem=as_problem(error, self._source))
            self._limits.note_failure(error)
        del self._runs[run]
        self.channel.send_soon(ended)

    def _end(self, run: int, _task: object) -> None:
        """Answers for a run that was cancelled, which may have been before its first step."""
        self._paused.pop(run, None)
        if self._runs.pop(run, None):
            self.channel.send_soon(Ended(run))

    async def _send_result(self, run: int, outputs: Arrays) -> None:
        parcel = self._loans.pack(outputs)
        packed = await self._loans.place(parcel)
        self._paused[run] = taken = self._loop.create_future()
        self.channel.send_soon(Yielded(run, packed))
        await taken

    def _call(
        self, run: int, model: str, inputs: dict[str, Value], options: bytes
    ) -> Awaitable[dict[str, Any]]:
        """Takes the inputs as they are now. The call itself begins when it is awaited."""
        return self._send_call(run, model, self._loans.pack(inputs, run), options)

    async def _send_call(
        self, run: int, model: str, inputs: Parcel, options: bytes
    ) -> dict[str, Any]:
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("A model cannot be called on another event loop than infer's.")
        async with self._turns_to_call:
            packed = await self._loans.place(inputs) if inputs.block_bytes else inputs.values
            question, answer = next(self._numbers), self._loop.create_future()
            self._calls[question] = run, answer
            self._ask(CallModel(question, run, model, packed, options))
            try:
                called, outputs = await answer
            except asyncio.CancelledError:
                self.channel.send_soon(CancelCall(question))
                raise
        if problem := called.problem:
            raise ModelError(model, problem.status, problem.code, problem.message)
        if called.fields:
            outputs |= msgspec.json.decode(called.fields)
        return outputs  # type: ignore[no-any-return]

    def _ask(self, call: CallModel) -> None:
        is_lone = len(self._calls) == len(self._runs) == 1
        # A call in a task of its own, as `gather` makes, travels with the others of this turn.
        if is_lone and asyncio.current_task() is self._runs.get(call.run):
            self.channel.send([call])
        else:
            self.channel.send_soon(call)
        if is_lone:
            self._setup.busy_poll.extend(self._lone_seconds, self.channel)

    def _take_answer(self, called: Called) -> None:
        run, answer = self._calls.pop(called.question)
        self._lone_seconds = called.lone_seconds
        _settle(answer, (called, self._loans.unpack(called.outputs, run)))

    def _borrow(self, size: int, is_spare: bool) -> "asyncio.Future[Array | None]":
        self._borrowings[question := next(self._numbers)] = block = self._loop.create_future()
        self.channel.send_soon(Borrow(question, size, is_spare))
        return block

    def _release(self, loan: int) -> None:
        self._loop.call_soon_threadsafe(self.channel.send_soon, Release(loan))


def _settle(future: "asyncio.Future[Any] | None", result: object) -> None:
    if future and not future.done():
        future.set_result(result)
