"""A request of the protocol, whether it came by HTTP or by gRPC."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import numpy as np

from enginesmith.api.inference.call import Answer, Call, infer
from enginesmith.api.inference.sequences import read_step
from enginesmith.api.oip.classification import classify
from enginesmith.api.oip.request import OipRequest, RequestParameters
from enginesmith.api.oip.versions import parse_version
from enginesmith.api.services import Services
from enginesmith.system.threads import off_loop
from enginesmith.tasks.serving import SentInput, stated_parameters

T = TypeVar("T")

NO_PARAMETERS = RequestParameters()


async def answer_request(
    services: Services,
    model: str,
    version: str | None,
    request: OipRequest,
    inputs: dict[str, SentInput],
    encode: Callable[[Answer], Awaitable[T]],
    *,
    hold: Callable[[int], None],
    started: float,
    is_large: bool,
) -> T:
    """Runs the request. `encode` gets classes in place of scores, where they were asked for."""
    given = request.parameters or NO_PARAMETERS
    asked = {output.name: output.parameters for output in request.outputs or ()}

    async def finish(answer: Answer) -> T:
        for name, wish in asked.items():
            if wish and (count := wish.classification):
                scores = answer.outputs[name]
                shape, strings = await off_loop(classify, scores, name, answer.signature, count)
                answer.outputs[name] = np.array(strings, object).reshape(shape)
        return await encode(answer)

    call = Call(
        model=model,
        version=parse_version(model, version),
        build=given.build,
        inputs=inputs,
        parameters=stated_parameters(given),
        outputs=list(asked),
        profile=given.profile,
        priority=given.priority,
        step=read_step(given.sequence_id, given.sequence_start, given.sequence_end),
        started=started,
        deadline=started + (given.timeout / 1e6 or services.settings.request_timeout_ms / 1000),
        hold=hold,
        is_large=is_large,
    )
    return await infer(services.link, call, finish)
