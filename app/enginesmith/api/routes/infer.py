"""POST /infer: JSON or a form of .npy files and pictures in, JSON or .npz out."""

import json
import re
from contextlib import closing
from functools import partial
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from enginesmith.answering.body import (
    InferBody,
    Output,
    check_score,
    describe_outputs,
    shown_outputs,
)
from enginesmith.answering.sent import FormInput, FormText, JsonInput
from enginesmith.answering.tensor_output import json_pieces, to_npz, value_count
from enginesmith.api.codecs.forms import FormReader, is_form
from enginesmith.api.codecs.json_body import read_json, read_naming_model
from enginesmith.api.http.request import EVENT_STREAM, JSON, Headers, HttpRequest
from enginesmith.api.http.sender import Piece
from enginesmith.api.inference.call import Answer, Call, RunDescription
from enginesmith.api.inference.path import infer
from enginesmith.api.inference.sequences import SequenceId, read_step
from enginesmith.api.services import Services
from enginesmith.api.stages import Stages
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Array
from enginesmith.system.threads import LARGE_BYTES, LARGE_VALUES, off_loop_if
from enginesmith.tasks.family import parameter_owners
from enginesmith.tasks.serving import SentInput, stated_parameters

NPZ = b"application/x-npz"
# Proxies refuse a reply whose headers pass 4 KiB.
MAX_ITEMS_IN_HEADER = 16

# Times faster than to read or write numbers as text.
_COPYING = 16
_JSON_EXAMPLE = '{"model": "NAME", "inputs": {"x": [[1, 2]]}}'
_FORM_EXAMPLE = "-F model=NAME -F x=@x.npy"

_Reply = tuple[list[Piece], bytes, Headers]


class InferRequest(InferBody, kw_only=True):
    model: str
    version: Annotated[int, Meta(ge=1)] | None = None
    build: str | None = None
    sequence_id: SequenceId = None
    sequence_start: bool = False
    sequence_end: bool = False


# The tasks' parameters mean nothing to a pipeline, so its inputs may have their names.
_OWN_FIELDS = set(InferRequest.__struct_fields__) - parameter_owners().keys()


class Timing(TypedDict):
    queue_ms: float
    compute_ms: float


class InferReply(RunDescription):
    model: str
    version: int
    outputs: dict[str, Output]
    timing: Timing


class _File(bytearray):
    def write(self, data: memoryview) -> None:
        self.extend(data)

    def close(self) -> None:
        pass


async def handle_infer(services: Services, http: HttpRequest) -> None:
    settings = services.settings
    if http.scope["query_string"]:
        message = f"/infer takes no query parameters. Options go in the body: {_JSON_EXAMPLE}"
        raise InvalidInput(message, "invalid_request")
    if http.headers.get(b"content-encoding", b"identity").lower() != b"identity":
        message = "/infer takes no compressed body. /v2/models/NAME/infer does."
        raise InvalidInput(message, "invalid_request")
    body = await http.read_body(settings.max_request_bytes, settings.request_timeout_ms / 1000)
    content_type = http.headers.get(b"content-type", b"")
    has_files = is_form(content_type)
    is_large = len(body) > LARGE_BYTES * (_COPYING if has_files else 1)
    read = partial(_read_form, services, content_type) if has_files else _read_json
    request = await off_loop_if(is_large, read, body, http.stages)
    del body
    as_npz = NPZ in (accepted := http.headers.get(b"accept", b"").lower())
    if as_npz and request.top_k:
        message = "top_k answers in JSON. Drop it, or the header for .npz."
        raise InvalidInput(message, "invalid_request")
    check_score(request)

    sent = _form_input if has_files else JsonInput
    call = Call(
        model=request.model.strip(),
        version=request.version,
        build=(request.build or "").strip() or None,
        inputs={name: sent(value) for name, value in request.inputs.items()},
        parameters=stated_parameters(request),
        outputs=request.outputs,
        profile=(request.profile or "").strip() or None,
        top_k=request.top_k,
        priority=request.priority or 0,
        step=read_step(request.sequence_id, request.sequence_start, request.sequence_end),
        stages=http.stages,
        deadline=http.stages.started + (request.timeout_ms or settings.request_timeout_ms) / 1000,
        hold=http.hold,
        is_large=is_large,
        is_for_tensors=as_npz,
    )
    if EVENT_STREAM in accepted and not as_npz:
        call.send_result = send = partial(_send_event, http, call.model, request)
        await infer(services, call, send)
        await http.end_events()
    else:
        encode = partial(_encode_npz if as_npz else _encode_json, call.model, request)
        await http.reply(200, *await infer(services, call, encode))


