"""POST /v2/models/{name}/infer, with JSON and binary tensors."""

import functools
import re
from operator import attrgetter
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from enginesmith.answering.body import NON_FINITE
from enginesmith.answering.tensor_output import binary_tensor, json_pieces, json_tensor
from enginesmith.api.codecs.json_body import read_as, read_json
from enginesmith.api.http.request import JSON, Headers, HttpRequest
from enginesmith.api.http.sender import Piece
from enginesmith.api.inference.call import Answer, RunDescription
from enginesmith.api.inference.path import infer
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
# For each plan. A model's replies differ mostly in the size of their batch.
_KEPT_HEADS = 64
# All that a reply's JSON tells of its run, and of an output. A build has one backend.
_RUN = attrgetter("version", "route.build", "route.device", "run.profile", "run.batch_size")
_FORM = attrgetter("dtype", "shape")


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
    def __init__(self, path: str, accepted: bytes, request: OipRequest) -> None:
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
        self._kept_heads: dict[tuple[object, ...], list[Piece]] = {}

    async def encode(self, answer: Answer) -> tuple[list[Piece], bytes, Headers]:
        if self.classes:
            await self.classify(answer)
        outputs, tensors = answer.outputs, {}
        for name, array in outputs.items():
            if self._is_binary.get(name, self.given.binary_data_output):
                if array.size > LARGE_VALUES and array.dtype.hasobject:
                    tensors[name] = await off_loop(binary_tensor, array)
                else:
                    tensors[name] = binary_tensor(array)
        if answer.fields or len(tensors) < len(outputs):
            values = sum(array.size for name, array in outputs.items() if name not in tensors)
            reply = await off_loop_if(values > LARGE_VALUES, self._head, answer, tensors)
        else:
            reply = self._kept_head(answer, tensors)
        content_type, headers = JSON, []
        if tensors:
            content_type, headers = BINARY, [(JSON_LENGTH, b"%d" % sum(map(len, reply)))]
            reply = [*reply, *tensors.values()]
        if self._coding and sum(map(len, reply)) >= MIN_COMPRESSED_BYTES:
            headers.append((b"content-encoding", self._coding))
            reply = await compress(reply, self._coding)
        return reply, content_type, headers

    def _head(self, answer: Answer, tensors: dict[str, Piece]) -> list[Piece]:
        """Writes the reply's JSON, which holds the values of the outputs that are not `tensors`."""
        outputs = []
        for name, array in answer.outputs.items():
            output: OipOutput = {
                "name": name,
                "datatype": DATATYPES[array.dtype],
                "shape": array.shape,
            }
            if name in tensors:
                output["parameters"] = {"binary_data_size": len(tensors[name])}
            else:
                output["data"] = json_tensor(array.ravel())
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
        return json_pieces(document)

    def _kept_head(self, answer: Answer, tensors: dict[str, Piece]) -> list[Piece]:
        """Gives the JSON of a reply that holds no values in it, and so is often like the last."""
        forms, sizes = map(_FORM, answer.outputs.values()), map(len, tensors.values())
        key = (_RUN(answer), *tensors, *forms, *sizes)
        if (head := self._kept_heads.get(key)) is None:
            head = self._head(answer, tensors)
            if len(self._kept_heads) == _KEPT_HEADS:
                self._kept_heads.clear()
            if len(head[0]) <= KEPT_HEADER_BYTES:
                self._kept_heads[key] = head
        return head


async def handle_oip_infer(services: Services, http: HttpRequest) -> None:
    settings, headers = services.settings, http.headers
    json_length = _json_length(headers[JSON_LENGTH]) if JSON_LENGTH in headers else None
    limit, seconds = settings.max_request_bytes, settings.request_timeout_ms / 1000
    if encoding := headers.get(b"content-encoding"):
        body = await read_decompressed(http, encoding, limit, seconds)
    elif json_length is None:
        body = await http.read_body(limit, seconds)
    else:  # In shared memory, binary tensors are aligned and never copied.
        body = await http.read_body(limit, seconds, services.arena, json_length)
    length = len(body) if json_length is None else json_length
    if length > len(body):
        raise malformed("Inference-Header-Content-Length is longer than the body")

    path, accepted, is_large = http.path, headers.get(b"accept-encoding", b""), length > LARGE_BYTES
    is_raw = json_length == 0
    if json_length is not None and length + len(path) + len(accepted) <= KEPT_HEADER_BYTES:
        plan = _kept_plan(path, accepted, _RAW_HEADER if is_raw else body[:length].tobytes())
    else:
        text = _RAW_HEADER if is_raw else body[:length]
        plan = await off_loop_if(is_large, _read_plan, path, accepted, text)
    inputs: dict[str, SentInput]
    inputs = {ONLY_INPUT: RawInput(body)} if is_raw else plan.split_inputs(body, length)
    call = plan.call(inputs, settings, http.stages, http.hold, is_large)
    await http.reply(200, *await infer(services, call, plan.encode))


def _read_plan(path: str, accepted: bytes, text: bytes | Array) -> _HttpPlan:
    return _HttpPlan(path, accepted, read_as(read_json(text), OipRequest, _EXAMPLE))


_kept_plan = functools.lru_cache(KEPT_PLANS)(_read_plan)


def _json_length(text: bytes) -> int:
    if not (text.isdigit() and len(text) < 19):
        raise malformed("Inference-Header-Content-Length is not a number of bytes")
    return int(text)
