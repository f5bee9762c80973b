"""Joins requests into the inputs of one run, and cuts padding off its outputs."""

from collections.abc import Sequence

import numpy as np

from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays, Shape


def stack(signature: Signature, parts: Sequence[Arrays], shapes: Sequence[Shape]) -> Arrays:
    """Makes arrays of `shapes`. Short parts are padded, and spare rows repeat the last one."""
    padding = signature.padding
    stacked = {}
    for spec, shape in zip(signature.inputs, shapes, strict=True):
        arrays, axis = [part[spec.name] for part in parts], spec.batch_axis
        if axis is None or (len(arrays) == 1 and arrays[0].shape == shape):
            stacked[spec.name] = arrays[0]
            continue
        whole, row = np.empty(shape, spec.dtype), 0
        if padding and spec.name in padding.input_axes:
            whole.fill(padding.fills[spec.name])
            place, padded = [slice(None)] * len(shape), padding.input_axes[spec.name]
            for array in arrays:
                place[axis] = slice(row, row := row + array.shape[axis])
                place[padded] = slice(array.shape[padded])
                whole[tuple(place)] = array
        else:
            row = sum(array.shape[axis] for array in arrays)
            np.concatenate(arrays, axis, out=whole[spec.rows(0, row)])
        if 0 < row < shape[axis]:
            whole[spec.rows(row, shape[axis])] = whole[spec.rows(row - 1, row)]
        stacked[spec.name] = whole
    return stacked


def unpadded(output: Array, axes: Sequence[int], length: int) -> Array:
    return output[tuple(slice(length if axis in axes else None) for axis in range(output.ndim))]
