"""The blocks of shared memory that one API process has lent to this pipeline."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from enginesmith.core.tensors import DATATYPES, DTYPES, Array, Arrays
from enginesmith.ipc.pipeline_messages import Files, Inline, Shared, Values
from enginesmith.ipc.shared_memory import MIN_SHARED_BYTES, base_of
from enginesmith.pipeline.spares import Spares
from enginesmith.pipeline.values import Value

# Less is sent in the message, which is quicker than to ask for a loan.
_LEAST_BORROWED_BYTES = 128 * 1024
_ALIGNMENT = 64


class _Loan:
    """Is the base of the arrays in its block, and goes back when the last of them is gone."""

    __slots__ = ("__array_interface__", "address", "loans", "number", "run")

    def __init__(
        self, loans: "Loans", number: int, run: int | None, address: int, size: int
    ) -> None:
        self.loans, self.number, self.run, self.address = loans, number, run, address
        data = (address, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}

    def __del__(self) -> None:
        self.loans.release(self.number)


class Parcel(Struct):
    """Values for a message. It keeps their loans, so it must last until that is sent."""

    values: dict[str, Any]
    kept: list[Array]
    # Copies of the large arrays, while they have no loan to go in.
    unplaced: Arrays
    # What its large arrays need, or the size of the spare that holds them.
    block_bytes: int = 0


class Loans:
    def __init__(
        self,
        memory: Array,
        borrow: Callable[[int, bool], "asyncio.Future[Array | None]"],
        release: Callable[[int], object],
    ) -> None:
        """`borrow` takes a size, and whether it is for a spare. Any thread may call `release`."""
        self._address: int = memory.ctypes.data
        self._borrow, self.release = borrow, release
        self._spares = Spares(lambda size: borrow(size, True))

    def take(self, shared: Shared, run: int | None = None) -> Array:
        dtype = DTYPES[shared.datatype]
        size = math.prod(shared.shape) * dtype.itemsize
        block = np.asarray(_Loan(self, shared.loan, run, self._address + shared.offset, size))
        return np.ndarray(shared.shape, dtype, block)

    def unpack(self, values: Values, run: int) -> dict[str, Any]:
        unpacked: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, Inline):
                unpacked[name] = value.array()
            else:
                unpacked[name] = self.take(value, run) if isinstance(value, Shared) else value.files
        return unpacked

    def pack(self, values: Mapping[str, Value], run: int | None = None) -> Parcel:
        """Copies the values now, as other requests may write to them at the next `await`.

        Only an array that was lent to `run` is passed where it lies.
        """
        parcel, large = Parcel({}, [], {}), {}
        for name, value in values.items():
            if not isinstance(value, np.ndarray):
                parcel.values[name] = Files(value)
            elif value.nbytes < MIN_SHARED_BYTES or value.dtype.hasobject:
                parcel.values[name] = Inline.of(value)
            elif run is not None and (place := self._locate(value, run)):
                parcel.values[name] = place
                parcel.kept.append(value)
            elif value.nbytes < _LEAST_BORROWED_BYTES:
                parcel.values[name] = Inline.of(value)
            else:
                parcel.values[name], large[name] = None, value  # It keeps its place in the order.
                parcel.block_bytes += _aligned(value.nbytes)
        if not large:
            return parcel
        if (spare := self._spares.take(parcel.block_bytes)) is None:
            parcel.unplaced = {name: array.copy() for name, array in large.items()}
        else:
            _fill(parcel, large, spare)
            parcel.block_bytes = spare.size
        return parcel

    async def place(self, parcel: Parcel) -> Values:
        """Returns a parcel's values, once its large arrays lie in a loan, if there is room."""
        if arrays := parcel.unplaced:
            parcel.unplaced = {}
            if (block := await self._borrow(parcel.block_bytes, False)) is None:
                return parcel.values | {name: Inline.of(array) for name, array in arrays.items()}
            _fill(parcel, arrays, block)
        if parcel.block_bytes:
            # A turn later, so that the API process first sees to the parcel.
            asyncio.get_running_loop().call_soon(self._spares.order, parcel.block_bytes)
        return parcel.values

    def _locate(self, array: Array, run: int) -> Shared | None:
        """Names the array's place, if it lies in a loan to that run."""
        base = base_of(array)
        is_lent = isinstance(base, _Loan) and base.loans is self and base.run == run
        if not (is_lent and array.flags.c_contiguous):
            return None
        offset = array.ctypes.data - base.address
        return Shared(DATATYPES[array.dtype], array.shape, base.number, offset)


def _fill(parcel: Parcel, arrays: Arrays, block: Array) -> None:
    """Copies a parcel's large arrays into a borrowed block."""
    loan, start = base_of(block), 0
    for name, array in arrays.items():
        np.ndarray(array.shape, array.dtype, block, start)[...] = array
        parcel.values[name] = Shared(DATATYPES[array.dtype], array.shape, loan.number, start)
        start += _aligned(array.nbytes)
    parcel.kept.append(block)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
