"""Runs one request's tensors on an engine that is ready."""

from dataclasses import dataclass

from enginesmith.answering.pieces import run_parts
from enginesmith.answering.validation import Part
from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.inference.runner_client import Terms
from enginesmith.api.inference.sequences import with_states
from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.backends.ladder import rows_of
from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays
from enginesmith.core.traffic import Shapes
from enginesmith.ipc.runner_messages import Reply
from enginesmith.tasks.serving import Inputs


@dataclass(slots=True)
class Result:
    outputs: Arrays
    runs: list[Reply]
    rows: int


async def run(
    link: SupervisorClient, endpoint: Endpoint, inputs: Inputs, terms: Terms, traffic_of: str | None
) -> Result:
    """Checks and runs the inputs. Their shapes count as traffic of the model `traffic_of`."""
    signature = endpoint.signature
    batches = [inputs] if isinstance(inputs, dict) else inputs
    parts = [_checked(link, endpoint, one, terms, traffic_of) for one in batches]
    if len(parts) == 1 and not parts[0].pieces:
        outputs, reply = await endpoint.run(parts[0].arrays, terms)
        replies = [reply]
    elif terms.step:
        message = "A sequence's step must fit one run of the engine. Send fewer rows."
        raise InvalidInput(message, "shape_outside_profile")
    else:
        outputs, replies = await run_parts(
            lambda arrays: endpoint.run(arrays, terms),
            signature,
            parts,
            terms.outputs,
            link.settings.max_reply_bytes,
        )

    rows, batch_size = 0, replies[-1].batch_size
    for part in parts:
        rows += rows_of(signature, [one.shape for one in part.arrays]) if signature.batchable else 1
        if traffic_of:
            seen = link.seen(traffic_of, _named_shapes(signature, part.arrays))
            seen.requests += 1
            seen.batch_sizes[batch_size] = seen.batch_sizes.get(batch_size, 0) + 1
    return Result(dict(zip(terms.outputs, outputs, strict=True)), replies, rows)


def _checked(
    link: SupervisorClient, endpoint: Endpoint, inputs: Arrays, terms: Terms, traffic_of: str | None
) -> Part:
    if terms.step:
        inputs = with_states(endpoint.signature, inputs, terms.step)
    try:
        return endpoint.validator.part(inputs, terms.profile)
    except InvalidInput as error:
        if traffic_of and error.code == "shape_outside_profile":
            inputs = endpoint.validator.completed(inputs)
            arrays = [inputs[spec.name] for spec in endpoint.signature.inputs]
            seen = link.seen(traffic_of, _named_shapes(endpoint.signature, arrays))
            seen.requests += 1
            seen.refused += 1
        raise


def _named_shapes(signature: Signature, arrays: list[Array]) -> Shapes:
    return tuple([(s.name, array.shape) for s, array in zip(signature.inputs, arrays, strict=True)])
