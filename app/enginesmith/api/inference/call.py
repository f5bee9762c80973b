"""The one path that every inference takes, whichever protocol brought it."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from enginesmith.api.budget import Holding
from enginesmith.api.comparison.answers import AnswerTally
from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.inference.runner_client import RunnerLost, Terms
from enginesmith.api.inference.running import Result, run
from enginesmith.api.inference.sequences import lot_of
from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.core.errors import (
    DeadlinePassed,
    Overloaded,
    ServiceError,
    as_service_error,
    deadline_passed,
)
from enginesmith.core.signature import Signature
from enginesmith.ipc.routes import Route
from enginesmith.ipc.runner_messages import DEFAULT_PRIORITY, Reply, Step
from enginesmith.ipc.usage import ANSWERED, DROPPED, Role, Usage
from enginesmith.system.threads import LARGE_VALUES, WORKING_FOR, off_loop_if
from enginesmith.tasks.serving import JpegDecoder, Prepared, TaskAnswer, TaskRequest, uncounted

T = TypeVar("T")

# For a request whose runner ended through no known fault of its own.
_MOST_RESENDS = 3
# Smaller outputs do not count in the budget, so that large ones cannot crowd them out.
_LARGE_BYTES = 256 * 1024
# A larger live answer is not kept for a shadow, as real requests need its shared memory.
_MOST_COMPARED_BYTES = 8 * 2**20
_LOWEST_PRIORITY = 2**31


@dataclass(slots=True, kw_only=True)
class Call(TaskRequest):
    """A request, with the model that is to answer it. Every protocol translates to this."""

    model: str
    # On the monotonic clock.
    started: float
    version: int | None = None
    build: str | None = None
    # 1 is the most urgent, and 0 the default.
    priority: int = 0
    step: Step | None = None
    # Refuses a model whose answer the protocol has no form for.
    require: Callable[[Signature], None] | None = None
    # False for the service's own runs, which count nowhere.
    is_traffic: bool = True


@dataclass(slots=True, kw_only=True)
class Answer(TaskAnswer):
    """An answer, with the engine that gave it. Every protocol translates from this."""

    version: int
    route: Route
    signature: Signature
    # The last one, if the request was split.
    run: Reply
    rows: int

    def describe_run(self) -> dict[str, object]:
        return {
            "build": self.route.build,
            "backend": self.route.backend,
            "device": self.route.device,
            "profile": self.run.profile,
            "batch_size": self.run.batch_size,
        }


@dataclass(slots=True)
class _Choice:
    version: int
    route: Route
    role: Role | None = None


def infer(
    link: SupervisorClient,
    call: Call,
    encode: Callable[[Answer], Awaitable[T]],
) -> Awaitable[T]:
    """Answers a request. A sequence's guard must see all that can go wrong with a step."""
    if call.step is None:
        return _answer(link, call, encode)
    answer = partial(_answer, link, call, encode)
    return link.sequences.take_step(call.model, call.step, call.deadline, answer)


async def _answer(
    link: SupervisorClient,
    call: Call,
    encode: Callable[[Answer], Awaitable[T]],
) -> T:
    """Runs a request, and counts it as answered once `encode` has made its reply."""
    choice = _choose(link, call)
    WORKING_FOR.set(call.model)
    try:
        signature, prepared, result = await _run_with_resends(link, call, choice)
        seconds = time.monotonic() - call.started
        _usage(link, call, choice).record_runs(result.runs)
        answer = Answer(
            outputs=result.outputs,
            version=choice.version,
            route=choice.route,
            signature=signature,
            run=result.runs[-1],
            rows=result.rows,
        )
        with Holding(link.reply_budget) as held:
            if (size := sum([array.nbytes for array in answer.outputs.values()])) > _LARGE_BYTES:
                held.add(size)
            if prepared.finish:
                await prepared.finish(answer)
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
        _offer_to_shadow(link, call, answer)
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
    link: SupervisorClient, call: Call, choice: _Choice
) -> tuple[Signature, Prepared, Result]:
    """Prepares and runs the request. Changes `choice` if another engine has taken over."""
    resends, alone = 0, False
    while True:
        endpoint = link.endpoints.get(choice.route.build or "")
        if endpoint is None or not endpoint.is_open:
            choice.role = None
            choice.version, choice.route, endpoint = await _wait_for_engine(link, call)
        runner = endpoint.least_busy()
        runner.require_room()
        # Only at the first try, as one of its files may be what ended the runner.
        jpegs = runner if runner.decodes_jpegs and not resends else None
        prepared = await _prepare(endpoint, call, jpegs)
        names = endpoint.validator.outputs(prepared.outputs)
        if call.step and not call.outputs:
            kept = endpoint.signature.states.values()
            names = tuple(name for name in names if name not in kept) or names
        priority = call.priority or DEFAULT_PRIORITY
        terms = Terms(names, call.profile, priority, call.deadline, alone, call.step)
        try:
            result = await run(
                link, endpoint, prepared.inputs, terms, call.model if call.is_traffic else None
            )
        except RunnerLost as lost:
            resends, alone = resends + 1, alone or lost.alone
            if not lost.may_resend or resends > _MOST_RESENDS:
                raise
        else:
            return endpoint.signature, prepared, result


