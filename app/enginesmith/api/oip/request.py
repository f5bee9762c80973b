"""The JSON part of an inference request."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from enginesmith.answering.body import MAX_TIMEOUT_MS
from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Shape, TensorSpec
from enginesmith.tasks.family import with_task_parameters


class TensorParameters(Struct):
    shared_memory_region: Annotated[Any, Meta(description="Not supported.")] = None

    def __post_init__(self) -> None:
        if self.shared_memory_region is not None:
            message = "Shared memory is not supported. Send tensors in the request, as binary data."
            raise InvalidInput(message, "unsupported_parameter")


class InputParameters(TensorParameters):
    binary_data_size: (
        Annotated[int, Meta(ge=0, description="Its bytes after the JSON, in place of `data`.")]
        | None
    ) = None


class RequestInput(Struct):
    name: str
    shape: Annotated[Any, Meta(extra_json_schema={"type": "array", "items": {"type": "integer"}})]
    datatype: str
    data: Annotated[Any, Meta(description="Row-major, flat or nested.")] = None
    parameters: InputParameters | None = None


class OutputParameters(TensorParameters):
    binary_data: bool | None = None
    classification: Annotated[
        int, Meta(ge=0, description="Answer with this many 'value:index:label', largest first.")
    ] = 0


class RequestOutput(Struct):
    name: str
    parameters: OutputParameters | None = None


@with_task_parameters
class RequestParameters(Struct):
    binary_data_output: bool = False
    profile: str | None = None
    priority: Annotated[
        int, Meta(ge=0, le=2**31 - 1, description="1 is the most urgent, and 0 the default.")
    ] = 0
    timeout: Annotated[
        int, Meta(ge=0, le=MAX_TIMEOUT_MS * 1000, description="In microseconds.")
    ] = 0
    build: Annotated[str | None, Meta(description="Any succeeded build of the model.")] = None
    sequence_id: Annotated[Any, Meta(description="A whole number or a string.")] = None
    sequence_start: bool = False
    sequence_end: bool = False


class OipRequest(Struct):
    inputs: list[RequestInput]
    id: str | None = None
    outputs: list[RequestOutput] | None = None
    parameters: RequestParameters | None = None


def input_shape(spec: TensorSpec, signature: Signature) -> Shape:
    """Returns its shape with the sizes that every profile fixes, as clients make tensors by it."""
    ranges = [profile.inputs[spec.name] for profile in signature.profiles]
    ends = [end for one in ranges if not one.values for end in (one.min, one.max)]
    shape = list(spec.shape)
    for axis, sizes in enumerate(zip(*ends, strict=True)):
        if len(set(sizes)) == 1 and not (signature.batchable and axis == spec.batch_axis):
            shape[axis] = sizes[0]
    return tuple(shape)


def malformed(problem: str) -> InvalidInput:
    return InvalidInput(f"The request cannot be read: {problem}.", "invalid_binary_data")
