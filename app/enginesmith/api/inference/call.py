"""The one path that every inference takes, whichever protocol brought it."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Annotated, TypedDict, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from enginesmith.api.budget import Holding
from enginesmith.api.comparison.answers import AnswerTally
from enginesmith.api.counts import Counts
from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.inference.pipelines import PipelineEndpoint
from enginesmith.api.inference.replicas import RunnerLost
from enginesmith.api.inference.route_table import AnyEndpoint, route_among
from enginesmith.api.inference.runner_client import Terms
from enginesmith.api.inference.running import Result, run
from enginesmith.api.inference.sequences import lot_of
from enginesmith.api.services import Services
from enginesmith.api.stages import LOAD, PREPARE, Stages
from enginesmith.core.errors import (
    DeadlinePassed,
    Overloaded,
    ServiceError,
    as_service_error,
    deadline_passed,
)
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend, Device
from enginesmith.core.trials import Trial
from enginesmith.ipc.routes import ModelRoutes, Route
from enginesmith.ipc.runner_messages import DEFAULT_PRIORITY, Reply, Step
from enginesmith.ipc.usage import ANSWERED, DROPPED, Role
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
_NOTHING_TO_FINISH = Prepared({}, None)
_BYTES, _COMPUTE_SECONDS = attrgetter("nbytes"), attrgetter("compute_seconds")


class Call(TaskRequest, kw_only=True):
    """A request, with the model that is to answer it. Every protocol translates to this."""

    model: str
    stages: Stages
    version: int | None = None
    build: str | None = None
    # 1 is the most urgent, and 0 the default.
    priority: int = 0
    step: Step | None = None
    # Refuses a model whose answer the protocol has no form for.
    require: Callable[[Signature], None] | None = None
    # False for the service's own runs, which count nowhere.
    is_traffic: bool = True
    # Takes each result of a pipeline that yields. Without it, they are joined in one answer.
    send_result: "Callable[[Answer], Awaitable[None]] | None" = None


class RunDescription(TypedDict):
    build: str
    backend: Backend
    device: Device
    profile: str
    batch_size: Annotated[int, Meta(description="The rows of the run that this request shared.")]


class Answer(TaskAnswer, kw_only=True):
    """An answer, with the engine that gave it. Every protocol translates from this."""

    version: int
    route: Route
    signature: Signature
    # The last one, if the request was split.
    run: Reply
    rows: int
    # It ends a stream whose results have gone to `send_result`, and has no outputs of its own.
    ends_stream: bool = False

    def describe_run(self) -> RunDescription:
        route = self.route
        assert route.build and route.backend and route.device  # noqa: PT018
        return {
            "build": route.build,
            "backend": route.backend,
            "device": route.device,
            "profile": self.run.profile,
            "batch_size": self.run.batch_size,
        }


class _Choice(Struct):
    version: int
    route: Route
    # Its role in the canary that it is part of.
    trial: tuple[Role, Trial] | None = None


def infer(
    services: Services,
    call: Call,
    encode: Callable[[Answer], Awaitable[T]],
) -> Awaitable[T]:
    """Answers a request. A sequence's guard must see all that can go wrong with a step."""
    if call.step is None:
        return _answer(services, call, encode)
    answer = partial(_answer, services, call, encode)
    return services.sequences.take_step(call.model, call.step, call.deadline, answer)


async def answer_to(services: Services, call: Call) -> Answer:
    """Answers a request that the service or a pipeline makes, and that no protocol encodes."""
    with Holding(services.request_budget) as held:
        call.hold = held.add
        return await _answer(services, call, _as_it_is)


async def _as_it_is(answer: Answer) -> Answer:
    return answer


