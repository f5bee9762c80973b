"""From JSON values and .npy files to arrays of the type that the model takes."""

import io
import math
import struct
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from enginesmith.core.errors import InvalidInput
from enginesmith.core.shapes import MAX_DIMENSION, MAX_RANK
from enginesmith.core.tensor_bytes import from_bytes
from enginesmith.core.tensors import DATATYPES, DTYPES, Array, Shape, TensorSpec, is_float

NPY_MAGIC = b"\x93NUMPY"
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

# Each becomes a Python object, on the event loop.
MAX_STRINGS = 2**18

_JSON_TYPES: dict[str, tuple[type, ...]] = {"BOOL": (int, float, bool), "BYTES": (str,)}
# Up to so many floats, `struct` converts and checks them several times faster than NumPy.
_PACKED_VALUES = 1024
_NPY_HEADER_BYTES = 16 * 1024
_EXACT_IN_FLOAT = 2**53 - 1


def from_json(value: Any, spec: TensorSpec) -> Array:
    """Reads a tensor from a nested list, a bare number, or {"shape": ..., "data": ...}."""
    if not isinstance(value, dict):
        return from_values(value, spec)
    if not {"shape", "data"} <= value.keys() <= {"shape", "data", "datatype"}:
        raise _wrong(spec, 'is an object, so it needs exactly "shape" and "data"', "invalid_tensor")
    return reshape(from_values(value["data"], spec), read_shape(value["shape"], spec), spec)


def from_values(value: Any, spec: TensorSpec) -> Array:
    if isinstance(value, np.ndarray):
        return cast(value, spec)
    shape, flat = _flatten(value, spec)
    kinds = set(map(type, flat))
    if spec.datatype == "BYTES" and kinds <= {str}:
        _check_string_count(shape, spec)
        return np.array(flat, object).reshape(shape)
    if str in kinds and is_float(spec.dtype):
        flat = [NON_FINITE.get(item, item) if isinstance(item, str) else item for item in flat]
        kinds = set(map(type, flat))
    if list in kinds or np.ndarray in kinds:
        raise _ragged(spec, "numbers and lists stand side by side")
    allowed = _JSON_TYPES.get(spec.datatype, (int, float))
    if kinds.difference(allowed):
        wrong = next(item for item in flat if type(item) not in allowed)
        raise _wrong(
            spec, f"holds {_show(wrong)}, but the model expects {_kind(spec)}", "wrong_type"
        )
    if float not in kinds and flat and not is_float(spec.dtype):
        _check_range(min(flat), max(flat), spec)
        return np.array(flat, spec.dtype).reshape(shape)
    if spec.datatype == "FP32" and len(flat) <= _PACKED_VALUES:
        with suppress(OverflowError, struct.error):  # `cast` names the value that is too large.
            return np.ndarray(shape, spec.dtype, struct.pack(f"={len(flat)}f", *flat))
    try:
        return cast(np.array(flat, np.float64).reshape(shape), spec)
    except OverflowError:
        raise _wrong(
            spec, f"holds a number too large for {spec.datatype}", "value_out_of_range"
        ) from None


def from_npy(data: bytes | bytearray, spec: TensorSpec) -> Array:
    """Reads a tensor from an .npy file.

    The header is read apart, so that nothing is unpickled, or allocated on its word.
    """
    if (header := _npy_header(data)) is None:
        raise _wrong(spec, "is not a .npy file. Save one array with numpy.save", "invalid_npy")
    shape, is_fortran, dtype, start = header
    if dtype.hasobject:
        problem = "holds pickled objects, which are never loaded. Save a plain numeric array"
        if spec.datatype == "BYTES":
            problem = "holds pickled objects, which are never loaded. Save array.astype(str)"
        raise _wrong(spec, problem, "invalid_npy")
    if dtype.kind == "V" and dtype.itemsize == 2 and spec.datatype == "BF16":
        dtype = spec.dtype  # How numpy saves that type.
    elif dtype.kind not in ("US" if spec.datatype == "BYTES" else "biuf") or not dtype.itemsize:
        raise _wrong(
            spec, f"has the type {dtype}, but the model expects {_kind(spec)}", "wrong_type"
        )
    shape = read_shape(list(shape), spec)
    if (found := len(data) - start) != (needed := math.prod(shape) * dtype.itemsize):
        problem = f"is a truncated or damaged .npy file: it has {found} bytes of data, not {needed}"
        raise _wrong(spec, problem, "invalid_npy")
    return cast(np.ndarray(shape, dtype, data, start, order="F" if is_fortran else "C"), spec)


