"""The one path that every inference takes, whichever protocol brought it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith.api.inference.runner_client import deadline_passed
from enginesmith.api.inference.supervisor_client import Endpoint, SupervisorClient
from enginesmith.api.inference.validation import Pieces
from enginesmith.core.errors import InvalidInput, ServiceError
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays
from enginesmith.ipc.routes import Route
from enginesmith.ipc.runner_messages import DEFAULT_PRIORITY, Reply


@dataclass(slots=True)
class Call:
    model: str
    # Gives arrays with exactly the signature's names and types, or raises InvalidInput.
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


async def infer(link: SupervisorClient, call: Call) -> Answer:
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
                outputs, run = await _run(link, call, version, endpoint, inputs)
                return Answer(version, route, endpoint.signature, outputs, run)
    except ServiceError as error:
        link.usage[call.model][version].record_failure(error.code, time.monotonic() - call.started)
        raise


async def _wait_for_engine(link: SupervisorClient, call: Call) -> tuple[int, Route, Endpoint]:
    try:
        async with asyncio.timeout(call.deadline - time.monotonic()):
            return await link.wait_until_ready(call.model, call.version)
    except TimeoutError:
        raise deadline_passed() from None


async def _run(
    link: SupervisorClient, call: Call, version: int, endpoint: Endpoint, inputs: Arrays
) -> tuple[Arrays, Reply]:
    signature, submit = endpoint.signature, endpoint.connection.submit
    arrays = [inputs[spec.name] for spec in signature.inputs]
    named_shapes = tuple([(spec.name, inputs[spec.name].shape) for spec in signature.inputs])
    names = endpoint.validator.outputs(call.outputs)
    try:
        pieces = endpoint.validator.check(inputs, tuple([a.shape for a in arrays]), call.profile)
    except InvalidInput as error:
        if error.code == "shape_outside_profile":
            seen = link.seen(call.model, named_shapes)
            seen.requests += 1
            seen.refused += 1
        raise

    terms = (names, call.profile, call.priority or DEFAULT_PRIORITY, call.deadline)
    dtypes = endpoint.output_dtypes
    if pieces:
        parts = [submit([array[start:end] for array in arrays], *terms) for start, end in pieces]
        replies = await _gather(parts)
    else:
        replies = [await submit(arrays, *terms)]
    outputs = {}
    for index, name in enumerate(names):
        results = [np.ndarray(r.shapes[index], dtypes[name], r.data[index]) for r in replies]
        outputs[name] = _join(results, pieces) if pieces else results[0]

    seen, size = link.seen(call.model, named_shapes), replies[-1].batch_size
    seen.requests += 1
    seen.batch_sizes[size] = seen.batch_sizes.get(size, 0) + 1
    rows = len(arrays[0]) if signature.batchable else 1
    link.usage[call.model][version].record_answer(replies, rows, time.monotonic() - call.started)
    return outputs, replies[-1]


async def _gather(parts: list["asyncio.Future[Reply]"]) -> list[Reply]:
    try:
        return await asyncio.gather(*parts)
    finally:
        for part in parts:
            part.cancel()


def _join(results: list[Array], pieces: Pieces) -> Array:
    whole = np.empty((pieces[-1][1], *results[0].shape[1:]), results[0].dtype)
    for (start, end), result in zip(pieces, results, strict=True):
        whole[start:end] = result
    return whole
