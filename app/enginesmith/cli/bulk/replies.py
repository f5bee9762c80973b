"""What became of a piece of a job, as lines of JSON or as arrays."""

import io
import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import orjson

from enginesmith.cli.bulk.rows import Piece, picture_of
from enginesmith.core.tensors import Arrays

# The fields of a reply that have an item for each row, and that item's name in the row's line.
_ROW_FIELDS = {"entities": "entities", "detections": "detections", "pictures": "picture"}


class Answered(NamedTuple):
    rows: int
    content: bytes | Arrays


class Failed(NamedTuple):
    """Tells why one row has no answer."""

    # Its line of JSON, with `index`, `error`, `code` and a picture's `name`.
    line: bytes


Outcome = Answered | Failed


def as_failed(piece: Piece, are_pictures: bool, error: str, code: str) -> list[Outcome]:
    cause = {"error": error, "code": code}
    return [Failed(_line(head | cause)) for head in _heads(piece, are_pictures)]


def as_lines(body: bytes, piece: Piece, are_pictures: bool, whole: Collection[str]) -> Answered:
    """Cuts a JSON reply into a line for each row. The outputs in `whole` have no axis of rows."""
    reply, rows = orjson.loads(body), _heads(piece, are_pictures)
    for name, tensor in reply["outputs"].items():
        values = tensor["classes" if "classes" in tensor else "data"]
        for row, value in zip(rows, [values] if name in whole else values, strict=True):
            row.setdefault("outputs", {})[name] = value
    for field, name in _ROW_FIELDS.items():
        if field in reply:
            for row, value in zip(rows, reply[field], strict=True):
                row[name] = value
    return Answered(len(rows), b"".join(_line(row | {"build": reply["build"]}) for row in rows))


def as_arrays(body: bytes, piece: Piece, whole: Collection[str]) -> Answered:
    """Reads an .npz reply, and gives the outputs in `whole` an axis of rows."""
    with np.load(io.BytesIO(body)) as archive:
        arrays = {name: array[None] if name in whole else array for name, array in archive.items()}
    if any(len(array) != len(piece.rows) for array in arrays.values()):
        raise ValueError("an output has another number of rows than the request")
    return Answered(len(piece.rows), arrays)


def _heads(piece: Piece, are_pictures: bool) -> list[dict[str, Any]]:
    heads: list[dict[str, Any]] = [{"index": piece.start + n} for n in range(len(piece.rows))]
    if are_pictures:
        for head, row in zip(heads, piece.rows, strict=True):
            # orjson refuses a file name that is not UTF-8.
            head["name"] = orjson.Fragment(json.dumps(picture_of(row).path))
    return heads


def _line(row: dict[str, Any]) -> bytes:
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
