"""Runs a pipeline's examples at its first load, as only then are its models there to call."""

import asyncio
from functools import partial
from typing import Any

from msgspec.structs import asdict

from enginesmith.answering.body import InferBody, parsed_reply, task_request
from enginesmith.api.inference.call import Call
from enginesmith.api.inference.path import answer_to
from enginesmith.api.services import Services
from enginesmith.api.stages import Stages
from enginesmith.core.errors import ServiceError
from enginesmith.core.findings import Verification
from enginesmith.core.pipelines import EXAMPLES_TOLERANCE
from enginesmith.examples.judge import Judge
from enginesmith.examples.verdict import judge_examples
from enginesmith.ipc.control_messages import Examine
from enginesmith.tasks.serving import TaskAnswer


class _NoVerdict(Exception):
    """An example failed for a cause that may pass."""


async def examine(services: Services, order: Examine) -> Verification:
    """Returns the verdict. Its `passed` is None if the examples could not be run."""
    endpoint = await services.routes.connect_unrouted(order.address, order.signature)
    (client,) = endpoint.replicas

    async def reply_to(body: InferBody) -> dict[str, Any]:
        stages, seconds = Stages(), (body.timeout_ms or services.settings.request_timeout_ms) / 1000
        request = task_request(body, stages.started + seconds)
        call = Call(**asdict(request), model=order.model, stages=stages, is_traffic=False)
        try:
            result = await endpoint.run(call, partial(answer_to, services))
        except ServiceError as error:
            if error.status in (429, 503) or not client.is_open:
                raise _NoVerdict(error.message) from None
            raise
        answer = TaskAnswer(outputs=result.outputs)
        return await asyncio.to_thread(parsed_reply, body, order.signature, answer)

    judge = Judge(order.tolerance or EXAMPLES_TOLERANCE)
    try:
        return await judge_examples(order.examples, judge, reply_to, Verification(True))
    except (_NoVerdict, ServiceError, OSError) as cause:
        return Verification(None, reason=f"Its examples could not be run. {cause}")
    finally:
        client.close_when_answered()