async def _answer(
    services: Services,
    call: Call,
    encode: Callable[[Answer], Awaitable[T]],
) -> T:
    """Runs a request, and counts it as answered once `encode` has made its reply."""
    stages = call.stages
    stages.enter(PREPARE)
    routes = services.routes.routes_of(call.model)
    choice = _choose(services, call, routes)
    WORKING_FOR.set(call.model)
    runs: Sequence[Reply] = ()
    try:
        signature, prepared, result = await _run_with_resends(services, call, choice)
        runs = result.runs
        seconds = stages.end_runs(sum(map(_COMPUTE_SECONDS, runs)))
        answer = _as_answer(choice, signature, result)
        held = None
        if (size := sum(map(_BYTES, result.outputs.values()))) > _LARGE_BYTES:
            (held := Holding(services.reply_budget)).add(size)
        try:
            if prepared.finish:
                await prepared.finish(answer)
            reply = await encode(answer)
        finally:
            if held:
                held.release()
    except Exception as error:
        stages.served, stages.code = (call.model, choice.version), as_service_error(error).code
        stages.stop()
        if call.is_traffic:
            _count_failure(services.counts, call, choice, runs, stages.code)
        if isinstance(error, Overloaded | DeadlinePassed):
            services.shadows.note_overload()
        raise
    stages.served = call.model, choice.version
    if call.is_traffic:
        answered = runs, result.rows, seconds, time.time()
        services.counts.note_answer(call.model, choice.version, choice.route.build or "", answered)
        if choice.trial:
            usage = services.counts.usage[call.model][choice.version]
            usage.in_trial(*choice.trial).record(ANSWERED)
    services.shadows.note_answer(answer.run)
    if routes.shadow and call.version is None and call.build is None and call.step is None:
        _offer_to_shadow(services, call, answer)
    return reply


def _as_answer(choice: _Choice, signature: Signature, result: Result) -> Answer:
    return Answer(
        outputs=result.outputs,
        version=choice.version,
        route=choice.route,
        signature=signature,
        run=result.runs[-1],
        rows=result.rows,
        ends_stream=result.ends_stream,
    )


def _choose(services: Services, call: Call, routes: ModelRoutes) -> _Choice:
    version, route = route_among(routes, call.model, call.version, call.build)
    if (
        routes.canary
        and call.version is None
        and call.build is None
        and (tried := services.supervisor.route_to_trial(routes, routes.canary))
    ):
        lot = lot_of(call.step, route, tried) if call.step else random.random()
        if lot < routes.canary.share:
            return _Choice(routes.canary.version, tried, ("canary", routes.canary))
        return _Choice(version, route, ("control", routes.canary))
    return _Choice(version, route)


def _count_failure(
    counts: Counts, call: Call, choice: _Choice, runs: Sequence[Reply], code: str
) -> None:
    usage, now = counts.usage[call.model][choice.version], time.time()
    usage.record_use(choice.route.build or "", now)
    usage.record_failure(code, call.stages.seconds)
    if runs:
        usage.record_runs(runs, now)
    if choice.trial:
        usage.in_trial(*choice.trial).record(code)


async def _run_with_resends(
    services: Services, call: Call, choice: _Choice
) -> tuple[Signature, Prepared, Result]:
    """Prepares and runs the request. Changes `choice` if another engine has taken over."""
    resends, alone = 0, False
    while True:
        endpoint = services.routes.endpoints.get(choice.route.build or "")
        if endpoint is None or not endpoint.is_open:
            choice.trial = None
            choice.version, choice.route, endpoint = await _wait_for_engine(services, call)
        if isinstance(endpoint, PipelineEndpoint):
            with suppress(RunnerLost):  # It was replaced before the request was sent.
                result = await _run_pipeline(services, call, choice, endpoint)
                return endpoint.signature, _NOTHING_TO_FINISH, result
            continue
        (runner := endpoint.least_busy()).require_room()
        # Only at the first try, as one of its files may be what ended the runner.
        jpegs = runner if runner.decodes_jpegs and not resends else None
        prepared = await _prepare(endpoint, call, jpegs)
        names = endpoint.validator.outputs(prepared.outputs)
        if call.step and not call.outputs:
            kept = endpoint.signature.states.values()
            names = tuple(name for name in names if name not in kept) or names
        priority = call.priority or DEFAULT_PRIORITY
        terms = Terms(names, call.profile, priority, call.deadline, alone, call.step)
        traffic_of = call.model if call.is_traffic else None
        try:
            result = await run(
                services.counts,
                endpoint,
                prepared.inputs,
                terms,
                call.stages,
                traffic_of,
                services.settings.max_reply_bytes,
            )
        except RunnerLost as lost:
            resends, alone = resends + 1, alone or lost.alone
            if not lost.may_resend or resends > _MOST_RESENDS:
                raise
            call.stages.enter(PREPARE)
        else:
            return endpoint.signature, prepared, result


