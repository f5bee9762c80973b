"""The blocks of shared memory that one API process has lent to this pipeline."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np

from enginesmith.core.tensors import DATATYPES, DTYPES, Array
from enginesmith.ipc.pipeline_messages import Files, Inline, Shared, Values
from enginesmith.ipc.shared_memory import MIN_SHARED_BYTES
from enginesmith.pipeline.values import Value

# Less is sent in the message, which is quicker than to ask for a loan.
_LEAST_BORROWED_BYTES = 128 * 1024
_ALIGNMENT = 64


class _Loan:
    """Is the base of the arrays in its block, and goes back when the last of them is gone."""

    __slots__ = ("__array_interface__", "address", "lender", "number")

    def __init__(self, lender: "Loans", number: int, address: int, size: int) -> None:
        self.lender, self.number, self.address = lender, number, address
        data = (address, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}

    def __del__(self) -> None:
        self.lender.held.remove(self.number)
        self.lender.release(self.number)


class Loans:
    def __init__(
        self,
        memory: Array,
        borrow: Callable[[int], Awaitable[Array | None]],
        release: Callable[[int], object],
    ) -> None:
        """`release` may be called on any thread."""
        self._address: int = memory.ctypes.data
        self._borrow, self.release = borrow, release
        self.held: set[int] = set()

    def take(self, shared: Shared) -> Array:
        dtype = DTYPES[shared.datatype]
        size = math.prod(shared.shape) * dtype.itemsize
        self.held.add(shared.loan)
        block = np.asarray(_Loan(self, shared.loan, self._address + shared.offset, size))
        return np.ndarray(shared.shape, dtype, block)

    def unpack(self, values: Values) -> dict[str, Any]:
        unpacked: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, Inline):
                unpacked[name] = value.array()
            else:
                unpacked[name] = self.take(value) if isinstance(value, Shared) else value.files
        return unpacked

    async def pack(self, values: Mapping[str, Value]) -> tuple[Values, object]:
        """Returns the values for a message, and what must be kept until that is sent."""
        copies = await self._copy_to_loan(
            {
                name: value
                for name, value in values.items()
                if isinstance(value, np.ndarray) and value.nbytes >= _LEAST_BORROWED_BYTES
                if not value.dtype.hasobject and self._locate(value) is None
            }
        )
        packed: Values = {}
        for name, value in values.items():
            if isinstance(value := copies.get(name, value), np.ndarray):
                packed[name] = self._locate(value) or Inline.of(value)
            else:
                packed[name] = Files(value)
        return packed, copies

    async def _copy_to_loan(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Copies the arrays into one new loan, if there is room for it."""
        if not arrays:
            return {}
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
        if (block := await self._borrow(sum(sizes))) is None:
            return {}
        copies, start = {}, 0
        for (name, array), size in zip(arrays.items(), sizes, strict=True):
            copies[name] = np.ndarray(array.shape, array.dtype, block, start)
            copies[name][...] = array
            start += size
        return copies

    def _locate(self, array: Array) -> Shared | None:
        """Names the array's place, if it lies in one of these loans."""
        if array.nbytes < MIN_SHARED_BYTES or not array.flags.c_contiguous:
            return None
        base: Any = array.base
        while isinstance(base, np.ndarray):
            base = base.base
        if not (isinstance(base, _Loan) and base.lender is self):
            return None
        offset = array.ctypes.data - base.address
        return Shared(DATATYPES[array.dtype], array.shape, base.number, offset)
