"""A request of the protocol, whether it came by HTTP or by gRPC."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from enginesmith.api.inference.call import Answer, Call, infer
from enginesmith.api.inference.running import Inputs
from enginesmith.api.inference.sequences import read_step
from enginesmith.api.oip.classification import classify
from enginesmith.api.oip.request import OipRequest, RequestParameters
from enginesmith.api.oip.versions import parse_version
from enginesmith.api.services import Services
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.system.threads import off_loop
from enginesmith.tasks.detection.serve.boxes import BoxFilter
from enginesmith.tasks.pictures.serve.inputs import PictureReader, Pictures

T = TypeVar("T")

NO_PARAMETERS = RequestParameters()


@dataclass(slots=True)
class OipAnswer:
    version: int
    # With classes in place of the scores, where they were asked for.
    outputs: Arrays
    parameters: dict[str, object]
    # Of pictures and detections.
    fields: dict[str, object]


async def answer_request(
    services: Services,
    model: str,
    version: str | None,
    request: OipRequest,
    read: Callable[[Signature], Awaitable[tuple[Arrays, Pictures]]],
    encode: Callable[[OipAnswer], Awaitable[T]],
    hold: Callable[[int], None],
    started: float,
) -> T:
    given, settings = request.parameters or NO_PARAMETERS, services.settings
    deadline = started + (given.timeout / 1e6 or settings.request_timeout_ms / 1000)
    pictures = PictureReader(settings, hold, deadline, BoxFilter(given.threshold, given.iou))
    asked = {output.name: output.parameters for output in request.outputs or ()}

    async def read_inputs(signature: Signature) -> Inputs:
        return await pictures.read(*await read(signature), signature, call.endpoint)

    async def finish(answer: Answer) -> T:
        signature, run, route = answer.signature, answer.run, answer.route
        fields = await pictures.describe(signature, answer.outputs) if signature.images else {}
        for name, wish in asked.items():
            if wish and (count := wish.classification):
                scores = answer.outputs[name]
                shape, strings = await off_loop(classify, scores, name, signature, count)
                answer.outputs[name] = np.array(strings, object).reshape(shape)
        parameters: dict[str, object] = {
            "build": route.build,
            "backend": route.backend,
            "device": route.device,
            "profile": run.profile,
            "batch_size": run.batch_size,
        }
        return await encode(OipAnswer(answer.version, answer.outputs, parameters, fields))

    call = Call(
        model,
        started,
        deadline,
        parse_version(model, version),
        given.profile,
        list(asked),
        given.priority,
        given.build,
        read_step(given.sequence_id, given.sequence_start, given.sequence_end),
    )
    return await infer(services.link, call, read_inputs, finish)
