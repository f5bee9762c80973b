"""An ONNX file's metadata, in a form that is safe for clients that evaluate it."""

import ast
import contextlib
import json

from onnx import ModelProto

MAX_CHARACTERS = 2**18
# Ultralytics' client evaluates the whole text, and then these values again if they are strings.
_EVALUATED_TWICE = ("imgsz", "names", "kpt_shape", "kpt_names", "args", "end2end")


def read_literal(text: str) -> object:
    """Of JSON or a Python literal. None for anything else, which is never evaluated."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(text)
    return None


def metadata_literal(model: ModelProto) -> str | None:
    """A dict in ASCII. Entries past the limit are left out."""
    entries: dict[str, object] = {}
    room = MAX_CHARACTERS
    for entry in model.metadata_props:
        if len(entry.key) + len(entry.value) > room:
            continue
        room -= len(entry.key) + len(entry.value)
        if entry.key not in _EVALUATED_TWICE:
            entries[entry.key] = entry.value
        elif isinstance(value := read_literal(entry.value), dict | list | tuple | int):
            # Such as NaN, which is a name and no literal once it is written out.
            entries |= {entry.key: value} if read_literal(ascii(value)) == value else {}
    return ascii(entries) if entries else None
