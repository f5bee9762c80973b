"""The one path that every inference takes, whichever protocol brought it."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from enginesmith.api.budget import Holding
from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.inference.runner_client import RunnerLost, Terms, deadline_passed
from enginesmith.api.inference.running import Inputs, Result, as_list, run
from enginesmith.api.inference.sequences import lot_of
from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.api.inference.validation import check_input_names
from enginesmith.core.errors import (
    DeadlinePassed,
    InvalidInput,
    Overloaded,
    ServiceError,
    as_service_error,
)
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.routes import Route
from enginesmith.ipc.runner_messages import DEFAULT_PRIORITY, Reply, Step
from enginesmith.ipc.usage import ANSWERED, DROPPED, Role, Usage
from enginesmith.system.threads import WORKING_FOR

T = TypeVar("T")
# Gives arrays of the signature's types for all but optional inputs, or raises InvalidInput.
ReadInputs = Callable[[Signature], Awaitable[Inputs]]

# For a request whose runner ended through no known fault of its own.
_MOST_RESENDS = 3
# Smaller outputs do not count in the budget, so that large ones cannot crowd them out.
_LARGE_BYTES = 256 * 1024
_LOWEST_PRIORITY = 2**31


@dataclass(slots=True)
class Call:
    model: str
    # Both on the monotonic clock.
    started: float
    deadline: float
    version: int | None = None
    profile: str | None = None
    outputs: Sequence[str] | None = None
    # 1 is the most urgent, and 0 the default.
    priority: int = 0
    build: str | None = None
    step: Step | None = None
    # False for the service's own runs, which count nowhere.
    is_traffic: bool = True
    # Set before `read_inputs` is called.
    endpoint: Endpoint | None = None


@dataclass(slots=True)
class Answer:
    version: int
    route: Route
    signature: Signature
    outputs: Arrays
    # The last one, if the request was split.
    run: Reply


@dataclass(slots=True)
class _Choice:
    version: int
    route: Route
    role: Role | None = None


def infer(
    link: SupervisorClient,
    call: Call,
    read_inputs: ReadInputs,
    encode: Callable[[Answer], Awaitable[T]],
) -> Awaitable[T]:
    """Answers a request. A sequence's guard must see all that can go wrong with a step."""
    if call.step is None:
        return _answer(link, call, read_inputs, encode)
    answer = partial(_answer, link, call, read_inputs, encode)
    return link.sequences.take_step(call.model, call.step, call.deadline, answer)


async def _answer(
    link: SupervisorClient,
    call: Call,
    read_inputs: ReadInputs,
    encode: Callable[[Answer], Awaitable[T]],
) -> T:
    """A request counts as answered only once `encode` has made its reply."""
    choice = _choose(link, call)
    WORKING_FOR.set(call.model)
    try:
        signature, inputs, result = await _run_with_resends(link, call, read_inputs, choice)
        seconds = time.monotonic() - call.started
        _usage(link, call, choice).record_runs(result.runs)
        answer = Answer(choice.version, choice.route, signature, result.outputs, result.runs[-1])
        with Holding(link.reply_budget) as held:
            if (size := sum([array.nbytes for array in answer.outputs.values()])) > _LARGE_BYTES:
                held.add(size)
            reply = await encode(answer)
    except Exception as error:
        code, usage = as_service_error(error).code, _usage(link, call, choice)
        usage.record_failure(code, time.monotonic() - call.started)
        if choice.role:
            usage.record_trial(choice.role, code)
        if isinstance(error, Overloaded | DeadlinePassed):
            link.shadows.note_overload()
        raise
    usage = _usage(link, call, choice)
    usage.record_answer(answer.run, result.rows, seconds)
    if choice.role:
        usage.record_trial(choice.role, ANSWERED)
    link.shadows.note_answer(answer.run)
    if call.version is None and call.build is None and call.step is None:
        _offer_to_shadow(link, call, choice.version, inputs)
    return reply


