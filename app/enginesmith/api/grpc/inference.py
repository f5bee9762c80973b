"""ModelInfer, and its stream."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2

from enginesmith.api.budget import Holding
from enginesmith.api.grpc.tensors import read_request, text_parameter, write_reply
from enginesmith.api.grpc.wire import InferRequest, Piece, delimited
from enginesmith.api.inference.call import Answer
from enginesmith.api.inference.path import infer
from enginesmith.api.oip.plan import Plan
from enginesmith.api.services import Services
from enginesmith.core.errors import ServiceError
from enginesmith.system.threads import LARGE_BYTES, off_loop_if

# Reading stops while this many of a stream's replies are owed.
MOST_IN_STREAM = 256
_COPIED_INLINE_BYTES = 16 * LARGE_BYTES
_STREAMED = service_pb2.ModelStreamInferResponse
# Clients read a stream until a reply says this, as a model of Triton's may give several.
_FINAL, _NOT_FINAL = (
    service_pb2.ModelInferResponse(
        parameters={"triton_final_response": {"bool_param": is_final}}
    ).SerializeToString()
    for is_final in (True, False)
)
_WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"


class StreamWriter:
    """Writes a stream's replies, one at a time."""

    def __init__(self, services: Services, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._budget, self._write = services.reply_budget, write
        self._lock = asyncio.Lock()

    async def write(self, reply: bytes) -> None:
        """Waits while the client is behind."""
        with Holding(self._budget) as unread:
            unread.count(len(reply))
            async with self._lock:
                await self._write(reply)


async def model_infer(
    services: Services, sent: InferRequest, stream: StreamWriter | None = None
) -> bytes:
    """Returns the request's last reply. It is empty if a pipeline's results were all there is."""
    is_large = sent.size > (_COPIED_INLINE_BYTES if sent.raw else LARGE_BYTES)
    with Holding(services.request_budget) as held:
        held.add(sent.size)
        plan, inputs = await off_loop_if(is_large, read_request, sent)
        call = plan.call(inputs, services.settings, sent.stages, held.add, is_large)
        mark = _FINAL if stream else None
        if stream:
            call.send_result = partial(_send_result, stream, plan, sent)
        return await infer(services, call, partial(_encode, plan, sent, mark))


async def _send_result(
    stream: StreamWriter, plan: Plan, sent: InferRequest, answer: Answer
) -> None:
    # The request's deadline must not cut a write short, as others share the stream.
    await asyncio.shield(stream.write(await _encode(plan, sent, _NOT_FINAL, answer)))


async def _encode(plan: Plan, sent: InferRequest, mark: bytes | None, answer: Answer) -> bytes:
    """Serializes a reply. One in a stream has a `mark`, which says whether it is the last."""
    if answer.ends_stream:
        wish = sent.message.parameters.get(_WANTS_EMPTY_FINAL)
        return _serialize(sent, mark, answer) if wish and wish.bool_param else b""
    if plan.classes:
        await plan.classify(answer)
    written = sum([array.nbytes for array in answer.outputs.values()])
    return await off_loop_if(written > _COPIED_INLINE_BYTES, _serialize, sent, mark, answer)


def _serialize(sent: InferRequest, mark: bytes | None, answer: Answer) -> bytes:
    reply = write_reply(sent.message, answer) + _timing(sent)
    return _streamed([mark, *reply]) if mark else b"".join(reply)


def _timing(sent: InferRequest) -> list[Piece]:
    return text_parameter("server_timing", sent.stages.server_timing())


async def answer_stream(
    services: Services,
    requests: AsyncIterator[InferRequest],
    reply_to: Callable[[InferRequest], Awaitable[bytes]],
    stream: StreamWriter,
) -> None:
    """Writes the replies in their requests' order. A pipeline's results do not wait for that.

    Requests run side by side, but for those of one sequence.
    """
    owed: asyncio.Queue[asyncio.Task[Any] | None] = asyncio.Queue(MOST_IN_STREAM)
    last_steps: dict[tuple[str, str], asyncio.Task[Any]] = {}
    running: set[asyncio.Task[Any]] = set()

    async def answer(
        sent: InferRequest, sequence: tuple[str, str], earlier: Awaitable[Any] | None
    ) -> bytes:
        try:
            if earlier:
                await earlier
            return await reply_to(sent)
        except ServiceError as error:
            error.__traceback__ = None  # Its frames refer back to it, and keep the request.
            message = sent.message
            if sequence[1]:  # Its next steps may be on their way, and would leave this one out.
                services.sequences.end(*sequence)
            failed = service_pb2.ModelInferResponse(model_name=message.model_name, id=message.id)
            return _streamed([_FINAL, failed.SerializeToString(), *_timing(sent)], error.message)
        finally:
            if last_steps.get(sequence) is asyncio.current_task():
                del last_steps[sequence]

    async def read() -> None:
        async for sent in requests:
            sequence = (sent.message.model_name, _sequence_id(sent.message))
            running.add(
                task := asyncio.create_task(answer(sent, sequence, last_steps.get(sequence)))
            )
            task.add_done_callback(running.discard)
            if sequence[1]:
                last_steps[sequence] = task
            await owed.put(task)

    async def read_to_end() -> Exception | None:
        """Reads the stream's requests, and returns the error that stopped it, if any.

        That ends the stream, after the replies that are owed.
        """
        failure = None
        try:
            await read()
        except Exception as error:
            failure = error
        await owed.put(None)
        return failure

    running.add(reader := asyncio.create_task(read_to_end()))
    try:
        while task := await owed.get():
            if reply := await task:
                await stream.write(reply)
        if failure := await reader:
            raise failure
    finally:
        for unfinished in running:
            unfinished.cancel()


def _sequence_id(message: Any) -> str:
    """Reads the id alone, as the rest of the request may be malformed. Empty if there is none."""
    given = message.parameters.get("sequence_id")
    kind = given and given.WhichOneof("parameter_choice")
    return str(getattr(given, kind) or "").strip() if kind else ""


def _streamed(reply: list[Piece], error: str = "") -> bytes:
    head = _STREAMED(error_message=error).SerializeToString()
    return b"".join([head, *delimited(_STREAMED.INFER_RESPONSE_FIELD_NUMBER, reply)])