def _run_pipeline(
    services: Services, call: Call, choice: _Choice, endpoint: PipelineEndpoint
) -> Awaitable[Result]:
    def send(result: Result) -> Awaitable[None]:
        assert call.send_result is not None
        return call.send_result(_as_answer(choice, endpoint.signature, result))

    # The service's own requests are sent more than once, and a shadow reads the inputs again.
    routes = services.routes.models.get(call.model)
    may_write = call.is_traffic and not (routes and routes.shadow)
    infer = partial(answer_to, services)
    return endpoint.run(call, infer, send if call.send_result else None, may_write)


def _prepare(endpoint: Endpoint, call: Call, jpegs: JpegDecoder | None) -> Awaitable[Prepared]:
    server = endpoint.step_server if call.step else endpoint.server
    if call.require:
        call.require(endpoint.signature)
    if call.parameters:
        server.check_parameters(call)
    return server.prepare(call, jpegs)


async def _wait_for_engine(services: Services, call: Call) -> tuple[int, Route, AnyEndpoint]:
    call.stages.enter(LOAD)
    try:
        async with asyncio.timeout(call.deadline - time.monotonic()):
            ready = await services.supervisor.wait_until_ready(call.model, call.version, call.build)
    except TimeoutError:
        raise deadline_passed() from None
    call.stages.enter(PREPARE)
    return ready


def _offer_to_shadow(services: Services, call: Call, live: Answer) -> None:
    routes = services.routes.models.get(call.model)
    if not (routes and (shadow := routes.shadow) and random.random() < shadow.share):
        return
    route = services.supervisor.route_to_trial(routes, shadow)
    endpoint = services.routes.endpoints.get(route.build or "") if route else None
    is_kept = sum(map(_BYTES, live.outputs.values())) <= _MOST_COMPARED_BYTES
    is_counted = shadow.version != live.version
    copy = partial(_run_copy, services, call, shadow, is_counted, live if is_kept else None)
    if not (endpoint and endpoint.is_open and services.shadows.start(partial(copy, endpoint))):
        services.counts.usage[call.model][shadow.version].in_trial("shadow", shadow).record(DROPPED)


async def _run_copy(
    services: Services,
    call: Call,
    shadow: Trial,
    is_counted: bool,
    live: Answer | None,
    endpoint: AnyEndpoint,
) -> None:
    """Runs a request on the shadow, which prepares it in its own way, and compares the answers.

    `is_counted` is false for another build of the version that answered, lest it count twice.
    """
    stages, outcome = Stages(), ANSWERED
    deadline = stages.started + call.deadline - call.stages.started
    call = replace(call, hold=uncounted, stages=stages, deadline=deadline)
    call.priority, call.is_traffic = _LOWEST_PRIORITY, False
    try:
        prepared, result = await _run_on_shadow(services, call, endpoint)
        answer = TaskAnswer(outputs=result.outputs)
        if prepared.finish:
            await prepared.finish(answer)
    except ServiceError as error:
        outcome = error.code
    usage = services.counts.usage[call.model][shadow.version]
    seconds = time.monotonic() - stages.started
    usage.in_trial("shadow", shadow).record(outcome)
    if is_counted and outcome == ANSWERED:
        usage.record_answers([(result.runs, result.rows, seconds, time.time())])
    elif is_counted:
        usage.record_failure(outcome, seconds)
    if live and outcome == ANSWERED:
        tally = AnswerTally(live.signature, endpoint.signature, endpoint.comparer)
        values = sum(array.size for array in live.outputs.values())
        await off_loop_if(values > LARGE_VALUES, tally.add, call, live, answer)
        if (agrees := tally.agrees()) is not None:
            # The earlier counts may have been handed over meanwhile.
            usage = services.counts.usage[call.model][shadow.version]
            usage.in_trial("shadow", shadow).record_agreement(agrees)


async def _run_on_shadow(
    services: Services, call: Call, endpoint: AnyEndpoint
) -> tuple[Prepared, Result]:
    if isinstance(endpoint, PipelineEndpoint):
        return _NOTHING_TO_FINISH, await endpoint.run(call, partial(answer_to, services))
    prepared = await _prepare(endpoint, call, None)
    names = endpoint.validator.outputs(prepared.outputs)
    terms = Terms(names, call.profile, call.priority, call.deadline, alone=False)
    most = services.settings.max_reply_bytes
    result = await run(services.counts, endpoint, prepared.inputs, terms, call.stages, None, most)
    return prepared, result