def _choose(link: SupervisorClient, call: Call) -> _Choice:
    version, route = link.route(call.model, call.version, call.build)
    routes = link.models[call.model]
    is_open = call.version is None and call.build is None
    if is_open and routes.canary and (tried := link.route_to_trial(routes, routes.canary)):
        lot = lot_of(call.step, route, tried) if call.step else random.random()
        if lot < routes.canary.share:
            return _Choice(routes.canary.version, tried, "canary")
        return _Choice(version, route, "control")
    return _Choice(version, route)


def _usage(link: SupervisorClient, call: Call, choice: _Choice) -> Usage:
    usage = link.usage[call.model][choice.version] if call.is_traffic else Usage()
    usage.last_used[choice.route.build or ""] = time.time()
    return usage


async def _run_with_resends(
    link: SupervisorClient, call: Call, read_inputs: ReadInputs, choice: _Choice
) -> tuple[Signature, Inputs, Result]:
    """Changes `choice` if another engine has taken over."""
    resends, alone = 0, False
    while True:
        endpoint = link.endpoints.get(choice.route.build or "")
        if endpoint is None or not endpoint.is_open:
            choice.role = None
            choice.version, choice.route, endpoint = await _wait_for_engine(link, call)
        endpoint.require_room()
        call.endpoint = endpoint
        inputs = await read_inputs(endpoint.step_signature if call.step else endpoint.signature)
        names = endpoint.validator.outputs(call.outputs)
        if call.step and not call.outputs:
            kept = endpoint.signature.states.values()
            names = tuple(name for name in names if name not in kept) or names
        priority = call.priority or DEFAULT_PRIORITY
        terms = Terms(names, call.profile, priority, call.deadline, alone, call.step)
        try:
            result = await run(
                link, endpoint, inputs, terms, call.model if call.is_traffic else None
            )
        except RunnerLost as lost:
            resends, alone = resends + 1, alone or lost.alone
            if not lost.may_resend or resends > _MOST_RESENDS:
                raise
        else:
            return endpoint.signature, inputs, result


async def _wait_for_engine(link: SupervisorClient, call: Call) -> tuple[int, Route, Endpoint]:
    try:
        async with asyncio.timeout(call.deadline - time.monotonic()):
            return await link.wait_until_ready(call.model, call.version, call.build)
    except TimeoutError:
        raise deadline_passed() from None


def _offer_to_shadow(link: SupervisorClient, call: Call, answered: int, inputs: Inputs) -> None:
    routes = link.models.get(call.model)
    if not (routes and (shadow := routes.shadow) and random.random() < shadow.share):
        return
    route = link.route_to_trial(routes, shadow)
    endpoint = link.endpoints.get(route.build or "") if route else None
    copy = partial(_run_copy, link, call, inputs, shadow.version, shadow.version != answered)
    if not (endpoint and endpoint.is_open and link.shadows.start(partial(copy, endpoint))):
        link.usage[call.model][shadow.version].record_trial("shadow", DROPPED)


async def _run_copy(
    link: SupervisorClient,
    call: Call,
    inputs: Inputs,
    version: int,
    is_counted: bool,
    endpoint: Endpoint,
) -> None:
    """Copies for another build of the version that answered would be counted twice."""
    started, outcome = time.monotonic(), ANSWERED
    try:
        _require_same_tensors(endpoint.signature, as_list(inputs)[0])
        names, deadline = (
            endpoint.validator.outputs(call.outputs),
            started + call.deadline - call.started,
        )
        terms = Terms(names, call.profile, _LOWEST_PRIORITY, deadline, alone=False)
        result = await run(link, endpoint, inputs, terms, traffic_of=None)
    except ServiceError as error:
        outcome = error.code
    usage, seconds = link.usage[call.model][version], time.monotonic() - started
    usage.record_trial("shadow", outcome)
    if is_counted and outcome == ANSWERED:
        usage.record_runs(result.runs)
        usage.record_answer(result.runs[-1], result.rows, seconds)
    elif is_counted:
        usage.record_failure(outcome, seconds)


def _require_same_tensors(signature: Signature, inputs: Arrays) -> None:
    check_input_names(signature, inputs)
    for spec in signature.inputs:
        if spec.name in inputs and inputs[spec.name].dtype != spec.dtype:
            raise InvalidInput(f"Input '{spec.name}' has another type.", "wrong_type")
