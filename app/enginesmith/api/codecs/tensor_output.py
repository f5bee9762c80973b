"""Arrays as JSON and .npz."""

import io
import zipfile
from typing import Any

import numpy as np
import orjson

from enginesmith.core.tensors import DTYPES, Array, Arrays, is_float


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
    return np.ascontiguousarray(array) if array.ndim and array.size else array.tolist()


def to_npz(arrays: Arrays) -> bytes:
    # Not numpy.savez, which takes the names as keyword arguments beside its own.
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            plain = array.astype(np.float32) if array.dtype == DTYPES["BF16"] else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)
    return stream.getvalue()
