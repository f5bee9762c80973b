"""Describes the bodies that take options, from the options' declarations."""

from collections.abc import Mapping

from enginesmith.api.openapi.parts import (
    FILE,
    FORM,
    JSON,
    TEXT,
    Json,
    media,
    named,
    schema_of,
    takes,
)
from enginesmith.core.names import NAME
from enginesmith.core.options.declaration import Option
from enginesmith.options.build import BUILD_OPTIONS, FILE_OPTIONS
from enginesmith.options.version import STAGE, VERSION_OPTIONS


def _in_form(options: Mapping[str, Option]) -> Json:
    return {
        name: one.form_schema() | {"description": one.description} for name, one in options.items()
    }


def _in_json(option: Option) -> Json:
    """Describes a value as a form spells it, or as a build reports it."""
    reported = map(schema_of, filter(None, (option.type, option.short_form)))
    forms = [option.form_schema(), *reported, {"type": "null"}]
    return {"anyOf": forms, "description": option.description}


def _body(name: str, fields: Json, example: Json, *required: str) -> Json:
    schema = {"type": "object", "properties": fields, "additionalProperties": False}
    return media(named(name, schema | {"required": required}), example)


_STAGE, _SAMPLE = {STAGE.name: STAGE}, FILE_OPTIONS["sample"]
_MODEL = {"file": "classifier.onnx"}
_FILE_AND_VERSION = {
    "file": FILE | {"description": "The ONNX model, or a pipeline's .py file."},
    "data": {"type": "array", "items": FILE, "description": "Its weights, or a pipeline's files."},
    **_in_form(FILE_OPTIONS | VERSION_OPTIONS | _STAGE),
}
_REFIT_FIELDS = {name: one for name, one in _FILE_AND_VERSION.items() if name != "uses"}
_UPLOAD_FIELDS = {
    **_FILE_AND_VERSION,
    "name": TEXT | {"pattern": f"^{NAME.pattern}$", "description": "By default, the file's stem."},
    **_in_form(BUILD_OPTIONS),
}
_CHANGES = {name: _in_json(option) for name, option in (BUILD_OPTIONS | _STAGE).items()}
_WITH_SAMPLE = _in_form({"sample": _SAMPLE}) | {"options": TEXT | {"description": "BuildOptions."}}

UPLOAD = takes({FORM: _body("UploadForm", _UPLOAD_FIELDS, _MODEL, "file")})
REFIT = takes({FORM: _body("RefitForm", _REFIT_FIELDS, _MODEL, "file")})
SAMPLE = takes({FORM: _body("SampleForm", _in_form({"file": _SAMPLE}), {"file": "x.npz"}, "file")})
TUNING = takes({JSON: _body("TuneRequest", _in_form(_STAGE), {})}, required=False)
REBUILD = takes(
    {
        JSON: _body("BuildOptions", _CHANGES, {"precision": "fp16", "dims": "batch=1:16:64"}),
        FORM: _body("RebuildForm", _WITH_SAMPLE, {"sample": "x.npz", "options": "{}"}, "sample"),
    },
    required=False,
)
