"""Arrays as JSON and .npz."""

import io
import zipfile
from typing import Any

import numpy as np
import orjson

from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Array, Arrays, for_npy, is_float

_MAX_NPY_CHARACTERS = 2**26


def to_json(document: object) -> bytes:
    """`document` may hold what `json_values` returns."""
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def json_values(array: Array) -> Any:
    """Nested like the array, with NaN and infinities as strings."""
    if is_float(array.dtype):
        if array.dtype.itemsize < 4:
            array = array.astype(np.float32)
        if not np.isfinite(array).all():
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


def _check_strings(name: str, array: Array) -> None:
    """An .npy pads every string with NUL to the length of the longest."""
    if any(text.endswith("\0") for text in array.flat):
        problem = "a string that ends in NUL, which an .npz would lose"
    elif array.size * max(map(len, array.flat), default=0) > _MAX_NPY_CHARACTERS:
        problem = "strings that are too long for an .npz"
    else:
        return
    raise InvalidInput(f"Output '{name}' has {problem}. Ask for JSON.", "invalid_request")
