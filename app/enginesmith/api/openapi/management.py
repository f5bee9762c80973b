"""Bodies and replies of the routes that read or write them by hand."""

from collections.abc import Mapping

import msgspec

from enginesmith.api.openapi.examples import FINISHED
from enginesmith.api.openapi.parts import FILE, JSON, REFERENCE, TEXT, Json, header, media, ref
from enginesmith.core.names import NAME
from enginesmith.core.options.declaration import Option
from enginesmith.options.build import BUILD_OPTIONS, FILE_OPTIONS
from enginesmith.options.version import STAGE, VERSION_OPTIONS

_FORM = "multipart/form-data"


def _in_form(options: Mapping[str, Option]) -> Json:
    return {
        name: one.form_schema() | {"description": one.description} for name, one in options.items()
    }


def _in_json(option: Option) -> Json:
    """Describes a value as a form spells it, or as a build reports it."""
    types = filter(None, (option.type, option.short_form))
    reported, _ = msgspec.json.schema_components(types, ref_template=REFERENCE)
    forms = [option.form_schema(), *reported, {"type": "null"}]
    return {"anyOf": forms, "description": option.description}


def _object(properties: Json, **more: object) -> Json:
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


_STAGE = {STAGE.name: STAGE}
_NEW_VERSION = {
    "file": FILE | {"description": "The ONNX model."},
    "data": {"type": "array", "items": FILE, "description": "Its weight files, matched by name."},
    **_in_form(FILE_OPTIONS | VERSION_OPTIONS | _STAGE),
}
_NAME = TEXT | {"pattern": f"^{NAME.pattern}$", "description": "By default, the file's stem."}

SCHEMAS: Json = {
    "UploadForm": _object(
        _NEW_VERSION | {"name": _NAME} | _in_form(BUILD_OPTIONS), required=["file"]
    ),
    "RefitForm": _object(_NEW_VERSION, required=["file"]),
    "SampleForm": _object(_in_form({"file": FILE_OPTIONS["sample"]}), required=["file"]),
    "RebuildForm": _object(
        _in_form({"sample": FILE_OPTIONS["sample"]})
        | {"options": TEXT | {"description": "BuildOptions, as JSON."}},
        required=["sample"],
    ),
    "TuneRequest": _object(_in_form(_STAGE)),
    "BuildOptions": _object(
        {name: _in_json(option) for name, option in (BUILD_OPTIONS | _STAGE).items()},
        description="What is left out stays as it was; null resets it.",
    ),
}

_LOCATION = {"Location": header("The build's route.")}
_QUEUED: Json = {
    "201": {
        "description": "With `wait`: built and, if it can run on this host, loaded.",
        "headers": _LOCATION,
        "content": {JSON: media(ref("Accepted"), FINISHED)},
    },
    "202": {
        "description": "Queued.",
        "headers": _LOCATION,
        "content": {JSON: media(ref("Accepted"))},
    },
    "422": {
        "description": "Refused at once. Or, with `wait`, the build failed: see its `findings`.",
        "content": {
            JSON: media(
                {"allOf": [ref("Error"), {"properties": {"build": ref("Build")}}]},
                {"error": "The form has no 'file'.", "code": "missing_file"},
            )
        },
    },
}
_CONTENT = {"application/octet-stream": media(FILE), "application/zip": media(FILE)}
_DOWNLOAD: Json = {
    "200": {"description": "The file.", "headers": {"ETag": header("Its SHA-256.")}},
    "206": {"description": "The part that `Range` asks for."},
}
_LOG = {
    "text/plain": media(TEXT),
    "text/event-stream": media(TEXT, 'id: 1\ndata: ...\n\nevent: end\ndata: {"state": "failed"}\n'),
}


def _body(schema: str, example: object, kind: str = JSON, required: bool = False) -> Json:
    return {"requestBody": {"required": required, "content": {kind: media(ref(schema), example)}}}


def _form(schema: str, example: object) -> Json:
    same = {"description": "With `if_changed`: the newest version, which is the same."}
    responses = _QUEUED | {"200": same | {"content": {JSON: media(ref("Accepted"))}}}
    return _body(schema, example, _FORM, required=True) | {"responses": responses}


_DOWNLOADS = {"responses": {key: reply | {"content": _CONTENT} for key, reply in _DOWNLOAD.items()}}

ADDITIONS: dict[str, Json] = {
    "POST /models": _form("UploadForm", {"file": "classifier.onnx", "dims": "batch=1:8:32"}),
    "POST /models/{name}/refit": _form("RefitForm", {"file": "classifier.onnx"}),
    "POST /models/{name}/tune": _body("TuneRequest", {}) | {"responses": _QUEUED},
    "POST /models/{name}/compare": _body("CompareRequest", {"version": 2}),
    "POST /models/{name}/versions/{version}/promote": _body("Promotion", {}),
    "POST /models/{name}/rollback": _body("Rollback", {}),
    "POST /models/{name}/versions/{version}/builds": {
        "requestBody": {
            "required": False,
            "content": {
                JSON: media(ref("BuildOptions"), {"precision": "fp16", "dims": "batch=1:16:64"}),
                _FORM: media(ref("RebuildForm"), {"sample": "inputs.npz", "options": "{}"}),
            },
        },
        "responses": _QUEUED,
    },
    "PATCH /models/{name}": _body("ModelChanges", {"live_version": 1}),
    "PATCH /models/{name}/versions/{version}": _body(
        "VersionChanges", {"active_build": None}, required=True
    ),
    "POST /keys": _body("KeyRequest", {"name": "team-a", "models": ["team-a-*"]}, required=True),
    "GET /builds/{build_id}/logs": {
        "responses": {"200": {"description": "The log.", "content": _LOG}}
    },
    "GET /models/{name}/versions/{version}/file": _DOWNLOADS,
    "GET /models/{name}/versions/{version}/examples": _DOWNLOADS,
    "POST /models/{name}/versions/{version}/sample": _body(
        "SampleForm", {"file": "inputs.npz"}, _FORM, required=True
    ),
    "GET /builds/{build_id}/engine": _DOWNLOADS,
    "GET /builds/{build_id}/onnx": _DOWNLOADS,
    "GET /builds/{build_id}/reproducer": _DOWNLOADS,
    "POST /v2/repository/index": _body("IndexRequest", {"ready": True}),
    "POST /v2/repository/models/{name}/load": _body("ControlRequest", {}),
    "POST /v2/repository/models/{name}/unload": _body("ControlRequest", {}),
}
