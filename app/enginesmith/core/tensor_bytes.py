"""Arrays as bytes. Each string is UTF-8 after its length, as in the Open Inference Protocol."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from enginesmith.core.tensors import DATATYPES, DTYPES, Array, Shape

_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class StoredTensor:
    datatype: str
    shape: Shape
    data: bytes

    @classmethod
    def of(cls, array: Array) -> "StoredTensor":
        return cls(DATATYPES[array.dtype], array.shape, to_bytes(array))

    def array(self) -> Array:
        return from_bytes(self.shape, DTYPES[self.datatype], self.data)


def to_bytes(array: Array) -> bytes:
    return pack_strings(array.flat) if array.dtype.hasobject else array.tobytes()


def from_bytes(shape: Shape, dtype: np.dtype[Any], data: bytes | bytearray) -> Array:
    """Raises ValueError for strings that do not fill `data` exactly, or are not UTF-8."""
    if not dtype.hasobject:
        return np.ndarray(shape, dtype, data)
    strings = [one.decode() for one in unpack_strings(math.prod(shape), data)]
    return np.array(strings, object).reshape(shape)


def unpack_strings(count: int, data: bytes | bytearray) -> list[bytes | bytearray]:
    strings: list[bytes | bytearray] = []
    end = 0
    for _ in range(count):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise ValueError(f"its {len(data)} bytes end within string {len(strings)}")
        strings.append(data[start:end])
    if end < len(data):
        raise ValueError(f"{len(data) - end} bytes are left after its {len(strings)} strings")
    return strings


def pack_strings(strings: Iterable[str]) -> bytes:
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, strings))
