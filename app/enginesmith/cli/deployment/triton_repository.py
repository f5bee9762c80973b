"""Reads one model's folder in a Triton model repository."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from enginesmith.cli.deployment.plan import Declared
from enginesmith.cli.deployment.triton_config import other_notes, translate
from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import read_text
from enginesmith.core.errors import ServiceError
from enginesmith.core.labels import read_labels
from enginesmith.core.names import require_name
from enginesmith.doctor.graph.file_kinds import check_kind
from enginesmith.doctor.refusal import Refusal
from enginesmith.options.parsing import parse_options
from enginesmith.options.version import MAX_VERSION

_ONNX = "model.onnx"
_ADVICE = {
    "tensorrt": "A .plan holds no graph to build from. Put its ONNX file beside it, as model.onnx.",
    "python": "A Python model is written for Triton's own API. Write that code as a pipeline.",
}
_KINDS_BY_FILE = {"model.plan": "tensorrt", "model.py": "python"}


class NotServed(Exception):
    """The folder is sound, and holds nothing that can be imported."""


@dataclass(frozen=True)
class TritonModel:
    config: Any
    # Of the versions that its policy serves, the oldest first.
    numbers: list[int]
    # Those that can be uploaded. An ensemble has none until it is converted.
    versions: dict[int, Declared]
    notes: list[str]

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == "ensemble")


def read_triton_model(folder: Path) -> TritonModel:
    config = _read_config(file := folder / "config.pbtxt")
    if config.name and config.name != folder.name:
        raise mistake(f"{file} has the name '{config.name}', and Triton needs its folder's.")
    require_name(folder.name)
    folders = (one for one in folder.iterdir() if one.is_dir())
    numbered = {int(one.name): one for one in folders if re.fullmatch("[1-9][0-9]*", one.name)}
    kind = config.backend or config.platform.partition("_")[0]
    if kind == "python":
        raise NotServed(_ADVICE[kind])
    if config.platform == "ensemble":
        # Its versions are empty folders, which Git and object stores do not keep.
        served = _served_versions(config.version_policy, sorted(numbered) or [1], file)
        return TritonModel(config, served, {}, list(other_notes(config)))
    versions, notes = {}, []
    for number in (served := _served_versions(config.version_policy, sorted(numbered), file)):
        try:
            model = _onnx_file(numbered[number], config.default_model_filename, kind)
        except NotServed as advice:
            if number == served[-1]:
                raise
            notes.append(f"version {number}: {advice}")
            continue
        if number > MAX_VERSION:
            raise mistake(f"{numbered[number]}: versions go up to {MAX_VERSION}. Rename it.")
        _check(model, check_kind)
        found = translate(config, folder, model)
        if kind != "tensorrt":  # ONNX Runtime may have run what TensorRT refuses.
            found.fields["fallback"] = "true"
        parse_options(found.fields)
        if labels := found.files.get("labels"):
            _check(labels, read_labels)
        versions[number] = Declared(model, found.fields, found.files, {"version": number})
        notes += found.notes
    if left := sorted(numbered.keys() - served):
        notes.append(f"version {', '.join(map(str, left))}: its version_policy leaves that out")
    return TritonModel(config, served, versions, list(dict.fromkeys(notes)))


def _check(file: Path, read: Callable[[Path], object]) -> None:
    if not file.is_file():
        raise mistake(f"{file} is missing, and config.pbtxt names it.")
    try:
        read(file)
    except (Refusal, ServiceError) as error:
        raise mistake(f"{file}: {error}") from None


def _read_config(file: Path) -> Any:
    """Reads a config.pbtxt. Triton completes a missing one from the ONNX file."""
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    try:
        return text_format.Parse(read_text(file) if file.exists() else "", ModelConfig())
    except text_format.ParseError as error:
        raise mistake(f"{file}:{error}") from None


def _served_versions(policy: Any, present: list[int], file: Path) -> list[int]:
    if not present:
        raise mistake(f"{file.parent} has no version, such as 1/{_ONNX}.")
    if policy.HasField("specific"):
        if absent := set(policy.specific.versions) - set(present):
            raise mistake(f"{file} asks for version {min(absent)}, which has no folder.")
        return sorted(set(policy.specific.versions))
    return present if policy.HasField("all") else present[-(policy.latest.num_versions or 1) :]


def _onnx_file(version: Path, stated: str, kind: str) -> Path:
    names = [stated] if stated and kind in ("", "onnxruntime") else [f"{Path(stated).stem}.onnx"]
    for path in (version / name for name in (*names, _ONNX)):
        # A model of several files is a folder of that name.
        if (path := path / _ONNX if path.is_dir() else path).is_file():
            return path
    kind = kind or next((k for name, k in _KINDS_BY_FILE.items() if (version / name).exists()), "")
    if kind == "onnxruntime":
        raise mistake(f"{version} has no {stated or _ONNX}.")
    raise NotServed(_ADVICE.get(kind, f"Only ONNX is served. Export it to {version / _ONNX}."))