def _prepare(endpoint: Endpoint, call: Call, jpegs: JpegDecoder | None) -> Awaitable[Prepared]:
    server = endpoint.step_server if call.step else endpoint.server
    if call.require:
        call.require(endpoint.signature)
    if call.parameters:
        server.check_parameters(call)
    return server.prepare(call, jpegs)


async def _wait_for_engine(link: SupervisorClient, call: Call) -> tuple[int, Route, Endpoint]:
    try:
        async with asyncio.timeout(call.deadline - time.monotonic()):
            return await link.wait_until_ready(call.model, call.version, call.build)
    except TimeoutError:
        raise deadline_passed() from None


def _offer_to_shadow(link: SupervisorClient, call: Call, live: Answer) -> None:
    routes = link.models.get(call.model)
    if not (routes and (shadow := routes.shadow) and random.random() < shadow.share):
        return
    route = link.route_to_trial(routes, shadow)
    endpoint = link.endpoints.get(route.build or "") if route else None
    is_kept = sum([array.nbytes for array in live.outputs.values()]) <= _MOST_COMPARED_BYTES
    is_counted = shadow.version != live.version
    copy = partial(_run_copy, link, call, shadow.version, is_counted, live if is_kept else None)
    if not (endpoint and endpoint.is_open and link.shadows.start(partial(copy, endpoint))):
        link.usage[call.model][shadow.version].record_trial("shadow", DROPPED)


async def _run_copy(
    link: SupervisorClient,
    call: Call,
    version: int,
    is_counted: bool,
    live: Answer | None,
    endpoint: Endpoint,
) -> None:
    """Runs a request on the shadow, which prepares it in its own way, and compares the answers.

    `is_counted` is false for another build of the version that answered, lest it count twice.
    """
    started, outcome = time.monotonic(), ANSWERED
    call = replace(call, hold=uncounted, deadline=started + call.deadline - call.started)
    try:
        prepared = await _prepare(endpoint, call, None)
        names = endpoint.validator.outputs(prepared.outputs)
        terms = Terms(names, call.profile, _LOWEST_PRIORITY, call.deadline, alone=False)
        result = await run(link, endpoint, prepared.inputs, terms, traffic_of=None)
        answer = TaskAnswer(outputs=result.outputs)
        if prepared.finish:
            await prepared.finish(answer)
    except ServiceError as error:
        outcome = error.code
    usage, seconds = link.usage[call.model][version], time.monotonic() - started
    usage.record_trial("shadow", outcome)
    if is_counted and outcome == ANSWERED:
        usage.record_runs(result.runs)
        usage.record_answer(result.runs[-1], result.rows, seconds)
    elif is_counted:
        usage.record_failure(outcome, seconds)
    if live and outcome == ANSWERED:
        tally = AnswerTally(live.signature, endpoint.signature, endpoint.server.comparer)
        values = sum(array.size for array in live.outputs.values())
        await off_loop_if(values > LARGE_VALUES, tally.add, call, live, answer)
        if (agrees := tally.agrees()) is not None:
            link.usage[call.model][version].record_agreement(agrees)
