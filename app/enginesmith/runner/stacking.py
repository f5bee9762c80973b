"""Cuts each request's answer out of its batch's outputs."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from enginesmith.backends.ladder import length_of
from enginesmith.backends.stacking import unpadded
from enginesmith.core.signature import Signature
from enginesmith.core.tensor_bytes import to_bytes
from enginesmith.core.tensors import Array, Arrays
from enginesmith.ipc.runner_messages import Failure, Reply
from enginesmith.runner.batching import Batch

# Writes its second array to its first.
Copy = Callable[[Array, Array], None]

_ALIGNMENT = 64


@dataclass(frozen=True)
class Outlet:
    """Where outputs may go, and how many bytes of them one request may get."""

    shared_memory: Array
    max_bytes: int


def split(
    signature: Signature, batch: Batch, outputs: Arrays, outlet: Outlet, copy: Copy = np.copyto
) -> list[Reply | Failure]:
    """An answer for each job of `batch`, which has just ended."""
    compute_seconds = time.monotonic() - batch.started
    profile = signature.profiles[batch.choice.run_shape.profile].name
    padded = signature.padding.output_axes if signature.padding else {}
    is_padded = any(padded.values())
    answers: list[Reply | Failure] = []
    specs, row = {spec.name: spec for spec in signature.outputs}, 0
    for job in batch.jobs:
        request = job.request
        if signature.batchable:
            arrays = [outputs[n][specs[n].rows(row, row + job.rows)] for n in request.outputs]
            row += job.rows
        else:
            arrays = [outputs[name] for name in request.outputs]
        if is_padded:
            length = length_of(signature, request.shapes)
            pairs = zip(request.outputs, arrays, strict=True)
            arrays = [unpadded(array, padded.get(name, ()), length) for name, array in pairs]
        if sum(map(_size, arrays)) > outlet.max_bytes:
            answers.append(Failure(request.id, "size"))
            continue
        answers.append(
            Reply(
                request.id,
                [array.shape for array in arrays],
                pack(arrays, request.room, outlet.shared_memory, copy),
                profile,
                batch.rows,
                max(batch.started - request.sent, 0.0),
                compute_seconds,
                leads=not answers,
            )
        )
    return answers


def pack(
    arrays: list[Array], room: tuple[int, int] | None, shared: Array, copy: Copy = np.copyto
) -> list[bytes | int]:
    if room is None:
        return [to_bytes(array) for array in arrays]
    packed: list[bytes | int] = []
    start = room[0]
    for array in arrays:
        if array.dtype.hasobject or start + array.nbytes > room[1]:
            packed.append(to_bytes(array))
        else:
            copy(np.ndarray(array.shape, array.dtype, shared, start), array)
            packed.append(start - room[0])
            start += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
    return packed


def _size(array: Array) -> int:
    """At most, as a character takes up to four bytes, and so does each string's length."""
    return 4 * (array.size + sum(map(len, array.flat))) if array.dtype.hasobject else array.nbytes