def any_shape(name: str, datatype: str) -> TensorSpec:
    """Describes an input that nothing has declared, so that it can be read."""
    return TensorSpec(name[:80], datatype, ())


def npy_datatype(data: bytes | bytearray) -> str:
    """Names the type of an .npy file. Of one that cannot be read, reading it says what is wrong."""
    dtype = header[2] if (header := _npy_header(data)) else DTYPES["FP64"]
    return "BYTES" if dtype.kind in "US" else DATATYPES.get(dtype.newbyteorder("="), "FP64")


def json_datatype(value: Any) -> str:
    """Names the type that a JSON tensor states or, failing that, that holds its values."""
    if isinstance(value, dict):
        stated = str(value.get("datatype")).upper()
        return stated if stated in DTYPES else json_datatype(value.get("data"))
    level, kinds = [value], set[type]()
    while level:
        kinds.update(type(one) for one in level if not isinstance(one, np.ndarray))
        kinds.update(type(one.item(0)) for one in level if isinstance(one, np.ndarray))
        level = list(chain.from_iterable(one for one in level if isinstance(one, list)))
    kinds.discard(list)
    if kinds == {str}:
        return "BYTES"
    return "BOOL" if kinds == {bool} else "INT64" if kinds == {int} else "FP64"


def from_binary_strings(data: bytes, shape: Shape, spec: TensorSpec) -> Array:
    _check_string_count(shape, spec)
    try:
        return from_bytes(shape, spec.dtype, data)
    except UnicodeError:
        raise _not_utf8(spec) from None
    except ValueError as error:
        problem = f"needs each string after its length, as 4 little-endian bytes, but {error}"
        raise _wrong(spec, problem, "invalid_binary_data") from None


def cast(array: Array, spec: TensorSpec) -> Array:
    """Refuses whatever would change a value by more than a float's rounding."""
    target = spec.dtype
    if array.dtype == target or array.size == 0:
        return array.astype(target, copy=False)
    if spec.datatype == "BYTES":
        return _as_strings(array, spec)
    if held := {"b": "booleans", "O": "strings"}.get(array.dtype.kind):
        raise _wrong(spec, f"holds {held}, but the model expects {_kind(spec)}", "wrong_type")
    if is_float(target):
        with np.errstate(all="ignore"):
            result = array.astype(target)
            if (
                np.count_nonzero(np.isinf(result))
                and (lost := array[np.isinf(result) & np.isfinite(array)]).size
            ):
                problem = f"holds {lost[0]}, which is too large for the model's {spec.datatype}"
                raise _wrong(spec, problem, "value_out_of_range")
        return result
    if is_float(array.dtype):
        with np.errstate(all="ignore"):
            broken = array[~np.isfinite(array) | (array != np.floor(array))]
        if broken.size:
            raise _wrong(
                spec, f"holds {broken[0]}, but the model expects {_kind(spec)}", "wrong_type"
            )
    lowest, highest = int(array.min()), int(array.max())
    _check_range(lowest, highest, spec)
    if is_float(array.dtype) and max(-lowest, highest) > _EXACT_IN_FLOAT:
        problem = "mixes floats with integers too large for a float to hold. Send only integers"
        raise _wrong(spec, problem, "value_out_of_range")
    return array.astype(target)


def read_shape(value: Any, spec: TensorSpec) -> Shape:
    if (
        not isinstance(value, list | tuple)
        or len(value) > MAX_RANK
        or not all(type(size) is int and size >= 0 for size in value)
        or math.prod(size or 1 for size in value) > MAX_DIMENSION
    ):
        problem = f"needs a shape of at most {MAX_RANK} sizes, for at most {MAX_DIMENSION} elements"
        raise _wrong(spec, problem, "invalid_shape")
    return tuple(value)


