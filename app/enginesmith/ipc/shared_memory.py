"""One API process's part of the memory that it shares with every runner."""

import bisect
import mmap
from typing import Any

import numpy as np

from enginesmith.core.tensor_bytes import to_bytes
from enginesmith.core.tensors import Array

# Smaller tensors travel more cheaply inside their message.
MIN_SHARED_BYTES = 32 * 1024

_GRAIN = 4096
_ALIGNMENT = 64


class _Block:
    """Returns to the arena when the last array that looks at it is gone."""

    __slots__ = ("__array_interface__", "_returned", "span")

    def __init__(self, returned: list[tuple[int, int]], span: tuple[int, int], interface: Any):
        self._returned = returned
        self.span = span
        self.__array_interface__ = interface

    def __del__(self) -> None:
        # This may run on any thread, so the arena merges it later.
        self._returned.append(self.span)


def base_of(array: Array) -> Any:
    """Finds the object whose memory an array looks at. Returns None if NumPy owns that memory."""
    base: Any = array.base
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return base


def span_kept_by(array: Array) -> tuple[int, int] | None:
    """Gives the start and end of the block of shared memory that an array keeps from reuse."""
    return block.span if isinstance(block := base_of(array), _Block) else None


class Arena:
    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._memory = np.frombuffer(mmap.mmap(descriptor, size, offset=offset), np.uint8)
        self._address: int = self._memory.ctypes.data
        self._offset = offset
        # Start and end, in order. The lowest is taken first, which keeps the caches warm.
        self._free = [(0, size)]
        self._returned: list[tuple[int, int]] = []

    def allocate(self, size: int, aligned_at: int = 0) -> Array:
        """Returns bytes in shared memory or, if it is full, ordinary ones, which are sent slower.

        The byte at `aligned_at` suits the start of a tensor.
        """
        lead = -aligned_at % _ALIGNMENT
        found = self.reserve(lead + size)
        return (found[1] if found else np.empty(lead + size, np.uint8))[lead:]

    def reserve(self, size: int) -> tuple[int, Array] | None:
        """Reserves bytes in shared memory, and returns them after their offset.

        Returns None if they are few, or there is no room.
        """
        while self._returned:
            self._merge(*self._returned.pop())
        length = -(-size // _GRAIN) * _GRAIN
        for index, (start, end) in enumerate(self._free if size >= MIN_SHARED_BYTES else ()):
            if end - start >= length:
                self._free[index : index + 1] = (
                    [(start + length, end)] if end - start > length else []
                )
                data = (self._address + start, False)
                interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}
                block = _Block(self._returned, (start, start + length), interface)
                return self._offset + start, np.asarray(block)
        return None

    def share(self, array: Array) -> tuple[bytes | int, Array | None]:
        """Returns the array's bytes, or its offset in shared memory with the array that keeps that
        place."""
        if array.nbytes < MIN_SHARED_BYTES or array.dtype.hasobject:
            return to_bytes(array), None
        flags = array.flags
        if flags.c_contiguous and flags.aligned and (offset := self._locate(array)) is not None:
            return offset, array
        if (found := self.reserve(array.nbytes)) is None:
            return array.tobytes(), None
        np.ndarray(array.shape, array.dtype, found[1])[...] = array
        return found

    def _locate(self, array: Array) -> int | None:
        start: int = array.ctypes.data - self._address
        return self._offset + start if 0 <= start < self._memory.size else None

    def _merge(self, start: int, end: int) -> None:
        low = high = bisect.bisect_left(self._free, (start, end))
        if low > 0 and self._free[low - 1][1] == start:
            low -= 1
            start = self._free[low][0]
        if high < len(self._free) and self._free[high][0] == end:
            end = self._free[high][1]
            high += 1
        self._free[low:high] = [(start, end)]
