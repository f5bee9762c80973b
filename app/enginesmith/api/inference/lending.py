"""The shared memory that an API process lends to pipelines."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from enginesmith.api.budget import MemoryBudget
from enginesmith.core.tensors import DATATYPES, DTYPES, Array
from enginesmith.ipc.pipeline_messages import Files, Inline, Shared, Values
from enginesmith.ipc.shared_memory import MIN_SHARED_BYTES, Arena

# Pipelines may keep what they are lent, so the rest of the shared memory is out of their reach.
_LENT_SHARE = 0.75


def lending_budget(arena_bytes: int) -> MemoryBudget:
    return MemoryBudget(int(arena_bytes * _LENT_SHARE), "loans")


class Lender:
    """Keeps one pipeline process's loans. What cannot be lent travels in its message."""

    def __init__(self, arena: Arena, budget: MemoryBudget) -> None:
        self._arena, self._budget = arena, budget
        self._numbers = itertools.count()
        self._loans: dict[int, Array] = {}

    def pack(self, values: Mapping[str, Any]) -> Values:
        """Packs arrays and files. An array that lies in shared memory is lent where it is."""
        return {
            name: self._pack(value) if isinstance(value, np.ndarray) else Files(value)
            for name, value in values.items()
        }

    def unpack(self, values: Values) -> dict[str, Any]:
        unpacked: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, Shared):
                loan = self._loans[value.loan]
                unpacked[name] = np.ndarray(value.shape, DTYPES[value.datatype], loan, value.offset)
            else:
                unpacked[name] = value.array() if isinstance(value, Inline) else value.files
        return unpacked

    def lend_block(self, size: int) -> Shared | None:
        found = self._has_room(size) and self._arena.reserve(size)
        return self._lend(*found) if found else None

    def release(self, loan: int) -> None:
        self._budget.used -= self._loans.pop(loan).nbytes

    def release_all(self) -> None:
        for loan in list(self._loans):
            self.release(loan)

    def _pack(self, array: Array) -> Inline | Shared:
        if array.nbytes < MIN_SHARED_BYTES or not self._has_room(array.nbytes):
            return Inline.of(array)
        place, keeper = self._arena.share(array)
        if keeper is None or isinstance(place, bytes):
            return Inline(DATATYPES[array.dtype], array.shape, place)  # type: ignore[arg-type]
        return self._lend(place, np.ndarray(array.shape, array.dtype, _as_bytes(keeper)))

    def _has_room(self, size: int) -> bool:
        return self._budget.used + size <= self._budget.limit

    def _lend(self, offset: int, array: Array) -> Shared:
        self._loans[number := next(self._numbers)] = _as_bytes(array)
        self._budget.used += array.nbytes
        return Shared(DATATYPES[array.dtype], array.shape, number, offset)


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
