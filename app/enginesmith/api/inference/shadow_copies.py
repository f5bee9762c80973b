"""Runs copies of requests on a shadow, and compares its answers with the live ones."""

import random
import time
from functools import partial

from msgspec.structs import replace

from enginesmith.api.comparison.answers import AnswerTally
from enginesmith.api.inference.call import NOTHING_TO_FINISH, Answer, Call, Infer, prepare
from enginesmith.api.inference.pipelines import PipelineEndpoint
from enginesmith.api.inference.route_table import AnyEndpoint
from enginesmith.api.inference.runner_client import Terms
from enginesmith.api.inference.running import Result, run
from enginesmith.api.services import Services
from enginesmith.api.stages import Stages
from enginesmith.core.errors import ServiceError
from enginesmith.core.trials import Trial
from enginesmith.ipc.usage import ANSWERED, DROPPED
from enginesmith.system.threads import LARGE_VALUES, off_loop_if
from enginesmith.tasks.serving import Prepared, TaskAnswer, uncounted

# A larger live answer is not kept for a shadow, as real requests need its shared memory.
_MOST_COMPARED_BYTES = 8 * 2**20
_LOWEST_PRIORITY = 2**31


def offer_to_shadow(services: Services, call: Call, live: Answer, infer: Infer) -> None:
    """Starts a copy of the request, if it is drawn and there is room. A pipeline calls `infer`."""
    routes = services.routes.models.get(call.model)
    if not (routes and (shadow := routes.shadow) and random.random() < shadow.share):
        return
    route = services.supervisor.route_to_trial(routes, shadow)
    endpoint = services.routes.endpoints.get(route.build or "") if route else None
    is_kept = sum(one.nbytes for one in live.outputs.values()) <= _MOST_COMPARED_BYTES
    is_counted = shadow.version != live.version
    copy = partial(_run_copy, services, call, shadow, is_counted, live if is_kept else None, infer)
    if not (endpoint and endpoint.is_open and services.shadows.start(partial(copy, endpoint))):
        services.counts.usage[call.model][shadow.version].in_trial("shadow", shadow).record(DROPPED)


async def _run_copy(
    services: Services,
    call: Call,
    shadow: Trial,
    is_counted: bool,
    live: Answer | None,
    infer: Infer,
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
        prepared, result = await _run_on_shadow(services, call, infer, endpoint)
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
    services: Services, call: Call, infer: Infer, endpoint: AnyEndpoint
) -> tuple[Prepared, Result]:
    if isinstance(endpoint, PipelineEndpoint):
        return NOTHING_TO_FINISH, await endpoint.run(call, infer)
    prepared = await prepare(endpoint, call, None)
    names = endpoint.validator.outputs(prepared.outputs)
    terms = Terms(names, call.profile, call.priority, call.deadline, alone=False)
    most = services.settings.max_reply_bytes
    result = await run(services.counts, endpoint, prepared.inputs, terms, call.stages, None, most)
    return prepared, result
