"""Tensor types and descriptions, named as in the Open Inference Protocol."""

from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from enginesmith.core.shapes import FREE as FREE
from enginesmith.core.shapes import Shape as Shape

Array = NDArray[Any]
Arrays = dict[str, Array]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    # Each element is a str. numpy's own string type would drop a NUL at the end.
    "BYTES": np.dtype(object),
}
DATATYPES: dict[np.dtype[Any], str] = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    """An input or output, as clients see it."""

    name: str
    datatype: str
    shape: Shape
    # One per axis, or empty. Input axes that share a name must have one size in a request.
    dim_names: tuple[str | None, ...] = ()
    # Its values, not only its shape, decide other shapes.
    is_shape_tensor: bool = False
    # Lowest and highest valid value of an input that indexes a table. TensorRT answers
    # an index out of range with zeros, so requests are checked against this.
    bounds: tuple[int, int] | None = None
    # Where requests are stacked. An input with None holds for a whole run, as a scalar does.
    batch_axis: int | None = 0
    # An input with a stored default, which a request may leave out.
    optional: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.datatype]

    def rows(self, start: int, end: int) -> tuple[slice | EllipsisType, ...]:
        """Returns an index for those rows of the batch."""
        if self.batch_axis is None:
            return (...,)
        return (*(slice(None),) * self.batch_axis, slice(start, end))


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == DTYPES["BF16"]


def for_npy(array: Array) -> Array:
    """Converts an array for .npy, which has no bfloat16, and would pickle strings that are
    objects."""
    if array.dtype.hasobject:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype == DTYPES["BF16"] else array


def fits(shape: Shape, pattern: Shape) -> bool:
    """Tells whether a shape matches `pattern`, which may have free axes."""
    sizes = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(want in (FREE, have) for have, want in sizes)
