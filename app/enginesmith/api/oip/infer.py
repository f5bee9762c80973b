"""POST /v2/models/{name}/infer, with JSON and binary tensors."""

import re
from functools import partial

from enginesmith.answering.tensor_output import binary_tensor, json_pieces, json_tensor
from enginesmith.api.codecs.json_body import read_as, read_json
from enginesmith.api.http.request import JSON, Headers, HttpRequest
from enginesmith.api.http.sender import Piece
from enginesmith.api.inference.call import Answer
from enginesmith.api.oip.call import NO_PARAMETERS, answer_request
from enginesmith.api.oip.compression import (
    MIN_COMPRESSED_BYTES,
    choose_coding,
    compress,
    read_decompressed,
)
from enginesmith.api.oip.inputs import RawInput, split_inputs
from enginesmith.api.oip.request import (
    OipRequest,
    RequestParameters,
    malformed,
)
from enginesmith.api.services import Services
from enginesmith.core.tensors import DATATYPES, Array
from enginesmith.system.threads import LARGE_BYTES, LARGE_VALUES, off_loop_if
from enginesmith.tasks.serving import ONLY_INPUT, SentInput

INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
JSON_LENGTH = b"inference-header-content-length"
BINARY = b"application/octet-stream"

_ALIGNMENT = 64
_EXAMPLE = '{"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}]}'
_RAW_REQUEST = OipRequest([], parameters=RequestParameters(binary_data_output=True))


async def handle_oip_infer(services: Services, http: HttpRequest) -> None:
    settings, path = services.settings, INFER_PATH.fullmatch(http.path)
    assert path is not None
    json_length = _json_length(http)

    def allocate(size: int) -> Array:
        """Makes room in shared memory, where binary tensors are aligned and never copied."""
        lead = -(json_length or 0) % _ALIGNMENT
        return services.link.arena.allocate(lead + size)[lead:]

    limit, seconds = settings.max_request_bytes, settings.request_timeout_ms / 1000
    if encoding := http.headers.get(b"content-encoding"):
        body = await read_decompressed(http, encoding, limit, seconds)
    else:
        body = await http.read_body(limit, seconds, None if json_length is None else allocate)
    is_large = False
    inputs: dict[str, SentInput]
    if json_length == 0:
        request, inputs = _RAW_REQUEST, {ONLY_INPUT: RawInput(body)}
    elif json_length is not None and json_length > len(body):
        raise malformed("Inference-Header-Content-Length is longer than the body")
    else:
        is_large = (json_length or len(body)) > LARGE_BYTES
        request = await off_loop_if(is_large, _read_request, body[:json_length])
        inputs = split_inputs(request.inputs, body[json_length or len(body) :])

    encode = partial(_encode, path[1], request, http.headers.get(b"accept-encoding"))
    reply = answer_request(
        services,
        path[1],
        path[2],
        request,
        inputs,
        encode,
        hold=http.hold,
        started=http.started,
        is_large=is_large,
    )
    await http.reply(200, *await reply)


def _read_request(text: Array) -> OipRequest:
    return read_as(read_json(text), OipRequest, _EXAMPLE)


async def _encode(
    model: str, request: OipRequest, accepted: bytes | None, answer: Answer
) -> tuple[list[Piece], bytes, Headers]:
    wishes = {
        one.name: one.parameters.binary_data for one in request.outputs or () if one.parameters
    }
    outputs, tensors, values = [], [], 0
    for name, array in answer.outputs.items():
        if (binary := wishes.get(name)) is None:
            binary = (request.parameters or NO_PARAMETERS).binary_data_output
        output: dict[str, object] = {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
        }
        if binary:
            is_slow = array.dtype.hasobject and array.size > LARGE_VALUES
            tensors.append(await off_loop_if(is_slow, binary_tensor, array))
            output["parameters"] = {"binary_data_size": len(tensors[-1])}
        else:
            output["data"], values = json_tensor(array.ravel()), values + array.size
        outputs.append(output)

    document: dict[str, object] = {
        "model_name": model,
        "model_version": str(answer.version),
        "parameters": answer.describe_run(),
        "outputs": outputs,
        **answer.fields,
    }
    if request.id is not None:
        document["id"] = request.id
    reply = await off_loop_if(values > LARGE_VALUES, json_pieces, document)
    content_type, headers = JSON, []
    if tensors:
        headers.append((JSON_LENGTH, b"%d" % sum(map(len, reply))))
        reply, content_type = [*reply, *tensors], BINARY
    coding = accepted and choose_coding(accepted)
    if coding and sum(map(len, reply)) >= MIN_COMPRESSED_BYTES:
        headers.append((b"content-encoding", coding))
        reply = await compress(reply, coding)
    return reply, content_type, headers


def _json_length(http: HttpRequest) -> int | None:
    text = http.headers.get(JSON_LENGTH)
    if text is not None and not (text.isdigit() and len(text) < 19):
        raise malformed("Inference-Header-Content-Length is not a number of bytes")
    return None if text is None else int(text)
