"""Puts the document together."""

import copy

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from enginesmith.api.oip.repository import ControlRequest, IndexRequest
from enginesmith.api.oip.request import OipRequest
from enginesmith.api.oip.router import TAG
from enginesmith.api.openapi import errors, examples, inference, management, text
from enginesmith.api.openapi.parts import JSON, REFERENCE, TEXT, Json, media, parameter
from enginesmith.api.routes.infer import InferRequest
from enginesmith.api.routes.keys import KeyRequest
from enginesmith.api.routes.models import ModelChanges, VersionChanges
from enginesmith.api.routes.releases import CompareRequest, Promotion
from enginesmith.api.routes.rollback import Rollback
from enginesmith.api.text.openai import TAG as TEXT_TAG
from enginesmith.tasks.pictures.options import ImageOptions

_DESCRIPTION = """\
Upload an ONNX model, get a fast, verified TensorRT endpoint.

Every error is `{"error": "what is wrong and how to fix it", "code": "snake_case"}`.
Every reply has an `X-Request-Id`, which the log repeats; a request may bring its own.
"""
_BEARER = {
    "type": "http",
    "scheme": "bearer",
    "description": "Needed if the service has keys. An admin key may do everything. An infer key "
    "may infer, and read model metadata and /metrics.",
}
_TAGS = {
    "Models": "Uploads, versions, and what serves.",
    "Inference": "JSON, .npy files or pictures in; JSON or .npz out.",
    TEXT_TAG: "For the clients of OpenAI and of Text Embeddings Inference.",
    "Builds": "The queue, its logs and its results.",
    TAG: "For Triton's clients, perf_analyzer and KServe.",
    "Keys": "Keys for teams, and who changed what.",
    "System": "Health, runtimes and metrics.",
    "Pages": "For browsers. The files hold no data, so they need no key.",
}
_STRUCTS = (
    *(InferRequest, inference.InferReply, OipRequest, inference.OipReply),
    *(ModelChanges, VersionChanges, IndexRequest, ControlRequest, ImageOptions),
    *text.STRUCTS,
    *(Promotion, Rollback, CompareRequest, KeyRequest),
)


def build_document(app: FastAPI) -> Json:
    document = get_openapi(
        title=app.title, version=app.version, description=_DESCRIPTION, routes=app.routes
    )
    document["tags"] = [{"name": name, "description": about} for name, about in _TAGS.items()]
    document["security"] = [{"bearer": []}]
    document["components"] = {
        "schemas": _schemas(document["components"]["schemas"]),
        "responses": errors.RESPONSES,
        "securitySchemes": {"bearer": _BEARER},
    }
    document["paths"] |= inference.paths() | text.paths() | _pages()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _complete(method.upper(), path, operation)
    return document


def _schemas(derived: Json) -> Json:
    for name in ("HTTPValidationError", "ValidationError"):
        del derived[name]
    _, structs = msgspec.json.schema_components(_STRUCTS, ref_template=REFERENCE)
    structs["InferForm"] = inference.describe_request(structs["InferRequest"])
    by_hand = structs | management.SCHEMAS | errors.SCHEMAS
    assert not (twice := derived.keys() & by_hand.keys()), f"Two schemas are named {twice}"
    schemas = derived | by_hand
    for name, example in examples.REPLIES.items():
        schemas[name]["examples"] = [example]
    return dict(sorted(schemas.items()))


def _complete(method: str, path: str, operation: Json) -> None:
    additions = copy.deepcopy(management.ADDITIONS.get(f"{method} {path}", {}))
    operation["responses"].pop("422", None)  # FastAPI's own form, which is never sent.
    operation["responses"] |= additions.pop("responses", {})
    operation |= additions
    if "/health/" in path:
        operation |= {"security": [], "tags": operation["tags"][-1:]}
    for given in operation.get("parameters", ()):
        if example := examples.path_example(given["name"], given["schema"]):
            given["example"] = example
    errors.add_errors(method, path, operation)


def _pages() -> Json:
    def page(name: str, summary: str, kind: str, schema: Json = TEXT, **more: object) -> Json:
        reply = {"description": summary, "content": {kind: media(schema)}}
        operation = {"tags": ["Pages"], "operationId": name, "summary": summary}
        return {"get": operation | {"responses": {"200": reply}} | more}

    file = [parameter("path", "path", "The file's name.")]
    return {
        "/": page("console", "The web console", "text/html", security=[]),
        "/console/{path}": page("console_file", "Its files", "*/*", security=[], parameters=file),
        "/docs": page("docs", "This page", "text/html", security=[]),
        "/docs/{path}": page("docs_file", "Its files", "*/*", security=[], parameters=file),
        "/openapi.json": page("openapi", "This document (needs a key)", JSON, {"type": "object"}),
    }
