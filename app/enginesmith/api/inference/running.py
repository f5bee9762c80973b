"""Runs one request's tensors on an engine that is ready."""

from functools import partial

from msgspec import Struct

from enginesmith.answering.pieces import run_parts
from enginesmith.answering.validation import Part
from enginesmith.api.counts import Counts
from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.inference.runner_client import Terms
from enginesmith.api.inference.sequences import with_states
from enginesmith.api.stages import QUEUE, Stages
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.runner_messages import Reply
from enginesmith.tasks.serving import Inputs


class Result(Struct):
    outputs: Arrays
    runs: list[Reply]
    rows: int
    # A pipeline has sent its results already.
    ends_stream: bool = False


async def run(
    counts: Counts,
    endpoint: Endpoint,
    inputs: Inputs,
    terms: Terms,
    stages: Stages,
    traffic_of: str | None,
    max_reply_bytes: int,
) -> Result:
    """Checks and runs the inputs. They count as one request in the traffic of `traffic_of`."""
    if isinstance(inputs, dict):
        parts = [_checked(counts, endpoint, inputs, terms, traffic_of)]
    else:
        parts = [_checked(counts, endpoint, one, terms, traffic_of) for one in inputs]
    stages.enter(QUEUE)
    if len(parts) == 1 and not parts[0].plan.pieces:
        outputs, reply = await endpoint.run(parts[0].arrays, terms)
        replies, plan = [reply], parts[0].plan
        rows, batch_size = plan.rows, reply.batch_size
    elif terms.step:
        message = "A sequence's step must fit one run of the engine. Send fewer rows."
        raise InvalidInput(message, "shape_outside_profile")
    else:
        run_piece, most = partial(endpoint.run, terms=terms), max_reply_bytes
        outputs, replies = await run_parts(
            run_piece, endpoint.signature, parts, terms.outputs, most
        )
        # Texts of unlike lengths make several batches, and the fullest stands for the request.
        plan = max((part.plan for part in parts), key=lambda plan: plan.rows)
        rows = sum(part.plan.rows for part in parts)
        batch_size = max(reply.batch_size for reply in replies)

    if traffic_of:
        seen = counts.seen(traffic_of, plan.shapes)
        seen.requests += 1
        seen.batch_sizes[batch_size] = seen.batch_sizes.get(batch_size, 0) + 1
    return Result(dict(zip(terms.outputs, outputs, strict=True)), replies, rows)


def _checked(
    counts: Counts, endpoint: Endpoint, inputs: Arrays, terms: Terms, traffic_of: str | None
) -> Part:
    if terms.step:
        inputs = with_states(endpoint.signature, inputs, terms.step)
    try:
        return endpoint.validator.part(inputs, terms.profile)
    except InvalidInput as error:
        if traffic_of and error.code == "shape_outside_profile":
            inputs = endpoint.validator.completed(inputs)
            shapes = [(spec.name, inputs[spec.name].shape) for spec in endpoint.signature.inputs]
            seen = counts.seen(traffic_of, tuple(shapes))
            seen.requests += 1
            seen.refused += 1
        raise
