"""A Fourier transform of a fixed length is a product with a stored matrix."""

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import (
    Editor,
    Unsupported,
    attribute,
    optional,
    rank_of,
    required,
    required_constant,
    size_of,
    type_of,
)
from enginesmith.doctor.repairs.repair import Results

_LONGEST = 4096


def dft(edit: Editor, node: ir.Node) -> Results:
    """The last axis holds a real number, or the two parts of a complex one."""
    data = required(node, 0)
    rank, parts = rank_of(data), size_of(data, -1)
    axis = attribute(node, "axis", 1 if edit.opset < 20 else -2)
    axis = (int(required_constant(given).item()) if (given := optional(node, 2)) else axis) % rank
    inverse, onesided = attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    if given := optional(node, 1):
        length = int(required_constant(given).item())
    else:
        length = 2 * (size_of(data, axis) - 1) if inverse and onesided else size_of(data, axis)
    if length > _LONGEST:
        raise Unsupported("the transform is too long")
    weights = _matrix(length, parts, inverse, onesided)
    read = len(weights) // parts

    # A longer signal is cut. A shorter one counts as padded with zeros, so it needs fewer rows.
    order = [*(one for one in range(rank - 1) if one != axis), axis, rank - 1]
    signal = edit.op("Transpose", edit.slice(data, axis, 0, read), perm=order)
    signal = edit.reshape(signal, *[0] * (rank - 2), -1)
    matrix = edit.const(weights.reshape(len(weights), -1), type_of(data))
    matrix = edit.op("Slice", matrix, edit.ints(0), edit.size(signal, rank - 2), edit.ints(0))
    result = edit.reshape(edit.op("MatMul", signal, matrix), *[0] * (rank - 2), *weights.shape[1:])
    return [edit.op("Transpose", result, perm=np.argsort(order).tolist())]


def _matrix(length: int, parts: int, inverse: bool, onesided: bool) -> Array:
    """The transform of each number that is read: [read * parts, results, their parts]."""
    read = length // 2 + 1 if inverse and onesided else length
    basis = np.kron(np.eye(read, dtype=np.float32), np.array([[1], [1j]], np.complex64)[:parts])
    if inverse and onesided:
        return np.fft.irfft(basis, length)[..., None]
    results = np.fft.ifft(basis) if inverse else np.fft.fft(basis)
    results = results[:, : length // 2 + 1] if onesided else results
    return np.stack([results.real, results.imag], -1)
