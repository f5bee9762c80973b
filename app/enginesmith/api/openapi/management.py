"""Bodies and replies of the routes that read or write them by hand."""

from typing import get_args

from enginesmith.api.openapi.examples import FINISHED
from enginesmith.api.openapi.parts import FILE, JSON, TEXT, Json, header, media, ref
from enginesmith.core.options.build import MAX_WORKSPACE_MB, NAME
from enginesmith.tasks.detection.spec import BoxLayout

_FORM = "multipart/form-data"
_SWITCH: Json = {"type": "boolean"}
_SHAPES = "as trtexec spells it: `input:1x3x224x224,mask:1x128`."


def _words(*words: str) -> Json:
    return TEXT | {"enum": list(words)}


def _by_name(values: Json) -> Json:
    return {"type": "object", "additionalProperties": values}


# As a form spells them.
_OPTIONS: dict[str, tuple[Json, str]] = {
    "backend": (_words("auto", "tensorrt", "onnxruntime"), "`auto`: TensorRT if it runs here."),
    "precision": (
        _words("model", "fp16", "int8", "auto"),
        "`model`: as exported. int8 needs `sample`. `auto`: the fastest that verifies.",
    ),
    "profiles": (TEXT, 'JSON: `{"small": {"x": {"min": [1, 4], "opt": [4, 4], "max": [8, 4]}}}`.'),
    "dims": (TEXT, "One profile by dimension name: `batch=1:8:32,seq=1:128:512`."),
    "min_shapes": (TEXT, f"One profile's smallest shapes, {_SHAPES}"),
    "opt_shapes": (TEXT, f"The shapes that it is tuned for, {_SHAPES}"),
    "max_shapes": (TEXT, f"Its largest shapes, {_SHAPES}"),
    "batching": (_words("auto", "off"), "`auto`: where rows are shown to be independent."),
    "dynamic_batch": (_SWITCH, "Free the batch size of a model exported with a fixed one."),
    "pad": (TEXT, "Lets unequal lengths share a batch: `auto`, `off`, or fills: `ids:0,mask:0`."),
    "state": (TEXT, "For sequences, each state input and the output that feeds it: `h=next_h`."),
    "image": (TEXT, "Declares picture inputs: `imagenet`, `yolo`, `detr`, or ImageOptions."),
    "task": (
        _words("embed", "rerank", "classify", "detect"),
        "What the model does: `detect` for pictures; the others for text, with a `tokenizer`.",
    ),
    "boxes": (_words(*get_args(BoxLayout)), "A detector's layout, where its shapes do not tell."),
    "pooling": (_words("mean", "cls", "last"), "How `embed` joins a text's tokens. Default: mean."),
    "normalize": (_SWITCH, "Whether `embed` gives unit vectors. Default: true."),
    "max_length": (
        {"type": "integer", "minimum": 1},
        "The most tokens of a text. Default: the most that the model and its profile take.",
    ),
    "refit": (_SWITCH, "Let the engine's weights be replaced later."),
    "fallback": (_SWITCH, "If TensorRT refuses the model, build it for ONNX Runtime."),
    "tolerance": (
        {"type": "number", "exclusiveMinimum": 0},
        "For verification, in place of the precision's own.",
    ),
    "workspace_mb": (
        {"type": "integer", "minimum": 1, "maximum": MAX_WORKSPACE_MB},
        "The most GPU memory that the builder may use.",
    ),
}
# What JSON takes besides, as a build reports it.
_STRUCTURED = {
    "profiles": [_by_name(_by_name(ref("Range")))],
    "dims": [_by_name({"type": "array", "items": {"type": "integer"}})],
    "pad": [_by_name({"type": "number"})],
    "state": [_by_name(TEXT)],
    "image": [ref("ImageOptions"), _by_name(ref("ImageOptions"))],
}
_FILES = {
    "file": (FILE, "The ONNX model."),
    "data": ({"type": "array", "items": FILE}, "Its external weights, matched by file name."),
    "sample": (FILE, "An .npz of real inputs, for verification and int8 calibration."),
    "labels": (FILE, "Text, with one class's name on each line."),
    "tokenizer": (FILE, "A Hugging Face tokenizer.json, for a `task` that takes text."),
}
_STAGE = {"stage": (_SWITCH, "It answers only requests that name it, until it is promoted.")}
_VERSION: dict[str, tuple[Json, str]] = {
    "tags": (TEXT, 'A JSON object of short strings: `{"commit": "3f2a9c"}`.'),
    "if_changed": (_SWITCH, "If the newest version has the same files and options, give that."),
    "version": ({"type": "integer", "minimum": 1}, "Above every number that the name has had."),
}
_NAME = {"name": (TEXT | {"pattern": f"^{NAME.pattern}$"}, "By default, the file's stem.")}


def _fields(fields: dict[str, tuple[Json, str]]) -> Json:
    properties = {name: schema | {"description": text} for name, (schema, text) in fields.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


SCHEMAS: Json = {
    "UploadForm": _fields(_FILES | _NAME | _VERSION | _STAGE | _OPTIONS) | {"required": ["file"]},
    "RefitForm": _fields(_FILES | _VERSION | _STAGE) | {"required": ["file"]},
    "SampleForm": _fields({"file": _FILES["sample"]}) | {"required": ["file"]},
    "TuneRequest": _fields(_STAGE),
    "BuildOptions": _fields(
        {
            name: ({"anyOf": [schema, *_STRUCTURED.get(name, ()), {"type": "null"}]}, text)
            for name, (schema, text) in (_OPTIONS | _STAGE).items()
        }
    )
    | {"description": "What is left out stays as it was; null resets it."},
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
        **_body("BuildOptions", {"precision": "fp16", "dims": "batch=1:16:64"}),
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
