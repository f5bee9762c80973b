"""What a body of /infer asks of a model, and what its reply says of the answer."""

from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
from msgspec import Meta, Struct

from enginesmith.answering.sent import JsonInput
from enginesmith.answering.tensor_output import json_pieces, json_tensor
from enginesmith.answering.top_k import RankedClass, Score, ranked_outputs, top_classes
from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import DATATYPES, Shape
from enginesmith.tasks.family import with_task_parameters
from enginesmith.tasks.serving import TaskAnswer, TaskRequest, stated_parameters

NON_FINITE = 'NaN and infinities are the strings "NaN", "Infinity" and "-Infinity".'
MAX_TIMEOUT_MS = 3_600_000


@with_task_parameters
class InferBody(Struct, forbid_unknown_fields=True):
    """A body of /infer, without the fields that choose a model or continue a sequence."""

    inputs: dict[str, Any]
    profile: str | None = None
    outputs: list[str] | None = None
    timeout_ms: Annotated[float, Meta(gt=0, le=MAX_TIMEOUT_MS)] | None = None
    priority: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    top_k: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    score: Score | None = None


class Output(TypedDict):
    datatype: str
    shape: Shape
    data: NotRequired[Annotated[Any, Meta(description=f"Nested like `shape`. {NON_FINITE}")]]
    # With `top_k`, these two take the place of `data`.
    score: NotRequired[Score]
    classes: NotRequired[list[RankedClass | list[Any]]]


def check_score(body: InferBody) -> None:
    if body.score and not body.top_k:
        raise InvalidInput("score only serves top_k. Add that, or drop it.", "invalid_request")


def task_request(body: InferBody, deadline: float) -> TaskRequest:
    """Translates a body that the service itself sends, which is always JSON."""
    check_score(body)
    return TaskRequest(
        inputs={name: JsonInput(value) for name, value in body.inputs.items()},
        parameters=stated_parameters(body),
        outputs=body.outputs,
        profile=(body.profile or "").strip() or None,
        top_k=body.top_k,
        deadline=deadline,
        is_large=True,
    )


def shown_outputs(body: InferBody, answer: TaskAnswer) -> dict[str, Any]:
    """Leaves out the tensors that the answer's fields explain, unless the body names them."""
    if answer.is_interpreted:
        return {name: answer.outputs[name] for name in body.outputs or ()}
    return answer.outputs


def parsed_reply(body: InferBody, signature: Signature, answer: TaskAnswer) -> dict[str, Any]:
    """Returns the reply as a client would parse it, without the fields about the run."""
    answer.outputs = shown_outputs(body, answer)
    document = {"outputs": describe_outputs(body, signature, answer), **answer.fields}
    return msgspec.json.decode(b"".join(json_pieces(document)), type=dict[str, Any])


def describe_outputs(
    body: InferBody, signature: Signature, answer: TaskAnswer
) -> dict[str, Output]:
    """Returns a reply's `outputs`, for `json_pieces` to write."""
    count, score = body.top_k, body.score or "raw"
    if answer.is_interpreted:  # The task has applied top_k.
        count = None
        if body.score:
            message = "This model's scores are shares already. Drop score."
            raise InvalidInput(message, "invalid_request")
    ranked = ranked_outputs(signature, answer.outputs) if count else ()
    outputs: dict[str, Output] = {}
    for name, array in answer.outputs.items():
        output: Output = {"datatype": DATATYPES[array.dtype], "shape": array.shape}
        outputs[name] = output
        if count and name in ranked:
            labels = signature.labels.get(name, [])
            output |= {"score": score, "classes": top_classes(array, count, score, labels)}
        else:
            output["data"] = json_tensor(array)
    return outputs
