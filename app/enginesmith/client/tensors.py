"""Arrays to and from the Open Inference Protocol's binary tensors."""

import base64
import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensor_bytes import from_bytes
from enginesmith.core.tensors import DATATYPES, DTYPES, Array, Arrays, is_float

JSON_LENGTH = "Inference-Header-Content-Length"

_PROTOCOL_FIELDS = ("model_name", "model_version", "id", "parameters", "outputs")


def as_array(name: str, value: Any) -> Array:
    """Strings and files become objects. A file, as a Path or as bytes, is a batch of one."""
    if isinstance(value, bytes | Path):
        value = [value]
    try:
        array = np.asarray(value) if not _holds_text(value) else np.array(value, object)
    except ValueError:
        raise _unusable(name, "has rows of unequal lengths") from None
    if array.dtype.kind in "SUT":
        array = array.astype(object)
    if array.dtype.hasobject and not all(isinstance(s, str | bytes | Path) for s in array.flat):
        raise _unusable(name, "is not a regular array of numbers, strings or files")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DATATYPES:
        raise _unusable(name, f"has the type {array.dtype}, which no model takes")
    return array


def converted(array: Array, datatype: str | None) -> Array:
    """In the model's type if its values fit. If not, as it is, and the server says why."""
    dtype = DTYPES.get(datatype or "", array.dtype)
    if dtype == array.dtype or dtype.hasobject or array.dtype.hasobject:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        kept = np.isfinite(result) == np.isfinite(array) if is_float(dtype) else result == array
    return result if np.all(kept) else array


def encode_request(arrays: Arrays, fields: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    data = [_to_bytes(array) for array in arrays.values()]
    inputs = [
        {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
            "parameters": {"binary_data_size": len(part)},
        }
        for (name, array), part in zip(arrays.items(), data, strict=True)
    ]
    head = json.dumps({"inputs": inputs, **fields}).encode()
    headers = {
        JSON_LENGTH: str(len(head)),
        "Content-Type": "application/octet-stream",
        "Accept-Encoding": "identity",  # Compressing a tensor takes longer than sending it.
    }
    return b"".join([head, *data]), headers


def decode_reply(body: bytes, headers: Mapping[str, str]) -> tuple[Arrays, dict[str, Any]]:
    """Returns the outputs, and the fields that the model's task adds to the protocol's."""
    start = int(headers.get(JSON_LENGTH, len(body)))
    arrays, view, reply = {}, memoryview(body), json.loads(body[:start])
    for tensor in reply["outputs"]:
        end = start + tensor["parameters"]["binary_data_size"]
        # A copy each, so that the arrays are aligned and can be written to.
        data, start = bytearray(view[start:end]), end
        shape, dtype = tuple(tensor["shape"]), DTYPES[tensor["datatype"]]
        is_empty = not math.prod(shape)
        arrays[tensor["name"]] = (
            np.empty(shape, dtype) if is_empty else from_bytes(shape, dtype, data)
        )
    return arrays, {name: value for name, value in reply.items() if name not in _PROTOCOL_FIELDS}


def as_json(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    array = as_array(name, value)
    if not array.dtype.hasobject:
        numbers = array.astype(float) if is_float(array.dtype) else array
        # JSON has no NaN or infinities, and the service takes their names.
        return json.loads(json.dumps(numbers.tolist()), parse_constant=str)
    items = [
        item if isinstance(item, str) else {"b64": base64.b64encode(_content(item)).decode()}
        for item in array.flat
    ]
    shape = () if isinstance(value, bytes | Path) else array.shape
    return np.array(items, object).reshape(shape).tolist()


def _holds_text(value: Any) -> bool:
    """NumPy's own string types would drop a NUL at the end."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | bytes | Path)


def _to_bytes(array: Array) -> bytes | memoryview:
    if not array.dtype.hasobject:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return b"".join(struct.pack("<I", len(item)) + item for item in map(_content, array.flat))


def _content(item: str | bytes | Path) -> bytes:
    if isinstance(item, Path):
        return item.read_bytes()
    return item.encode() if isinstance(item, str) else item


def _unusable(name: str, problem: str) -> InvalidInput:
    return InvalidInput(f"Input '{name}' {problem}.", "invalid_tensor", input=name)
