"""The one path that every inference takes, whichever protocol brought it."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import TypeVar

from msgspec import Struct

from enginesmith.api.budget import Holding
from enginesmith.api.counts import Counts
from enginesmith.api.inference.call import NOTHING_TO_FINISH, Answer, Call, prepare
from enginesmith.api.inference.pipelines import PipelineEndpoint
from enginesmith.api.inference.replicas import RunnerLost
from enginesmith.api.inference.route_table import AnyEndpoint, route_among
from enginesmith.api.inference.runner_client import Terms
from enginesmith.api.inference.running import Result, run
from enginesmith.api.inference.sequences import lot_of
from enginesmith.api.inference.shadow_copies import offer_to_shadow
from enginesmith.api.services import Services
from enginesmith.api.stages import LOAD, PREPARE
from enginesmith.core.errors import (
    DeadlinePassed,
    Overloaded,
    as_service_error,
    deadline_passed,
)
from enginesmith.core.signature import Signature
from enginesmith.core.trials import Trial
from enginesmith.ipc.routes import ModelRoutes, Route
from enginesmith.ipc.runner_messages import DEFAULT_PRIORITY, Reply
from enginesmith.ipc.usage import ANSWERED, Role
from enginesmith.system.threads import WORKING_FOR
from enginesmith.tasks.serving import Prepared

T = TypeVar("T")

# For a request whose runner ended through no known fault of its own.
_MOST_RESENDS = 3
# Smaller outputs do not count in the budget, so that large ones cannot crowd them out.
_LARGE_BYTES = 256 * 1024
_BYTES, _COMPUTE_SECONDS = attrgetter("nbytes"), attrgetter("compute_seconds")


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
        offer_to_shadow(services, call, answer, partial(answer_to, services))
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
                return endpoint.signature, NOTHING_TO_FINISH, result
            continue
        (runner := endpoint.least_busy()).require_room()
        # Only at the first try, as one of its files may be what ended the runner.
        jpegs = runner if runner.decodes_jpegs and not resends else None
        prepared = await prepare(endpoint, call, jpegs)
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


async def _wait_for_engine(services: Services, call: Call) -> tuple[int, Route, AnyEndpoint]:
    call.stages.enter(LOAD)
    try:
        async with asyncio.timeout(call.deadline - time.monotonic()):
            ready = await services.supervisor.wait_until_ready(call.model, call.version, call.build)
    except TimeoutError:
        raise deadline_passed() from None
    call.stages.enter(PREPARE)
    return ready
