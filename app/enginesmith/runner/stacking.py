"""Cuts each request's answer out of its batch's outputs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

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
_SHAPE = attrgetter("shape")


@dataclass(frozen=True)
class Outlet:
    """Where outputs may go, and how many bytes of them one request may get."""

    shared_memory: Array
    max_bytes: int


class Splitter:
    def __init__(self, signature: Signature, outlet: Outlet) -> None:
        self._signature, self._outlet = signature, outlet
        # For each output that has rows: the index of all that lies on the axes before them.
        self._before_rows = {
            spec.name: (slice(None),) * spec.batch_axis
            for spec in signature.outputs
            if signature.batchable and spec.batch_axis is not None
        }
        padded = signature.padding.output_axes if signature.padding else {}
        self._padded = {name: axes for name, axes in padded.items() if axes}
        has_strings = any(spec.dtype.hasobject for spec in signature.outputs)
        self._size = _most_bytes if has_strings else attrgetter("nbytes")

    def split(self, batch: Batch, outputs: Arrays, copy: Copy = np.copyto) -> list[Reply | Failure]:
        """Returns an answer for each job of `batch`, which has just ended."""
        compute_seconds = time.monotonic() - batch.started
        profile = self._signature.profiles[batch.choice.run_shape.profile].name
        answers: list[Reply | Failure] = []
        outlet, before_rows, row = self._outlet, self._before_rows, 0
        for job in batch.jobs:
            request, rows, arrays = job.request, (slice(row, row := row + job.rows),), []
            for name in request.outputs:
                array = outputs[name]
                if name in before_rows:
                    array = array[before_rows[name] + rows]
                if name in self._padded:
                    length = length_of(self._signature, request.shapes)
                    array = unpadded(array, self._padded[name], length)
                arrays.append(array)
            if sum(map(self._size, arrays)) > outlet.max_bytes:
                answers.append(Failure(request.id, "size"))
                continue
            answers.append(
                Reply(
                    request.id,
                    list(map(_SHAPE, arrays)),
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
        return list(map(to_bytes, arrays))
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


def _most_bytes(array: Array) -> int:
    """Bounds its size: a character takes up to four bytes, and so does each string's length."""
    return 4 * (array.size + sum(map(len, array.flat))) if array.dtype.hasobject else array.nbytes