async def _send_event(http: HttpRequest, model: str, request: InferRequest, answer: Answer) -> None:
    if not answer.ends_stream:
        pieces, *_ = await _encode_json(model, request, answer)
        await http.send_event(pieces)


async def _encode_json(model: str, request: InferRequest, answer: Answer) -> _Reply:
    answer.outputs = shown_outputs(request, answer)
    is_large = sum(map(value_count, answer.outputs.values())) > LARGE_VALUES
    return await off_loop_if(is_large, _write_json, model, request, answer), JSON, ()


async def _encode_npz(model: str, request: InferRequest, answer: Answer) -> _Reply:
    answer.outputs = shown_outputs(request, answer)
    is_large = sum(map(value_count, answer.outputs.values())) > LARGE_VALUES * _COPYING
    archive = await off_loop_if(is_large, to_npz, answer.outputs)
    return [archive], NPZ, _describing_headers(model, answer)


def _read_json(body: Array, stages: Stages) -> InferRequest:
    return read_naming_model(read_json(body), InferRequest, _JSON_EXAMPLE, stages)


def _form_input(value: str | list[bytearray]) -> SentInput:
    return FormText(value) if isinstance(value, str) else FormInput(value)


def _read_form(
    services: Services, content_type: bytes, body: Array, stages: Stages
) -> InferRequest:
    files: dict[str, list[bytearray]] = {}

    def open_file(name: str, file_name: str | None) -> _File | None:
        if file_name is None:
            return None
        files.setdefault(name, []).append(file := _File())
        return file

    with closing(FormReader(content_type, open_file)) as form:
        form.feed(body.tobytes())
        form.finish()
    options: dict[str, Any] = {name: text for name, text in form.fields.items() if text}
    texts = _take_pipeline_inputs(services, options)
    if not files and (unknown := sorted(options.keys() - InferRequest.__struct_fields__)):
        stages.named = options.get("model", ""), options.get("version", "")
        name = unknown[0][:80]
        message = f"'{name}' is text, but inputs are files. Put @ before a path: -F {name}=@FILE"
        raise InvalidInput(message, "invalid_request")
    if "outputs" in options:
        options["outputs"] = [name.strip() for name in options["outputs"].split(",")]
    for name in options.keys() - {"model", "profile", "outputs", "sequence_id"}:
        options[name] = re.sub(r"^\.(?=\d+$)", "0.", options[name])  # JSON has no number .5
    if "score" in options:
        options["score"] = options["score"].lower()
    return read_naming_model(
        options | {"inputs": texts | files}, InferRequest, _FORM_EXAMPLE, stages
    )


def _take_pipeline_inputs(services: Services, fields: dict[str, str]) -> dict[str, Any]:
    """Takes out the text fields that are inputs, which only a pipeline has."""
    names = [name for name in fields if name not in _OWN_FIELDS]
    routes = services.routes.models.get(fields.get("model", "").strip()) if names else None
    if routes and any(route.backend == "python" for route in routes.versions.values()):
        return {name: fields.pop(name) for name in names}
    return {}


def _write_json(model: str, request: InferRequest, answer: Answer) -> list[Piece]:
    run = answer.run
    reply: InferReply = {
        "model": model,
        "version": answer.version,
        **answer.describe_run(),
        "outputs": describe_outputs(request, answer.signature, answer),
        "timing": {
            "queue_ms": round(run.queue_seconds * 1000, 3),
            "compute_ms": round(run.compute_seconds * 1000, 3),
        },
    }
    reply.update(answer.fields)  # type: ignore[typeddict-item]
    return json_pieces(reply)


def _describing_headers(model: str, answer: Answer) -> Headers:
    described = {"model": model, "version": answer.version, **answer.describe_run()}
    headers = [
        (f"enginesmith-{name.replace('_', '-')}".encode(), str(value).encode())
        for name, value in described.items()
    ]
    for name, items in answer.fields.items():
        if len(items) <= MAX_ITEMS_IN_HEADER:
            headers.append((f"enginesmith-{name}".encode(), json.dumps(items).encode()))
    return headers
