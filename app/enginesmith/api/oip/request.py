"""An inference request: its JSON part, and the tensors that it stands for."""

import math
from typing import Annotated, Any, NoReturn

import numpy as np
from msgspec import Meta, Struct

from enginesmith.api.codecs.tensor_input import (
    from_binary_strings,
    from_values,
    read_shape,
    reshape,
)
from enginesmith.api.inference.validation import check_input_names
from enginesmith.api.oip.pictures import picture_files
from enginesmith.api.routes.infer import MAX_TIMEOUT_MS
from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Array, Arrays, Shape, TensorSpec
from enginesmith.tasks.detection.serve.boxes import Share
from enginesmith.tasks.pictures.serve.inputs import Pictures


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
    threshold: Annotated[Share | None, Meta(description="For a detector, as in /infer.")] = None
    iou: Annotated[Share | None, Meta(description="For a detector, as in /infer.")] = None
    sequence_id: Annotated[Any, Meta(description="A whole number or a string.")] = None
    sequence_start: bool = False
    sequence_end: bool = False


class OipRequest(Struct):
    inputs: list[RequestInput]
    id: str | None = None
    outputs: list[RequestOutput] | None = None
    parameters: RequestParameters | None = None


def read_inputs(
    inputs: list[RequestInput], binary: Array, signature: Signature
) -> tuple[Arrays, Pictures]:
    specs = {spec.name: spec for spec in signature.inputs}
    arrays, offset = {}, 0
    pictures: Pictures = {}
    for tensor in inputs:
        if (spec := specs.pop(tensor.name, None)) is None:
            _refuse_names(inputs, signature)
        datatype = tensor.datatype.upper()
        has_files = datatype == "BYTES" and spec.name in signature.images
        if datatype != spec.datatype and not has_files:
            given = tensor.datatype[:20]
            message = f"Input '{spec.name}' is {given}, but the model expects {spec.datatype}."
            raise InvalidInput(message, "wrong_type", input=spec.name)
        shape = read_shape(tensor.shape, spec)
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if (size is None) == (tensor.data is None):
            message = f"Input '{spec.name}' needs either 'data' or 'parameters.binary_data_size'."
            raise InvalidInput(message, "invalid_tensor", input=spec.name)
        if has_files:
            data = tensor.data if size is None else binary[offset : offset + size].tobytes()
            pictures[spec.name] = picture_files(data, shape, spec)
            offset += size or 0
        elif size is None:
            arrays[spec.name] = reshape(from_values(tensor.data, spec), shape, spec)
        else:
            arrays[spec.name] = _view(binary[offset : offset + size], size, shape, spec)
            offset += size
    if not all(spec.optional for spec in specs.values()):
        _refuse_names(inputs, signature)
    if offset != len(binary):
        raise malformed(
            f"it has {len(binary)} bytes of binary data, but its inputs declare {offset}"
        )
    return arrays, pictures


def input_shape(spec: TensorSpec, signature: Signature) -> Shape:
    """With the sizes that every profile fixes, which clients make their tensors by."""
    ranges = [profile.inputs[spec.name] for profile in signature.profiles]
    ends = [end for one in ranges if not one.values for end in (one.min, one.max)]
    shape = list(spec.shape)
    for axis, sizes in enumerate(zip(*ends, strict=True)):
        if len(set(sizes)) == 1 and not (signature.batchable and axis == spec.batch_axis):
            shape[axis] = sizes[0]
    return tuple(shape)


def read_raw_input(body: Array, signature: Signature) -> tuple[Arrays, Pictures]:
    """The body is one tensor and nothing else, so its size must settle its shape."""
    required = [spec for spec in signature.inputs if not spec.optional]
    if (count := len(required)) != 1:
        raise malformed(f"a raw body is one input, but the model has {count}. List them in JSON")
    spec = required[0]
    if spec.datatype == "BYTES":
        raise malformed("a raw body cannot hold strings. State their shape in JSON")
    shape = list(input_shape(spec, signature))
    if signature.batches_first_axis and FREE in shape[1:]:
        shape[0] = 1
    if shape.count(FREE) > 1:
        raise malformed(f"a raw body cannot settle the shape {list(spec.shape)}. State it in JSON")
    if FREE in shape:
        step = -math.prod(shape) * spec.dtype.itemsize
        if not step or len(body) % step:
            raise malformed(
                f"input '{spec.name}', {spec.datatype} {list(spec.shape)}, needs a multiple of "
                f"{step} bytes, but the body has {len(body)}"
            )
        shape[shape.index(FREE)] = len(body) // step
    return {spec.name: _view(body, len(body), tuple(shape), spec)}, {}


def malformed(problem: str) -> InvalidInput:
    return InvalidInput(f"The request cannot be read: {problem}.", "invalid_binary_data")


def _refuse_names(inputs: list[RequestInput], signature: Signature) -> NoReturn:
    check_input_names(signature, dict.fromkeys(tensor.name for tensor in inputs))
    raise InvalidInput("An input is listed twice. Stack its rows in one.", "invalid_request")


def _view(data: Array, size: int, shape: Shape, spec: TensorSpec) -> Array:
    if spec.datatype == "BYTES":
        return from_binary_strings(data.tobytes(), shape, spec)
    needed = math.prod(shape) * spec.dtype.itemsize
    if not size == len(data) == needed:
        raise malformed(
            f"input '{spec.name}', {spec.datatype} {list(shape)}, needs {needed} bytes, "
            f"but declares {size} and has {len(data)}"
        )
    return (
        (data != 0).reshape(shape)
        if spec.datatype == "BOOL"
        else np.ndarray(shape, spec.dtype, data)
    )
