"""POST /v2/models/{name}/infer, with JSON and binary tensors."""

import math
import re
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, field

from enginesmith.api.exchange import JSON, Exchange
from enginesmith.api.infer import MAX_TIMEOUT_MS
from enginesmith.api.json_body import read_as, read_json
from enginesmith.api.oip.versions import parse_version
from enginesmith.api.services import Services
from enginesmith.api.tensor_input import from_values, read_shape, reshape
from enginesmith.api.tensor_output import json_values, to_json
from enginesmith.errors import InvalidInput
from enginesmith.serving.admission import check_input_names
from enginesmith.serving.inference import Answer, Call, infer
from enginesmith.signature import Signature
from enginesmith.tensors import DATATYPES, Array, Arrays, TensorSpec

INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
JSON_LENGTH = b"inference-header-content-length"

_ALIGNMENT = 64
_EXAMPLE = '{"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}]}'


class InputParameters(Struct):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None


class Input(Struct):
    name: str
    shape: Any
    datatype: str
    data: Any = None
    parameters: InputParameters | None = None


class OutputParameters(Struct):
    binary_data: bool | None = None


class Output(Struct):
    name: str
    parameters: OutputParameters | None = None


class Parameters(Struct):
    binary_data_output: bool = False
    profile: str | None = None
    priority: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    # In microseconds.
    timeout: Annotated[int, Meta(ge=0, le=MAX_TIMEOUT_MS * 1000)] = 0


class InferRequest(Struct):
    inputs: list[Input]
    id: str | None = None
    outputs: list[Output] | None = None
    parameters: Parameters = field(default_factory=Parameters)


async def handle_oip_infer(services: Services, exchange: Exchange) -> None:
    settings, path = services.settings, INFER_PATH.fullmatch(exchange.scope["path"])
    assert path is not None
    json_length = _json_length(exchange)

    def allocate(size: int) -> Array:
        """In shared memory, so that binary tensors are aligned and never copied again."""
        lead = -(json_length or 0) % _ALIGNMENT
        return services.link.arena.allocate(lead + size)[lead:]

    seconds = settings.request_timeout_ms / 1000
    body = await exchange.read_body(
        settings.max_request_bytes, seconds, None if json_length is None else allocate
    )
    if json_length is not None and json_length > len(body):
        raise _malformed("Inference-Header-Content-Length is longer than the body")
    request = read_as(read_json(body[:json_length]), InferRequest, _EXAMPLE)
    binary = body[len(body) if json_length is None else json_length :]

    parameters = request.parameters
    call = Call(
        path[1],
        lambda signature: _read_inputs(request.inputs, binary, signature),
        exchange.started,
        exchange.started + (parameters.timeout / 1e6 or seconds),
        parse_version(path[1], path[2]),
        parameters.profile,
        [output.name for output in request.outputs or ()],
        parameters.priority,
    )
    document, tensors = _write_reply(call.model, request, await infer(services.link, call))
    if tensors:
        length = [(JSON_LENGTH, b"%d" % len(document))]
        await exchange.reply(
            200, b"".join([document, *tensors]), b"application/octet-stream", length
        )
    else:
        await exchange.reply(200, document, JSON)


def _json_length(exchange: Exchange) -> int | None:
    text = exchange.headers.get(JSON_LENGTH)
    if text is not None and not (text.isdigit() and len(text) < 19):
        raise _malformed("Inference-Header-Content-Length is not a number of bytes")
    return None if text is None else int(text)


def _read_inputs(inputs: list[Input], binary: Array, signature: Signature) -> Arrays:
    check_input_names(signature, [tensor.name for tensor in inputs])
    specs = {spec.name: spec for spec in signature.inputs}
    arrays, offset = {}, 0
    for tensor in inputs:
        spec = specs[tensor.name]
        if tensor.datatype.upper() != spec.datatype:
            given = tensor.datatype[:20]
            message = f"Input '{spec.name}' is {given}, but the model expects {spec.datatype}."
            raise InvalidInput(message, "wrong_type", input=spec.name)
        shape = read_shape(tensor.shape, spec)
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if size is None:
            arrays[spec.name] = reshape(from_values(tensor.data, spec), shape, spec)
        else:
            arrays[spec.name] = _view(binary[offset : offset + size], size, shape, spec)
            offset += size
    if offset != len(binary):
        raise _malformed(
            f"it has {len(binary)} bytes of binary data, but its inputs declare {offset}"
        )
    return arrays


def _view(data: Array, size: int, shape: tuple[int, ...], spec: TensorSpec) -> Array:
    needed = math.prod(shape) * spec.dtype.itemsize
    if not size == len(data) == needed:
        raise _malformed(
            f"input '{spec.name}', {spec.datatype} {list(shape)}, needs {needed} bytes, "
            f"but declares {size} and has {len(data)}"
        )
    return (
        (data != 0).reshape(shape)
        if spec.datatype == "BOOL"
        else np.ndarray(shape, spec.dtype, data)
    )


def _write_reply(model: str, request: InferRequest, answer: Answer) -> tuple[bytes, list[bytes]]:
    wishes = {
        output.name: output.parameters.binary_data
        for output in request.outputs or ()
        if output.parameters and output.parameters.binary_data is not None
    }
    outputs, tensors = [], []
    for name, array in answer.outputs.items():
        output = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if wishes.get(name, request.parameters.binary_data_output):
            tensors.append(array.tobytes())
            outputs.append(output | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            outputs.append(output | {"data": json_values(array.ravel())})
    run, route = answer.run, answer.route
    document = {
        "model_name": model,
        "model_version": str(answer.version),
        "parameters": {
            "build": route.build,
            "backend": route.backend,
            "profile": run.profile,
            "batch_size": run.batch_size,
        },
        "outputs": outputs,
    }
    return to_json(document if request.id is None else document | {"id": request.id}), tensors


def _malformed(problem: str) -> InvalidInput:
    return InvalidInput(f"The request cannot be read: {problem}.", "invalid_binary_data")
