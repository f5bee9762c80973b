"""Reads an ONNX file without its external weights, and checks where those lie.

The onnx package is not imported here, so that an upload's check starts quickly.
"""

from __future__ import annotations

import graphlib
import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from enginesmith.core.findings import Finding
from enginesmith.doctor.graph.file_kinds import is_lfs_pointer, not_onnx
from enginesmith.doctor.refusal import Refusal, listed, refusal

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

MAX_NESTING = 16

_EXTERNAL = 1
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 1024
# By TensorProto.DataType. The rest have 8.
_BITS = {1: 32, 4: 16, 5: 16, 6: 32, 7: 64, 10: 16, 11: 64, 12: 32, 13: 64, 14: 64, 15: 128}
_BITS |= {16: 16, 21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}
_HOLDS_NO_TENSOR = {"TypeProto", "StringStringEntryProto", "OperatorSetIdProto"}
_NAME_FIELDS = {"name", "input", "output", "op_type", "domain"}
_EXPORT_AGAIN = "Export the model to ONNX again, and copy the file in binary mode."


def read_model(path: Path, model_type: type[ModelProto]) -> ModelProto:
    model = model_type()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        try:
            with memoryview(mapped) as view:
                model.ParseFromString(view)  # type: ignore[arg-type]
        except DecodeError as error:
            if "depth" in str(error).lower():
                raise _too_deep() from None
            raise not_onnx("damaged, or of a kind that is not known here", _EXPORT_AGAIN) from None
    if not model.HasField("graph"):
        raise not_onnx("a protobuf message with no graph", _EXPORT_AGAIN)
    if not model.opset_import and model.ir_version >= 3:
        message = "The model names no opset, so the file was probably truncated at its very end."
        raise refusal("truncated_file", message, _EXPORT_AGAIN)
    _check_functions(model)
    return model


def tensors_of(message: Any, depth: int = 0) -> Iterator[TensorProto]:
    """Every tensor under `message`, wherever ONNX lets one be."""
    kind = message.DESCRIPTOR.name
    if kind == "TensorProto":
        yield message
        return
    if kind == "GraphProto":
        if depth > MAX_NESTING:
            raise _too_deep()
        depth += 1
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name not in _HOLDS_NO_TENSOR:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from tensors_of(item, depth)
        elif field.name in _NAME_FIELDS and not _is_text(value):
            raise not_onnx("damaged (it holds a name that is not UTF-8)", _EXPORT_AGAIN)


def external_files(model: ModelProto) -> dict[str, int]:
    """Each location as the graph spells it, with the bytes that its file must have."""
    sizes: dict[str, int] = {}
    for tensor in tensors_of(model):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        # Readers disagree on which of two entries counts, and on whether the flag does.
        for entry in tensor.external_data:
            if entry.key in ("location", "basepath") and entry.value:
                _check_location(entry.value, tensor.name)
        if tensor.data_location != _EXTERNAL:
            continue
        location = entries.get("location", "")
        _check_location(location, tensor.name)
        numbers = [entries.get(key) or "0" for key in ("offset", "length")]
        if len(entries) < len(tensor.external_data) or not all(map(_is_size, numbers)):
            message = f"Tensor '{tensor.name[:200]}' has a malformed external data entry."
            raise refusal("external_data_invalid", message, _EXPORT_AGAIN)
        offset, length = map(int, numbers)
        needed = math.prod(tensor.dims) * _BITS.get(tensor.data_type, 8) // 8
        sizes[location] = max(sizes.get(location, 0), offset + max(length, needed))
    return sizes


def match_files(sizes: Mapping[str, int], data: Mapping[str, Path]) -> dict[str, str]:
    """For each location, the key of `data` that has its file name."""
    uploads = {PureWindowsPath(name).name: name for name in data}
    paths: dict[str, PurePosixPath] = {}
    for location in sizes:
        path = PurePosixPath(location)
        if (other := paths.setdefault(path.name, path)) != path:
            raise refusal(
                "external_data_ambiguous",
                f"The external weights '{other}' and '{path}' have the same file name, "
                "and uploads are matched by file name.",
                "Save the model with one weights file: onnx.save(model, 'model.onnx', "
                "save_as_external_data=True, location='model.onnx.data').",
            )
    names = {location: PurePosixPath(location).name for location in sizes}
    matches = {location: uploads[name] for location, name in names.items() if name in uploads}
    check_files(sizes, {location: data[key] for location, key in matches.items()}, list(data))
    return matches


def check_files(sizes: Mapping[str, int], files: Mapping[str, Path], given: list[str]) -> None:
    findings = []
    if missing := [location for location in sizes if location not in files]:
        message = (
            f"The model keeps its weights in external files that are missing: {listed(missing)}."
        )
        if given:
            message += f" The upload has {listed(given)}."
        fix = f"Upload each one with the model: -F data=@{missing[0]}"
        findings.append(Finding("error", "external_data_missing", message, fix))
    for location, path in files.items():
        with path.open("rb") as file:
            head = file.read(128)
        if is_lfs_pointer(head):
            message = f"The external weights file '{location}' is a Git LFS pointer."
            fix = "Run 'git lfs pull' in its repository, and upload the file that arrives."
            findings.append(Finding("error", "git_lfs_pointer", message, fix))
        elif (size := path.stat().st_size) < sizes[location]:
            message = (
                f"The external weights file '{location}' is truncated, or belongs to another "
                f"model: it has {size} bytes, and the graph needs {sizes[location]}."
            )
            fix = "Upload the whole file that was saved with this model."
            findings.append(Finding("error", "external_data_truncated", message, fix))
    if findings:
        raise Refusal(*findings)


def _is_text(names: Any) -> bool:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return isinstance(names, str) or all(isinstance(name, str) for name in names)


def _is_size(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isdigit() and len(text) < 20


def _check_location(location: str | bytes, tensor: str) -> None:
    if isinstance(location, str):
        path = PurePosixPath(location)
        if (
            path.name
            and location.isprintable()
            and not (path.is_absolute() or PureWindowsPath(location).drive)
            and not ("\\" in location or ".." in path.parts or location.endswith("/"))
            and len(location.encode()) <= _MAX_PATH_BYTES
            and all(len(part.encode()) <= _MAX_NAME_BYTES for part in path.parts)
        ):
            return
    raise refusal(
        "external_data_outside",
        f"Tensor '{tensor[:200]}' keeps its weights at {location[:200]!r}, which is outside the "
        "upload: an external data location must be a plain relative path.",
        "Save the model with onnx.save(model, 'model.onnx', save_as_external_data=True, "
        "location='model.onnx.data').",
    )


def _too_deep() -> Refusal:
    message = f"The model nests subgraphs more than {MAX_NESTING} levels deep."
    return refusal("graph_too_deep", message, "Flatten its If, Loop and Scan nodes.")


def _check_functions(model: ModelProto) -> None:
    """Runtimes inline functions, so one that calls itself would never end."""

    def calls(nodes: Any) -> Iterator[tuple[str, str, str]]:
        for node in nodes:
            yield node.domain, node.op_type, node.overload
            for attribute in node.attribute:
                for graph in (attribute.g, *attribute.graphs):
                    yield from calls(graph.node)

    callees = {(f.domain, f.name, f.overload): set(calls(f.node)) for f in model.functions}
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError as error:
        message = f"The function '{error.args[1][0][1]}' calls itself, which ONNX forbids."
        raise refusal("graph_too_deep", message, "Export the recursion as a Loop.") from None
