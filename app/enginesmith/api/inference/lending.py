"""The shared memory that an API process lends to pipelines."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from enginesmith.core.tensors import DATATYPES, DTYPES, Array
from enginesmith.ipc.pipeline_messages import Files, Inline, Shared, Values
from enginesmith.ipc.shared_memory import Arena, span_kept_by

# Pipelines may keep what they are lent, so the rest of the shared memory is out of their reach.
_LENT_SHARE = 0.75
# Spares are lent only while loans take less than this.
_SPARE_SHARE = 0.4

# A block's start and end.
_Span = tuple[int, int]


class LendingBudget:
    """Counts the blocks that all pipelines' loans keep. A loan of a part keeps its whole block."""

    def __init__(self, arena_bytes: int) -> None:
        self._arena_bytes = arena_bytes
        self._used = 0
        self._loans: dict[_Span, int] = {}

    def has_room(self, size: int, share: float = _LENT_SHARE) -> bool:
        return self._used + size <= share * self._arena_bytes

    def add(self, span: _Span) -> bool:
        """Counts a loan in a block. Returns False if there is no room for that block."""
        if span not in self._loans:
            if not self.has_room(span[1] - span[0]):
                return False
            self._used += span[1] - span[0]
        self._loans[span] = self._loans.get(span, 0) + 1
        return True

    def remove(self, span: _Span) -> None:
        self._loans[span] -= 1
        if not self._loans[span]:
            del self._loans[span]
            self._used -= span[1] - span[0]


class Lender:
    """Keeps one pipeline process's loans. What cannot be lent travels in its message."""

    def __init__(self, arena: Arena, budget: LendingBudget) -> None:
        self._arena, self._budget = arena, budget
        self._numbers = itertools.count()
        self._loans: dict[int, tuple[Array, _Span]] = {}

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
                loan, _ = self._loans[value.loan]
                unpacked[name] = np.ndarray(value.shape, DTYPES[value.datatype], loan, value.offset)
            else:
                unpacked[name] = value.array() if isinstance(value, Inline) else value.files
        return unpacked

    def lend_block(self, size: int, is_spare: bool) -> Shared | None:
        has_room = self._budget.has_room(size, _SPARE_SHARE if is_spare else _LENT_SHARE)
        found = has_room and self._arena.reserve(size)
        return self._lend(*found) if found else None

    def release(self, loan: int) -> None:
        self._budget.remove(self._loans.pop(loan)[1])

    def release_all(self) -> None:
        for loan in list(self._loans):
            self.release(loan)

    def _pack(self, array: Array) -> Inline | Shared:
        place, keeper = self._arena.share(array)
        if keeper is None or isinstance(place, bytes):
            return Inline(DATATYPES[array.dtype], array.shape, place)  # type: ignore[arg-type]
        shared = np.ndarray(array.shape, array.dtype, _as_bytes(keeper))
        return self._lend(place, shared) or Inline.of(array)

    def _lend(self, offset: int, array: Array) -> Shared | None:
        if not ((span := span_kept_by(array)) and self._budget.add(span)):
            return None
        self._loans[number := next(self._numbers)] = _as_bytes(array), span
        return Shared(DATATYPES[array.dtype], array.shape, number, offset)


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
