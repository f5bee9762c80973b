"""The one path that every inference takes, whichever protocol brought it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from enginesmith.api.budget import Holding
from enginesmith.api.codecs.threads import off_loop_if
from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.inference.pieces import Part, join, run_in_turn
from enginesmith.api.inference.runner_client import RunnerLost, Terms, deadline_passed
from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.backends.ladder import rows_of
from enginesmith.core.errors import InvalidInput, as_service_error
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays
from enginesmith.core.traffic import Shapes
from enginesmith.ipc.routes import Route
from enginesmith.ipc.runner_messages import DEFAULT_PRIORITY, Reply

T = TypeVar("T")

# A list holds rows that cannot share a tensor. They run apart, and their outputs are joined.
Inputs = Arrays | list[Arrays]

# For a request whose runner ended through no known fault of its own.
_MOST_RESENDS = 3
# Smaller outputs do not count in the budget, so that large ones cannot crowd them out.
_LARGE_BYTES = 256 * 1024


@dataclass(slots=True)
class Call:
    model: str
    # Gives arrays of the signature's types for all but optional inputs, or raises InvalidInput.
    read_inputs: Callable[[Signature], Awaitable[Inputs]]
    # Both on the monotonic clock.
    started: float
    deadline: float
    version: int | None = None
    profile: str | None = None
    outputs: Sequence[str] | None = None
    # 1 is the most urgent, and 0 the default.
    priority: int = 0


@dataclass(slots=True)
class Answer:
    version: int
    route: Route
    signature: Signature
    outputs: Arrays
    # The last one, if the request was split.
    run: Reply


@dataclass(slots=True)
class _Result:
    outputs: Arrays
    runs: list[Reply]
    rows: int


async def infer(link: SupervisorClient, call: Call, encode: Callable[[Answer], Awaitable[T]]) -> T:
    """A request counts as answered only once `encode` has made its reply."""
    version, route = link.route(call.model, call.version)
    resends, alone = 0, False
    try:
        while True:
            endpoint = link.endpoints.get(route.build or "")
            if endpoint is None or not endpoint.is_open:
                version, route, endpoint = await _wait_for_engine(link, call)
            endpoint.require_room()
            inputs = await call.read_inputs(endpoint.signature)
            try:
                result = await _run(link, call, endpoint, inputs, alone)
                break
            except RunnerLost as lost:
                resends, alone = resends + 1, alone or lost.alone
                if not lost.may_resend or resends > _MOST_RESENDS:
                    raise
        link.usage[call.model][version].record_runs(result.runs)
        seconds = time.monotonic() - call.started
        answer = Answer(version, route, endpoint.signature, result.outputs, result.runs[-1])
        with Holding(link.reply_budget) as held:
            if (size := sum([array.nbytes for array in answer.outputs.values()])) > _LARGE_BYTES:
                held.add(size)
            reply = await encode(answer)
    except Exception as error:
        code = as_service_error(error).code
        link.usage[call.model][version].record_failure(code, time.monotonic() - call.started)
        raise
    link.usage[call.model][version].record_answer(answer.run, result.rows, seconds)
    return reply


async def _wait_for_engine(link: SupervisorClient, call: Call) -> tuple[int, Route, Endpoint]:
    try:
        async with asyncio.timeout(call.deadline - time.monotonic()):
            return await link.wait_until_ready(call.model, call.version)
    except TimeoutError:
        raise deadline_passed() from None


async def _run(
    link: SupervisorClient, call: Call, endpoint: Endpoint, inputs: Inputs, alone: bool
) -> _Result:
    signature, names = endpoint.signature, endpoint.validator.outputs(call.outputs)
    terms = Terms(names, call.profile, call.priority or DEFAULT_PRIORITY, call.deadline, alone)
    given = [inputs] if isinstance(inputs, dict) else inputs
    parts = [_checked(link, call, endpoint, arrays) for arrays in given]
    if len(parts) == 1 and not parts[0].pieces:
        outputs, reply = await endpoint.run(parts[0].arrays, terms)
        replies = [reply]
    else:
        results, replies = await run_in_turn(
            lambda arrays: endpoint.run(arrays, terms),
            signature.inputs,
            parts,
            link.settings.max_reply_bytes,
        )
        is_large = len(results) * sum(array.nbytes for array in results[0]) > 16 * _LARGE_BYTES
        specs = [endpoint.outputs[name] for name in names]
        outputs = await off_loop_if(is_large, join, specs, parts, results)

    rows, size = 0, replies[-1].batch_size
    for part in parts:
        seen = link.seen(call.model, _named_shapes(signature, part.arrays))
        seen.requests += 1
        seen.batch_sizes[size] = seen.batch_sizes.get(size, 0) + 1
        rows += rows_of(signature, [one.shape for one in part.arrays]) if signature.batchable else 1
    return _Result(dict(zip(names, outputs, strict=True)), replies, rows)


def _checked(link: SupervisorClient, call: Call, endpoint: Endpoint, inputs: Arrays) -> Part:
    inputs = endpoint.validator.completed(inputs)
    arrays = [inputs[spec.name] for spec in endpoint.signature.inputs]
    shapes = tuple([array.shape for array in arrays])
    try:
        return Part(arrays, endpoint.validator.check(inputs, shapes, call.profile))
    except InvalidInput as error:
        if error.code == "shape_outside_profile":
            seen = link.seen(call.model, _named_shapes(endpoint.signature, arrays))
            seen.requests += 1
            seen.refused += 1
        raise


def _named_shapes(signature: Signature, arrays: list[Array]) -> Shapes:
    return tuple([(s.name, array.shape) for s, array in zip(signature.inputs, arrays, strict=True)])
