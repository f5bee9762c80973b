"""The one path that every inference takes, whichever protocol brought it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from enginesmith.api.inference.runner_client import deadline_passed
from enginesmith.api.inference.supervisor_client import Endpoint, SupervisorClient
from enginesmith.api.inference.validation import Pieces
from enginesmith.backends.ladder import rows_of
from enginesmith.core.errors import InvalidInput, as_service_error
from enginesmith.core.signature import Signature
from enginesmith.core.tensor_bytes import from_bytes
from enginesmith.core.tensors import Array, Arrays, TensorSpec
from enginesmith.ipc.routes import Route
from enginesmith.ipc.runner_messages import DEFAULT_PRIORITY, Reply

T = TypeVar("T")


@dataclass(slots=True)
class Call:
    model: str
    # Gives arrays of the signature's types for all but optional inputs, or raises InvalidInput.
    read_inputs: Callable[[Signature], Arrays | Awaitable[Arrays]]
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
    # Of the last run, if the request was split.
    run: Reply


async def infer(link: SupervisorClient, call: Call, encode: Callable[[Answer], Awaitable[T]]) -> T:
    """A request counts as answered only once `encode` has made its reply."""
    version, route = link.route(call.model, call.version)
    try:
        while True:
            endpoint = link.endpoints.get(route.address or "")
            if endpoint is None or not endpoint.connection.is_open:
                version, route, endpoint = await _wait_for_engine(link, call)
            endpoint.connection.require_room()
            inputs = call.read_inputs(endpoint.signature)
            if not isinstance(inputs, dict):
                inputs = await inputs
            if endpoint.connection.is_open:  # Or a new version took over meanwhile.
                break
        outputs, run, rows = await _run(link, call, version, endpoint, inputs)
        seconds = time.monotonic() - call.started
        reply = await encode(Answer(version, route, endpoint.signature, outputs, run))
    except Exception as error:
        code = as_service_error(error).code
        link.usage[call.model][version].record_failure(code, time.monotonic() - call.started)
        raise
    link.usage[call.model][version].record_answer(run, rows, seconds)
    return reply


async def _wait_for_engine(link: SupervisorClient, call: Call) -> tuple[int, Route, Endpoint]:
    try:
        async with asyncio.timeout(call.deadline - time.monotonic()):
            return await link.wait_until_ready(call.model, call.version)
    except TimeoutError:
        raise deadline_passed() from None


async def _run(
    link: SupervisorClient, call: Call, version: int, endpoint: Endpoint, inputs: Arrays
) -> tuple[Arrays, Reply, int]:
    """The outputs, the last run, and the request's rows."""
    signature, submit = endpoint.signature, endpoint.connection.submit
    inputs = endpoint.validator.completed(inputs)
    arrays = [inputs[spec.name] for spec in signature.inputs]
    named_shapes = tuple([(spec.name, inputs[spec.name].shape) for spec in signature.inputs])
    names = endpoint.validator.outputs(call.outputs)
    shapes = tuple([array.shape for array in arrays])
    try:
        pieces = endpoint.validator.check(inputs, shapes, call.profile)
    except InvalidInput as error:
        if error.code == "shape_outside_profile":
            seen = link.seen(call.model, named_shapes)
            seen.requests += 1
            seen.refused += 1
        raise

    terms = (names, call.profile, call.priority or DEFAULT_PRIORITY, call.deadline)
    if pieces:
        parts = ([inputs[s.name][s.rows(*piece)] for s in signature.inputs] for piece in pieces)
        replies = await _gather([submit(part, *terms) for part in parts])
    else:
        replies = [await submit(arrays, *terms)]
    outputs = {}
    for index, name in enumerate(names):
        spec = endpoint.outputs[name]
        results = [from_bytes(r.shapes[index], spec.dtype, r.data[index]) for r in replies]
        outputs[name] = _join(spec, results, pieces) if pieces else results[0]

    seen, size = link.seen(call.model, named_shapes), replies[-1].batch_size
    seen.requests += 1
    seen.batch_sizes[size] = seen.batch_sizes.get(size, 0) + 1
    link.usage[call.model][version].record_runs(replies)
    return outputs, replies[-1], rows_of(signature, shapes) if signature.batchable else 1


async def _gather(parts: list["asyncio.Future[Reply]"]) -> list[Reply]:
    try:
        return await asyncio.gather(*parts)
    finally:
        for part in parts:
            part.cancel()


def _join(spec: TensorSpec, results: list[Array], pieces: Pieces) -> Array:
    shape = list(results[0].shape)
    shape[spec.batch_axis or 0] = pieces[-1][1]
    whole = np.empty(shape, spec.dtype)
    for piece, result in zip(pieces, results, strict=True):
        whole[spec.rows(*piece)] = result
    return whole
