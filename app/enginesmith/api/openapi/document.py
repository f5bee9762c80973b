"""Puts the document together, from the routes and from the types that they read and write."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from enginesmith.api.access import needs_no_key
from enginesmith.api.oip.router import TAG
from enginesmith.api.openapi import errors, inference, text
from enginesmith.api.openapi.parts import Json
from enginesmith.api.text.openai import TAG as TEXT_TAG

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
# With these, "Try it out" works on examples/classifier.onnx.
_PATH_EXAMPLES = {"name": "classifier", "version": 1}


def build_document(app: FastAPI) -> Json:
    document = get_openapi(
        title=app.title, version=app.version, description=_DESCRIPTION, routes=app.routes
    )
    document["tags"] = [{"name": name, "description": about} for name, about in _TAGS.items()]
    document["security"] = [{"bearer": []}]
    document["paths"] |= inference.paths() | text.paths()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _complete(method.upper(), path, operation)
    components = document["components"]
    components |= {"responses": errors.shared_replies(), "securitySchemes": {"bearer": _BEARER}}
    schemas = components.pop("schemas")
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    gathered: Json = _gather_schemas(document, schemas)
    gathered["components"]["schemas"] = dict(sorted(schemas.items()))
    return gathered


def _complete(method: str, path: str, operation: Json) -> None:
    if "HTTPValidationError" in str(operation["responses"].get("422")):
        del operation["responses"]["422"]  # FastAPI's own form, which is never sent.
    if needs_no_key(method, path):
        operation |= {"security": [], "tags": operation["tags"][-1:]}
    for given in operation.get("parameters", ()):
        if example := _PATH_EXAMPLES.get(given["name"]):
            given["example"] = example if given["schema"]["type"] == "integer" else str(example)
    errors.add_errors(path, operation)


def _gather_schemas(node: Any, schemas: Json) -> Any:
    """Returns a copy of `node` without the `$defs` in it, which go to `schemas`."""
    if isinstance(node, list):
        return [_gather_schemas(item, schemas) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _gather_schemas(value, schemas) for key, value in node.items()}
    for name, schema in node.pop("$defs", {}).items():
        assert schemas.setdefault(name, schema) == schema, f"Two schemas are named {name}"
    if "enum" in node and all(isinstance(word, str) for word in node["enum"]):
        node["type"] = "string"  # msgspec leaves it out, and generators of clients need it.
    return node
