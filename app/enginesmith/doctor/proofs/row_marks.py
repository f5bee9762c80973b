"""Which rows of the batch each element of a tensor can depend on.

Marks are an array of bytes: the union of those rows' codes. They broadcast against the tensor
that they describe.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.evaluation import Data

# An array, or a list of them for a sequence.
Marks = Any

UNMARKED = np.zeros((), np.uint8)
# Every code has four bits, so none holds another, and one byte tells 70 rows apart.
_CODE_BITS = 4
ROW_CODES = np.array([code for code in range(256) if code.bit_count() == _CODE_BITS], np.uint8)


class Unknown(Exception):
    """Any element of the results, and their shapes too, may depend on any of the inputs."""


@dataclass(frozen=True)
class Site:
    """A node with its values. The marks of each input have its rank."""

    model: ir.Model
    node: ir.Node
    inputs: list[Data]
    marks: list[Marks]
    outputs: list[Data]
    # The lowest and highest values that an integer input can hold, where they are known.
    span: Callable[[int], tuple[Array, Array] | None]

    def given(self, index: int) -> Data:
        return self.inputs[index] if index < len(self.inputs) else None

    def only(self, *indices: int) -> None:
        if any(union(marks) for index, marks in enumerate(self.marks) if index not in indices):
            raise Unknown


def union(marks: Marks) -> int:
    parts = marks if isinstance(marks, list) else [marks]
    return int(np.bitwise_or.reduce([np.bitwise_or.reduce(part, None) for part in parts] or [0]))


def is_mixed(marks: Array) -> Array:
    """Where more than one row is marked."""
    return np.asarray(np.bitwise_count(marks) > _CODE_BITS)


def either(marks: Iterable[Marks]) -> Array:
    return np.asarray(functools.reduce(np.bitwise_or, marks, UNMARKED))


def along(marks: Array, axes: Iterable[int]) -> Array:
    """Each element gets the marks of all that differ from it only on `axes`."""
    axes = tuple({axis % marks.ndim for axis in axes})
    return np.asarray(np.bitwise_or.reduce(marks, axes, keepdims=True))