def reshape(array: Array, shape: Shape, spec: TensorSpec) -> Array:
    if array.size != math.prod(shape) or (array.ndim > 1 and array.shape != shape):
        found = f"{array.size} values" if array.ndim < 2 else f"data of shape {list(array.shape)}"
        problem = f"has {found}, but its shape {list(shape)} expects {math.prod(shape)} values"
        raise _wrong(spec, problem, "invalid_tensor")
    return array.reshape(shape)


def _npy_header(data: bytes | bytearray) -> tuple[Any, bool, np.dtype[Any], int] | None:
    """Reads the shape, whether the order is Fortran's, the type, and where the values start."""
    stream, formats = io.BytesIO(data[:_NPY_HEADER_BYTES]), np.lib.format
    try:
        is_first_form = formats.read_magic(stream) == (1, 0)
        read = formats.read_array_header_1_0 if is_first_form else formats.read_array_header_2_0
        return *read(stream), stream.tell()
    except Exception:  # Its parser raises many kinds.
        return None


def _as_strings(array: Array, spec: TensorSpec) -> Array:
    if array.dtype.kind not in "US":
        raise _wrong(spec, f"holds numbers, but the model expects {_kind(spec)}", "wrong_type")
    _check_string_count(array.shape, spec)
    try:
        if array.dtype.kind == "S":
            return np.array([one.decode() for one in array.flat], object).reshape(array.shape)
        # numpy takes any number for a character, even one that Unicode lacks.
        array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    except UnicodeError:
        raise _not_utf8(spec) from None
    return array.astype(object)


def _check_string_count(shape: Shape, spec: TensorSpec) -> None:
    if math.prod(shape) > MAX_STRINGS:
        raise _wrong(spec, f"has over {MAX_STRINGS} strings. Send fewer", "invalid_shape")


def _not_utf8(spec: TensorSpec) -> InvalidInput:
    problem = "holds a string that is not valid Unicode. ONNX strings are text, sent as UTF-8"
    return _wrong(spec, problem, "wrong_type")


def _flatten(value: Any, spec: TensorSpec) -> tuple[Shape, list[Any]]:
    shape: list[int] = []
    level = [value]
    while level and isinstance(level[0], list | np.ndarray):
        if len(shape) == MAX_RANK:
            raise _wrong(spec, f"is nested deeper than {MAX_RANK} lists", "wrong_rank")
        size = len(level[0])
        for item in level:
            if not isinstance(item, list | np.ndarray):
                raise _ragged(spec, "numbers and lists stand side by side")
            if len(item) != size:
                raise _ragged(
                    spec, f"axis {len(shape)} has lists of {size} and of {len(item)} items"
                )
        shape.append(size)
        if len(level) == 1 and isinstance(level[0], list):
            level = level[0]
        else:
            lists = (one if isinstance(one, list) else one.tolist() for one in level)
            level = list(chain.from_iterable(lists))
    return tuple(shape), level


def _check_range(lowest: int, highest: int, spec: TensorSpec) -> None:
    low, high = (0, 1) if spec.datatype == "BOOL" else _limits(spec)
    if lowest < low or highest > high:
        wrong = lowest if lowest < low else highest
        problem = (
            f"holds {_show(wrong)}, but the model expects {spec.datatype}, from {low} to {high}"
        )
        raise _wrong(spec, problem, "value_out_of_range")


def _limits(spec: TensorSpec) -> tuple[int, int]:
    limits = np.iinfo(spec.dtype)
    return limits.min, limits.max


def _kind(spec: TensorSpec) -> str:
    if spec.datatype == "BYTES":
        return "strings (BYTES)"
    if spec.datatype == "BOOL":
        return "booleans (BOOL)"
    return f"{'numbers' if is_float(spec.dtype) else 'whole numbers'} ({spec.datatype})"


def _show(value: object) -> str:
    if isinstance(value, dict):
        return "an object"
    return "null" if value is None else repr(value)[:40]


def _ragged(spec: TensorSpec, where: str) -> InvalidInput:
    problem = f"is ragged: {where}. The model expects a regular array; pad the rows to one length"
    return _wrong(spec, problem, "ragged_input")


def _wrong(spec: TensorSpec, problem: str, code: str) -> InvalidInput:
    return InvalidInput(f"Input '{spec.name}' {problem}.", code, input=spec.name)
