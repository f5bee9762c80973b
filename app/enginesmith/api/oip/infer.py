"""POST /v2/models/{name}/infer, with JSON and binary tensors."""

import functools
import re
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from enginesmith.answering.body import NON_FINITE
from enginesmith.answering.tensor_output import binary_tensor, json_pieces, json_tensor
from enginesmith.api.codecs.json_body import read_as, read_json
from enginesmith.api.http.request import JSON, Headers, HttpRequest
from enginesmith.api.http.sender import Piece
from enginesmith.api.inference.call import Answer, RunDescription, infer
from enginesmith.api.oip.compression import (
    MIN_COMPRESSED_BYTES,
    choose_coding,
    compress,
    read_decompressed,
)
from enginesmith.api.oip.inputs import RawInput
from enginesmith.api.oip.plan import KEPT_HEADER_BYTES, KEPT_PLANS, Plan
from enginesmith.api.oip.request import OipRequest, malformed
from enginesmith.api.services import Services
from enginesmith.core.tensors import DATATYPES, Array, Shape
from enginesmith.system.threads import LARGE_BYTES, LARGE_VALUES, off_loop, off_loop_if
from enginesmith.tasks.serving import ONLY_INPUT, SentInput

INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
JSON_LENGTH = b"inference-header-content-length"
BINARY = b"application/octet-stream"

_EXAMPLE = '{"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}]}'
_RAW_HEADER = b'{"inputs": [], "parameters": {"binary_data_output": true}}'


class BinarySize(TypedDict):
    binary_data_size: int


class OipOutput(TypedDict):
    name: str
    datatype: str
    shape: Shape
    data: NotRequired[Annotated[list[Any], Meta(description=f"Flat. {NON_FINITE}")]]
    parameters: NotRequired[BinarySize]


class OipReply(TypedDict):
    model_name: str
    model_version: str
    parameters: RunDescription
    outputs: list[OipOutput]
    id: NotRequired[str]


class _HttpPlan(Plan):
    def __init__(self, path: str, accepted: bytes | None, request: OipRequest) -> None:
        found = INFER_PATH.fullmatch(path)
        assert found is not None
        super().__init__(found[1], found[2], request)
        self._coding = accepted and choose_coding(accepted)
        # By output, where it differs from the request as a whole.
        self._is_binary = {
            one.name: one.parameters.binary_data
            for one in request.outputs or ()
            if one.parameters and one.parameters.binary_data is not None
        }

    async def encode(self, answer: Answer) -> tuple[list[Piece], bytes, Headers]:
        if self.classes:
            await self.classify(answer)
        outputs, tensors, values = [], [], 0
        for name, array in answer.outputs.items():
            output: OipOutput = {
                "name": name,
                "datatype": DATATYPES[array.dtype],
                "shape": array.shape,
            }
            if self._is_binary.get(name, self.given.binary_data_output):
                is_slow = array.size > LARGE_VALUES and array.dtype.hasobject
                tensor = await off_loop(binary_tensor, array) if is_slow else binary_tensor(array)
                output["parameters"] = {"binary_data_size": len(tensor)}
                tensors.append(tensor)
            else:
                output["data"], values = json_tensor(array.ravel()), values + array.size
            outputs.append(output)

        document: OipReply = {
            "model_name": self.model,
            "model_version": str(answer.version),
            "parameters": answer.describe_run(),
            "outputs": outputs,
        }
        document.update(answer.fields)  # type: ignore[typeddict-item]
        if self.request.id is not None:
            document["id"] = self.request.id
        reply = await off_loop_if(values > LARGE_VALUES, json_pieces, document)
        content_type, headers = JSON, []
        if tensors:
            headers.append((JSON_LENGTH, b"%d" % sum(map(len, reply))))
            reply, content_type = reply + tensors, BINARY
        if self._coding and sum(map(len, reply)) >= MIN_COMPRESSED_BYTES:
            headers.append((b"content-encoding", self._coding))
            reply = await compress(reply, self._coding)
        return reply, content_type, headers


async def handle_oip_infer(services: Services, http: HttpRequest) -> None:
    settings, json_length = services.settings, _json_length(http)
    limit, seconds = settings.max_request_bytes, settings.request_timeout_ms / 1000
    if encoding := http.headers.get(b"content-encoding"):
        body = await read_decompressed(http, encoding, limit, seconds)
    elif json_length is None:
        body = await http.read_body(limit, seconds)
    else:  # In shared memory, binary tensors are aligned and never copied.
        body = await http.read_body(limit, seconds, services.arena, json_length)
    length = len(body) if json_length is None else json_length
    if length > len(body):
        raise malformed("Inference-Header-Content-Length is longer than the body")

    path, accepted, is_large = http.path, http.headers.get(b"accept-encoding"), length > LARGE_BYTES
    inputs: dict[str, SentInput]
    is_kept = json_length is not None and (
        json_length + len(path) + len(accepted or b"") <= KEPT_HEADER_BYTES
    )
    if json_length == 0:
        plan = (_kept_plan if is_kept else _read_plan)(path, accepted, _RAW_HEADER)
        inputs = {ONLY_INPUT: RawInput(body)}
    else:
        if is_kept:
            plan = _kept_plan(path, accepted, body[:length].tobytes())
        else:
            plan = await off_loop_if(is_large, _read_plan, path, accepted, body[:length])
        inputs = plan.split_inputs(body, length)
    call = plan.call(inputs, settings, http.stages, http.hold, is_large)
    await http.reply(200, *await infer(services, call, plan.encode))


def _read_plan(path: str, accepted: bytes | None, text: bytes | Array) -> _HttpPlan:
    return _HttpPlan(path, accepted, read_as(read_json(text), OipRequest, _EXAMPLE))


_kept_plan = functools.lru_cache(KEPT_PLANS)(_read_plan)


def _json_length(http: HttpRequest) -> int | None:
    text = http.headers.get(JSON_LENGTH)
    if text is not None and not (text.isdigit() and len(text) < 19):
        raise malformed("Inference-Header-Content-Length is not a number of bytes")
    return None if text is None else int(text)
