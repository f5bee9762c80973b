"""An API process's connection to one process of a pipeline."""

import asyncio
import contextvars
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from enginesmith.answering.tensor_output import to_json
from enginesmith.api.inference.call import Answer
from enginesmith.api.inference.lending import Lender
from enginesmith.api.inference.replicas import ReplicaClient, RunnerLost
from enginesmith.core.errors import (
    Overloaded,
    PipelineFailed,
    ServiceError,
    as_service_error,
    deadline_passed,
    error_of,
)
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.pipeline_messages import (
    Borrow,
    Called,
    CallModel,
    Cancel,
    CancelCall,
    Ended,
    Farewell,
    FromPipeline,
    Lent,
    Problem,
    Release,
    Resume,
    Start,
    Yielded,
)
from enginesmith.system.logs import REQUEST_ID
from enginesmith.system.settings import Settings

log = logging.getLogger(__name__)

# Takes a model's name, its inputs, and further fields of /infer as JSON.
MakeCall = Callable[[str, dict[str, Any], bytes], Awaitable[Answer]]
SendResult = Callable[[Arrays], Awaitable[None]]

_REQUEST_ENDED = Problem(409, "conflict", "The request that it was made for has ended.")


@dataclass(slots=True)
class _Run:
    make_call: MakeCall
    # Its request's context, in which its calls run.
    context: contextvars.Context
    # Gets the pipeline's next result, and whether more may follow.
    next: "asyncio.Future[tuple[Arrays | None, bool]]"
    # By question.
    calls: "dict[int, asyncio.Task[None]]" = field(default_factory=dict)
    is_wanted: bool = True


class PipelineClient(ReplicaClient):
    pending: dict[int, _Run]

    def __init__(self, address: str, lender: Lender, settings: Settings) -> None:
        super().__init__(address, Channel(FromPipeline, self._hear), settings)
        self._channel.closed.add_done_callback(self._lost)
        self._lender = lender
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._is_dropped = False
        self.pending = {}

    def close_when_answered(self) -> None:
        self.is_open, self._is_dropped = False, True
        self._wind_up()

    def fail_runs_on_close(self) -> None:
        """Fails its runs once the process ends, with no wait for the supervisor to say how."""
        self._channel.closed.add_done_callback(lambda _: self.close_when_answered())

    def require_room(self) -> None:
        super().require_room()
        if self._channel.unsent_bytes > self._settings.max_queue_bytes:
            raise Overloaded("The pipeline has yet to read earlier requests. Try again shortly.")

    async def run(
        self,
        inputs: Mapping[str, Any],
        deadline: float,
        make_call: MakeCall,
        send: SendResult | None,
    ) -> Arrays | None:
        """Returns the outputs, or None if `send` has taken each result of a stream.

        To cancel this cancels the pipeline's work, and its calls.
        """
        if not self.is_open:
            raise RunnerLost(may_resend=True)
        number, channel = next(self._numbers), self._channel
        channel.send_soon(Start(number, self._lender.pack(inputs), bool(send), REQUEST_ID.get()))
        run = _Run(make_call, contextvars.copy_context(), self._loop.create_future())
        self.pending[number] = run
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                while True:
                    outputs, goes_on = await run.next
                    if not (goes_on and send and outputs is not None):
                        return outputs
                    if number not in self.pending:  # It has ended since.
                        raise self._crash()
                    run.next = self._loop.create_future()
                    await send(outputs)
                    channel.send_soon(Resume(number))
        except TimeoutError:
            raise deadline_passed() from None
        finally:
            run.is_wanted = False
            run.next.cancel()
            if number in self.pending:
                channel.send_soon(Cancel(number))
            for call in run.calls.values():
                call.cancel()

    def _hear(self, messages: FromPipeline) -> None:
        for message in messages:
            if isinstance(message, CallModel):
                self._begin_call(message)
            elif isinstance(message, Ended):
                self._pass_on(self.pending.pop(message.run), message)
            elif isinstance(message, Yielded):
                self._pass_on(self.pending[message.run], message)
            elif isinstance(message, Release):
                self._lender.release(message.loan)
            elif isinstance(message, Borrow):
                block = self._lender.lend_block(message.size, message.is_spare)
                self._channel.send_soon(Lent(message.question, block))
            elif isinstance(message, CancelCall) and message.question in self._calls:
                self._calls[message.question].cancel()
        if self._is_dropped:
            self._wind_up()

    def _pass_on(self, run: _Run, message: Yielded | Ended) -> None:
        if run.next.done():
            return
        if isinstance(message, Ended) and (problem := message.problem):
            run.next.set_exception(error_of(problem.status, problem.code, problem.message))
        else:
            outputs = None if message.outputs is None else self._lender.unpack(message.outputs)
            run.next.set_result((outputs, isinstance(message, Yielded)))

    def _begin_call(self, asked: CallModel) -> None:
        run = self.pending.get(asked.run)
        if not (run and run.is_wanted):
            self._channel.send_soon(Called(asked.question, {}, problem=_REQUEST_ENDED))
            return
        work = self._call(run, asked, self._lender.unpack(asked.inputs))
        call = self._loop.create_task(work, context=run.context.copy())
        self._calls[asked.question] = run.calls[asked.question] = call
        call.add_done_callback(partial(self._end_call, run, asked.question))

    async def _call(self, run: _Run, asked: CallModel, inputs: dict[str, Any]) -> None:
        try:
            answer = await run.make_call(asked.model, inputs, asked.options)
            if self._channel.closed.done():  # Nothing would release its loans.
                return
            fields = to_json(answer.fields) if answer.fields else b""
            called = Called(asked.question, self._lender.pack(answer.outputs), fields)
            if answer.route.device == "gpu" and answer.run.batch_size == 1:
                called.lone_seconds = answer.run.compute_seconds
        except Exception as error:
            if type(refusal := as_service_error(error)) is ServiceError:
                log.exception("A pipeline's call failed")
            problem = Problem(refusal.status, refusal.code, refusal.message)
            called = Called(asked.question, {}, problem=problem)
            error.__traceback__ = None  # Its frames would keep the call's tensors.
        # While calls end together, their answers travel as one.
        if len(self._calls) == 1:
            self._channel.send([called])
        else:
            self._channel.send_soon(called)

    def _end_call(self, run: _Run, question: int, call: "asyncio.Task[None]") -> None:
        del self._calls[question], run.calls[question]
        if call.cancelled():
            self._channel.send_soon(Called(question, {}, problem=_REQUEST_ENDED))

    def _lost(self, _closed: object) -> None:
        self.is_open = False
        self._lender.release_all()
        if self._is_dropped:  # Or the supervisor is yet to say what happened.
            self._wind_up()

    def _wind_up(self) -> None:
        if self._channel.closed.done():
            while self.pending:
                if not (waiting := self.pending.popitem()[1].next).done():
                    waiting.set_exception(self._crash())
        elif not any(run.is_wanted for run in self.pending.values()):
            self._channel.send_soon(Farewell())

    def _crash(self) -> PipelineFailed:
        how = self.ending.how if self.ending else "ended"
        return PipelineFailed(
            f"The pipeline's process {how}. It is being replaced. This request, or another "
            "that ran beside it, may be the cause. The service's log tells more.",
            "pipeline_crashed",
        )
