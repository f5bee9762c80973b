"""Reads a models.toml."""

import difflib
import tomllib
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import msgspec

from enginesmith.cli.deployment.plan import Declared
from enginesmith.cli.exits import Failure, mistake
from enginesmith.cli.flags import BuildFlags, read_text
from enginesmith.cli.published import ExportFlags, open_source
from enginesmith.client.uploads import as_text
from enginesmith.core.devices import MAX_REPLICAS
from enginesmith.core.errors import ServiceError
from enginesmith.core.names import require_name
from enginesmith.core.options.values import parse_switch, plain_name
from enginesmith.options.build import FILE_OPTIONS
from enginesmith.options.version import parse_tags, parse_uses

_SETTINGS: dict[str, Any] = {
    "keep_loaded": bool,
    "isolated": bool,
    "replicas": Annotated[int, msgspec.Meta(ge=1, le=MAX_REPLICAS)],
    "live_version": Annotated[int, msgspec.Meta(ge=1)],
}
_OPTIONS = [flag.name for flag in fields(BuildFlags)]
_EXPORT = [flag.name for flag in fields(ExportFlags)]
_KEYS = ["file", "onnx", "data", "uses", "stage", "tags", *_EXPORT, *_SETTINGS, *_OPTIONS]
_EXAMPLE = 'Each model is a table: [models.NAME], with file = "model.onnx" below it.'


def read_manifest(
    path: Path, tags: dict[str, str], closing: ExitStack
) -> dict[str, tuple[Declared, dict[str, Any]]]:
    """Reads each model's upload, and its settings. The files last until `closing` ends."""
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise mistake(f"{path} is not TOML: {error}.") from None
    tables = document.pop("models", None)
    if document or not isinstance(tables, dict):
        raise mistake(f"{path} must hold 'models', and nothing else. {_EXAMPLE}")
    declared = {}
    for name, table in tables.items():
        try:
            declared[require_name(name)] = _read_model(table, path.parent, tags, closing)
        except (Failure, ServiceError) as error:
            raise mistake(f"{path}, [models.{name}]: {error}") from None
    return declared


def _read_model(
    table: object, folder: Path, tags: dict[str, str], closing: ExitStack
) -> tuple[Declared, dict[str, Any]]:
    entries = table.items() if isinstance(table, dict) else ()
    given = {plain_name(key): value for key, value in entries}
    if not isinstance(given.get("file"), str):
        raise mistake(f'It has no file. {_EXAMPLE} Quote a name with a dot: [models."a.b"]')
    for key in given.keys() - _KEYS:
        close = difflib.get_close_matches(key, _KEYS, n=1)
        raise mistake(
            f"There is no option '{key}'." + f" Did you mean '{''.join(close)}'?" * bool(close)
        )
    flags: dict[str, Any] = {key: as_text(given[key]) for key in given.keys() & _OPTIONS}
    for key in flags.keys() & {"fp16", "int8"}:
        flags[key] = parse_switch(key, flags[key])
    for key, text in flags.items():
        if key in FILE_OPTIONS:
            if not isinstance(given[key], str):
                raise mistake(f"Option '{key}' takes the path of a file.")
            flags[key] = folder / Path(text).expanduser()
            if not (flags[key].exists() if key == "examples" else flags[key].is_file()):
                raise mistake(f"Its {key}, {flags[key]}, does not exist.")
        elif str(text).startswith("@") or str(text).lower().endswith(".json"):
            flags[key] = f"@{folder / text.removeprefix('@')}"
    file = given["file"].strip()
    place = file if file.lower().startswith("hf:") else str(folder / Path(file).expanduser())
    export: dict[str, Any] = {
        key: str(given[key]) if key == "tower" else parse_switch(key, given[key])
        for key in given.keys() & _EXPORT
    }
    source = closing.enter_context(
        open_source(place, str(given.get("onnx", "")), BuildFlags(**flags), ExportFlags(**export))
    )
    source.build.checked_options()
    extras = {"stage": parse_switch("stage", given.get("stage", False)), "if_changed": True}
    declared = Declared(
        source.model,
        source.build.form_fields(),
        source.build.form_files(),
        extras | {"tags": parse_tags(as_text(given.get("tags", {}))) | tags},
        _read_data(given.get("data", []), folder),
        parse_uses(as_text(given.get("uses", ""))),
    )
    stated = given.keys() & _SETTINGS
    return declared, {key: _read_setting(key, given[key]) for key in sorted(stated)}


def _read_data(given: object, folder: Path) -> list[Path]:
    names = given if isinstance(given, list) else [given]
    paths = [folder / Path(str(name)).expanduser() for name in names]
    for path in paths:
        if not path.is_file():
            raise mistake(f"Its data file, {path}, does not exist.")
    return paths


def _read_setting(key: str, value: object) -> Any:
    try:
        return msgspec.convert(value, _SETTINGS[key])
    except msgspec.ValidationError as error:
        raise mistake(f"Setting '{key}': {error}.") from None
