"""A pipeline's connection to one API process, which sends it requests and makes its calls."""

import asyncio
import gc
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from enginesmith.core.tensors import Array, Arrays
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
from enginesmith.pipeline.limits import Limits, leave
from enginesmith.pipeline.loans import Loans
from enginesmith.pipeline.running import as_problem, run_pipeline
from enginesmith.pipeline.source import Source
from enginesmith.pipeline.values import Value
from enginesmith.system.logs import REQUEST_ID

# For the runs of an API process that has ended. The next one takes longer to start.
_UNWINDING_SECONDS = 0.2


class Connection:
    def __init__(
        self, source: Source, memory: Array, limits: Limits, on_farewell: Callable[[], None]
    ) -> None:
        self._source, self._limits, self._on_farewell = source, limits, on_farewell
        self._loop = asyncio.get_running_loop()
        self.channel = Channel(ToPipeline, self._hear)
        self.channel.closed.add_done_callback(self._lose)
        self._loans = Loans(memory, self._borrow, self._release)
        self._runs: dict[int, asyncio.Task[None]] = {}
        # The runs that wait for their client to take a result.
        self._paused: dict[int, asyncio.Future[None]] = {}
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._calls = asyncio.Semaphore(limits.calls_at_once)
        self.has_said_farewell = False

    def _hear(self, messages: ToPipeline) -> None:
        for message in messages:
            if isinstance(message, Called):
                self._answer(message.question, (message, self._loans.unpack(message.outputs)))
            elif isinstance(message, Start):
                inputs = self._loans.unpack(message.inputs)
                self._runs[message.run] = task = self._loop.create_task(self._run(message, inputs))
                task.add_done_callback(partial(self._end, message.run))
            elif isinstance(message, Lent):
                self._answer(message.question, message.block and self._loans.take(message.block))
            elif isinstance(message, Resume):
                _settle(self._paused.pop(message.run, None), None)
            elif isinstance(message, Cancel):
                if cancelled := self._runs.get(message.run):
                    self._limits.cancel(cancelled)
            else:
                self._part()

    def _part(self) -> None:
        self.has_said_farewell = True
        self._on_farewell()

    def _lose(self, _closed: object) -> None:
        for run in self._runs.values():
            self._limits.cancel(run)
        self._loop.call_later(_UNWINDING_SECONDS, self._require_no_loans)
        self._part()

    def _require_no_loans(self) -> None:
        """Ends this process if it has kept arrays whose memory the next API process will reuse."""
        gc.collect()
        if self._loans.held:
            leave(1, "it holds arrays of an API process that has ended")

    async def _run(self, start: Start, inputs: dict[str, Value]) -> None:
        REQUEST_ID.set(start.request_id)
        run = start.run
        send = partial(self._send_result, run) if start.streams else None
        try:
            outputs = await run_pipeline(self._source, inputs, partial(self._call, run), send)
            packed, _kept = (None, None) if outputs is None else await self._loans.pack(outputs)
            ended = Ended(run, packed)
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
        packed, _kept = await self._loans.pack(outputs)
        self._paused[run] = taken = self._loop.create_future()
        self.channel.send_soon(Yielded(run, packed))
        await taken

    async def _call(
        self, run: int, model: str, inputs: dict[str, Value], options: bytes
    ) -> dict[str, Any]:
        async with self._calls:
            packed, _kept = await self._loans.pack(inputs)
            question = CallModel(next(self._numbers), run, model, packed, options)
            try:
                called, outputs = await self._ask(question)
            except asyncio.CancelledError:
                self.channel.send_soon(CancelCall(question.question))
                raise
        if problem := called.problem:
            raise ModelError(model, problem.status, problem.code, problem.message)
        if called.fields:
            outputs |= msgspec.json.decode(called.fields)
        return outputs  # type: ignore[no-any-return]

    def _borrow(self, size: int) -> "asyncio.Future[Array | None]":
        return self._ask(Borrow(next(self._numbers), size))

    def _release(self, loan: int) -> None:
        self._loop.call_soon_threadsafe(self.channel.send_soon, Release(loan))

    def _ask(self, question: CallModel | Borrow) -> "asyncio.Future[Any]":
        self._questions[question.question] = answer = self._loop.create_future()
        self.channel.send_soon(question)
        return answer

    def _answer(self, question: int, answer: object) -> None:
        _settle(self._questions.pop(question), answer)


def _settle(future: "asyncio.Future[Any] | None", result: object) -> None:
    if future and not future.done():
        future.set_result(result)
