"""Makes an upload's `examples` from a list, a JSON or text file, or a folder of pictures."""

import base64
import codecs
import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from enginesmith.client.connection import from_numpy
from enginesmith.core.errors import InvalidInput
from enginesmith.core.lines import undecodable_line
from enginesmith.core.names import is_pipeline_file

PICTURE_NAME = re.compile(r"(?is)[^.].*\.(jpe?g|png|webp|bmp|gif|tiff?|hei[cf])")


def examples_json(source: Any, model: Path) -> bytes:
    """Returns the file to upload with `model`. The same source always gives the same bytes."""
    if not isinstance(source, str | PathLike):
        return _as_json(list(source))
    path = Path(source).expanduser()
    if path.is_dir():
        return _as_json([{"request": {"inputs": one}} for one in _pictures(path, model)])
    content = path.read_bytes()
    if path.suffix.lower() == ".json":
        return content
    text = _decoded(content, path)
    if re.match(r'\s*\[\s*\{\s*"', text):
        return content
    return _as_json([{"request": {"inputs": {"text": [one]}}} for one in _texts(text)])


def _as_json(examples: list[Any]) -> bytes:
    def plain(value: Any) -> Any:
        is_file = isinstance(value, bytes | bytearray)
        return {"b64": base64.b64encode(value).decode()} if is_file else from_numpy(value)

    return json.dumps(examples, default=plain).encode()


def _decoded(content: bytes, path: Path) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        place = path if is_wide else f"Line {undecodable_line(error)} of {path}"
        raise _invalid(
            f"{place} is not UTF-8 text. Give a JSON file, a text on each line, or a folder of "
            "pictures"
        ) from None


def _texts(content: str) -> list[str | list[str]]:
    """Reads a text from each line. A tab parts the two of a pair."""
    lines = filter(None, map(str.strip, content.split("\n")))
    return [
        [one.strip() for one in line.split("\t", 1)] if "\t" in line else line for line in lines
    ]


def _pictures(folder: Path, model: Path) -> list[dict[str, bytes]]:
    files = sorted(one for one in folder.rglob("*") if PICTURE_NAME.fullmatch(one.name))
    if not files:
        raise _invalid(f"{folder} holds no pictures")
    if is_pipeline_file(model.name):
        raise _invalid("a folder names no input of a pipeline. Write the requests as JSON")
    name = _image_input(model)
    return [{name: file.read_bytes()} for file in files]


def _image_input(model: Path) -> str:
    """Finds the only input with the four axes of a batch of pictures."""
    from onnx import ModelProto

    from enginesmith.doctor.graph.model_file import read_model
    from enginesmith.doctor.refusal import Refusal

    try:
        graph = read_model(model, ModelProto).graph
    except Refusal as refused:
        raise InvalidInput(str(refused), refused.findings[0].code) from None
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    names = [value.name for value in inputs if len(value.type.tensor_type.shape.dim) == 4]
    if len(names) != 1:
        raise _invalid(
            f"a folder serves a model with one image input, and this has {len(names)}. "
            "Write the requests as JSON"
        )
    return str(names[0])


def _invalid(problem: str) -> InvalidInput:
    return InvalidInput(f"The examples cannot be used: {problem}.", "examples_invalid")
