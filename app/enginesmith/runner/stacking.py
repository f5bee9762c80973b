"""Joins requests into one set of inputs, and cuts each one's answer out of the outputs."""

import time
from collections.abc import Sequence

import numpy as np

from enginesmith.backends.ladder import length_of
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays, Shape
from enginesmith.ipc.runner_messages import Failure, Reply
from enginesmith.runner.batching import Batch

MAX_REPLY_BYTES = 2**31


def stack(signature: Signature, parts: Sequence[Arrays], shapes: Sequence[Shape]) -> Arrays:
    """Arrays of `shapes`. Short parts are padded, and rows left over repeat the last one."""
    padding = signature.padding
    stacked = {}
    for spec, shape in zip(signature.inputs, shapes, strict=True):
        arrays = [part[spec.name] for part in parts]
        if len(arrays) == 1 and arrays[0].shape == shape:
            stacked[spec.name] = arrays[0]
            continue
        whole, row = np.empty(shape, spec.dtype), 0
        if padding and spec.name in padding.input_axes:
            whole.fill(padding.fills[spec.name])
            axis = padding.input_axes[spec.name]
            between = (slice(None),) * (axis - 1)
            for array in arrays:
                whole[slice(row, row + len(array)), *between, slice(array.shape[axis])] = array
                row += len(array)
        else:
            row = sum(map(len, arrays))
            np.concatenate(arrays, out=whole[:row])
        if 0 < row < len(whole):
            whole[row:] = whole[row - 1]
        stacked[spec.name] = whole
    return stacked


def split(signature: Signature, batch: Batch, outputs: Arrays) -> list[Reply | Failure]:
    """An answer for each job of `batch`, which has just ended."""
    compute_seconds = time.monotonic() - batch.started
    profile = signature.profiles[batch.choice.run_shape.profile].name
    padded = signature.padding.output_axes if signature.padding else {}
    is_padded = any(padded.values())
    answers: list[Reply | Failure] = []
    row = 0
    for job in batch.jobs:
        request = job.request
        if signature.batchable:
            arrays = [outputs[name][row : row + job.rows] for name in request.outputs]
            row += job.rows
        else:
            arrays = [outputs[name] for name in request.outputs]
        if is_padded:
            length = length_of(signature, request.shapes)
            pairs = zip(request.outputs, arrays, strict=True)
            arrays = [_cut(array, padded.get(name, ()), length) for name, array in pairs]
        if sum(array.nbytes for array in arrays) >= MAX_REPLY_BYTES:
            answers.append(Failure(request.id, "its outputs would pass the limit of 2 GiB"))
            continue
        answers.append(
            Reply(
                request.id,
                [array.shape for array in arrays],
                [array.tobytes() for array in arrays],
                profile,
                batch.rows,
                max(batch.started - request.sent, 0.0),
                compute_seconds,
                leads=not answers,
            )
        )
    return answers


def _cut(output: Array, axes: Sequence[int], length: int) -> Array:
    return output[tuple(slice(length if axis in axes else None) for axis in range(output.ndim))]
