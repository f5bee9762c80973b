"""Describes the inference routes, which bypass the framework."""

from enginesmith.api import stages
from enginesmith.api.http.request import EVENT_STREAM
from enginesmith.api.oip.infer import BINARY, OipReply
from enginesmith.api.oip.request import OipRequest
from enginesmith.api.oip.router import TAG
from enginesmith.api.openapi.parts import (
    FILE,
    FORM,
    JSON,
    TEXT,
    Json,
    header,
    media,
    named,
    parameter,
    refusals,
    schema_of,
    takes,
)
from enginesmith.api.routes.infer import MAX_ITEMS_IN_HEADER, NPZ, InferReply, InferRequest
from enginesmith.core.errors import Conflict, DeadlinePassed, NotFound, Overloaded
from enginesmith.tasks.family import families

_FIELDS = {
    "inputs": 'By name: a nested list, a bare value, or `{"shape": [...], "data": [...]}`. '
    'BYTES takes strings, and an image input `{"b64": "..."}` or a list of those. '
    "A model with a tokenizer takes `text`. An optional input may be left out.",
    "version": "By default, the live one.",
    "build": "Any succeeded build of the model, such as a staged one.",
    "profile": "By default, each batch gets the tightest that fits.",
    "outputs": "By default, all of them; for a detector, none beside its `detections`.",
    "timeout_ms": "From the request's arrival, loading and queueing included.",
    "priority": "1 is the most urgent. 0 is the default, which counts as 10.",
    "top_k": "Answer with this many classes and their labels, or at most this many detections.",
    "score": "What `top_k` reports: `raw` values (the default), or their `softmax`.",
    "sequence_id": "Requests with one id share the state of a model that has `state`.",
    "sequence_start": "True for a sequence's first request.",
    "sequence_end": "True for its last.",
}
_ROW = [5.1, 3.5, 1.4, 0.2]
_LENGTH = "Inference-Header-Content-Length"
_TIMING = header(
    f"Where the time went, as `NAME;dur=MS` for each stage reached: {', '.join(stages.NAMES)}. "
    "Errors have it too."
)
_COUNT: Json = {"type": "integer", "minimum": 0}


# Any route that runs a model may answer with these.
_REFUSALS = refusals(NotFound, Conflict, Overloaded, DeadlinePassed)


def _request() -> Json:
    schema = schema_of(InferRequest)
    for name, text in _FIELDS.items():
        schema["$defs"]["InferRequest"]["properties"][name]["description"] = text
    return schema


def _reply(kind: type) -> Json:
    """Describes a protocol's reply, with the fields that the tasks may add to it."""
    schema = schema_of(kind)
    schema["$defs"][kind.__name__]["properties"] |= {
        name: schema_of(answer) for family in families() for name, answer in family.answers.items()
    }
    return schema


def _form() -> Json:
    """Describes the same fields as a form holds them, which has files in place of `inputs`."""
    fields = {
        name: schema | schema.pop("anyOf", [{}])[0]
        for name, schema in _request()["$defs"]["InferRequest"]["properties"].items()
        if name != "inputs"
    }
    fields["outputs"] = TEXT | {"description": "Names, with commas between."}
    fields["input"] = FILE | {"description": "Stands for the name of an input."}
    return {
        "type": "object",
        "description": "Each input is a file under its name: an .npy, or one or more pictures. "
        "A pipeline takes any file, and text.",
        "required": ["model"],
        "properties": fields,
        "additionalProperties": FILE,
    }


def operation(name: str, tag: str, summary: str, about: str, request: Json, reply: Json) -> Json:
    """Describes a route that runs a model. `request` is by media type."""
    reply = reply | {"headers": reply["headers"] | {"Server-Timing": _TIMING}}
    replies = {str(status): one for status, one in ({200: reply} | _REFUSALS).items()}
    head = {"operationId": name, "tags": [tag], "summary": summary, "description": about}
    return head | takes(request) | {"responses": replies}


def _infer() -> Json:
    described = ("Model", "Version", "Build", "Backend", "Profile", "Batch-Size")
    headers = {f"Enginesmith-{name}": header("With an .npz.") for name in described}
    fitted = f"With an .npz: `pictures` as JSON, if there are at most {MAX_ITEMS_IN_HEADER}."
    events = "A reply for each result that a pipeline yields. A failure is the event `error`."
    request = {
        JSON: media(_request(), {"model": "classifier", "inputs": {"features": [_ROW]}}),
        FORM: media(named("InferForm", _form()), {"model": "resnet50", "input": "cat.jpg"}),
    }
    reply = {
        "description": "The outputs; an .npz or events, if `Accept` names that type.",
        "headers": headers | {"Enginesmith-Pictures": header(fitted)},
        "content": {
            JSON: media(_reply(InferReply)),
            NPZ.decode(): media(FILE),
            EVENT_STREAM.decode(): media(TEXT | {"description": events}),
        },
    }
    about = "Waits for an engine that is not loaded. Requests share runs if they can."
    return operation("infer", "Inference", "Infer", about, request, reply)


def _oip_infer(*names: str) -> Json:
    tensor = {"name": "features", "datatype": "FP32", "shape": [1, 4], "data": _ROW}
    binary = FILE | {"description": "The JSON, then the binary tensors in its order."}
    length = "With binary tensors: the bytes of the JSON part, before any compression."
    parameters = [
        *(parameter(name, "path", f"The model's {name}.") for name in names),
        parameter(_LENGTH, "header", f"{length} 0: the body is the one input, raw.", _COUNT),
        parameter("Content-Encoding", "header", "", TEXT | {"enum": ["gzip", "deflate"]}),
    ]
    request = {
        JSON: media(schema_of(OipRequest), {"inputs": [tensor]}),
        BINARY.decode(): media(binary),
    }
    reply = {
        "description": "The outputs, compressed if `Accept-Encoding` allows.",
        "headers": {_LENGTH: header(length, _COUNT)},
        "content": {JSON: media(_reply(OipReply)), BINARY.decode(): media(binary)},
    }
    name = f"oip_infer_by_{'_and_'.join(names)}"
    about = "Tensors are JSON, or little-endian bytes after it, in any mix."
    return operation(name, TAG, "Infer", about, request, reply) | {"parameters": parameters}


def paths() -> Json:
    return {
        "/infer": {"post": _infer()},
        "/v2/models/{name}/infer": {"post": _oip_infer("name")},
        "/v2/models/{name}/versions/{version}/infer": {"post": _oip_infer("name", "version")},
    }
