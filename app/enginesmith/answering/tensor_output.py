"""Arrays as JSON and .npz."""

import io
import math
import time
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.tensor_bytes import to_bytes
from enginesmith.core.tensors import Array, Arrays, for_npy, is_float
from enginesmith.system.threads import give_way

MAX_JSON_REPLY_VALUES = 2**27

_MAX_NPY_CHARACTERS = 2**26
# orjson holds the GIL, so a large array is written this many values at a time.
_CHUNK_VALUES = 8192
# JSON escapes this character, so it can only be ours.
_GAP = b"\0"
_COPIED_BYTES = 16 * 1024


class LargeValues:
    def __init__(self, array: Array) -> None:
        self.array = array


def to_json(document: object) -> bytes:
    """Encodes a document, which may hold what `json_values` returns."""
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def json_pieces(document: object) -> list[bytes | memoryview]:
    """Encodes a document in pieces, so that other threads get their turns.

    It may also hold what `json_tensor` returns.
    """
    large: list[Array] = []

    def leave_gap(values: LargeValues) -> orjson.Fragment:
        large.append(values.array)
        return orjson.Fragment(_GAP)

    text = orjson.dumps(document, leave_gap, orjson.OPT_SERIALIZE_NUMPY)
    if not large:
        return [text]
    if sum(map(value_count, large)) > MAX_JSON_REPLY_VALUES:
        message = f"A JSON reply may hold {MAX_JSON_REPLY_VALUES} values. Ask for binary tensors."
        raise TooLarge(message, "reply_too_large")
    first, *rest = text.split(_GAP)
    pieces: list[bytes | memoryview] = [first]
    for array, after in zip(large, rest, strict=True):
        pieces += [*_chunks(array), after]
    return pieces


def json_tensor(array: Array) -> Any:
    return json_values(array) if value_count(array) <= _CHUNK_VALUES else LargeValues(array)


def value_count(array: Array) -> int:
    """Counts the array's values. An empty list takes its place in JSON too."""
    return array.size or math.prod(array.shape[: array.shape.index(0)])


def binary_tensor(array: Array) -> bytes | memoryview:
    if array.nbytes <= _COPIED_BYTES or array.dtype.hasobject:
        return to_bytes(array)
    return array.ravel().view(np.uint8).data


def json_values(array: Array) -> Any:
    """Returns the values nested like the array, with NaN and infinities as strings."""
    if is_float(array.dtype):
        if array.dtype.itemsize < 4:
            array = array.astype(np.float32)
        if np.count_nonzero(np.isfinite(array)) < array.size:
            values = array.astype(object)
            values[np.isnan(array)] = "NaN"
            values[array == np.inf] = "Infinity"
            values[array == -np.inf] = "-Infinity"
            return values.tolist()
    is_plain = array.ndim and array.size and not array.dtype.hasobject
    return np.ascontiguousarray(array) if is_plain else array.tolist()


def to_npz(arrays: Arrays) -> bytes:
    # Not numpy.savez, which takes the names as keyword arguments beside its own.
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            if array.dtype.hasobject:
                _check_strings(name, array)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, for_npy(array), allow_pickle=False)
    return stream.getvalue()


def _chunks(array: Array) -> Iterator[bytes]:
    row = value_count(array) // len(array)
    step = max(_CHUNK_VALUES // row, 1)
    for start in range(0, len(array), step):
        yield b"," if start else b"["
        if row > _CHUNK_VALUES:
            yield from _chunks(array[start])
        else:
            yield to_json(json_values(array[start : start + step]))[1:-1]
            time.sleep(0)  # Hands over the GIL, which the loop would else wait 5 ms for.
            give_way()
    yield b"]"


def _check_strings(name: str, array: Array) -> None:
    """Refuses strings that an .npz cannot hold well.

    An .npy pads every string with NUL to the length of the longest.
    """
    if any(text.endswith("\0") for text in array.flat):
        problem = "a string that ends in NUL, which an .npz would lose"
    elif array.size * max(map(len, array.flat), default=0) > _MAX_NPY_CHARACTERS:
        problem = "strings that are too long for an .npz"
    else:
        return
    raise InvalidInput(f"Output '{name}' has {problem}. Ask for JSON.", "invalid_request")
