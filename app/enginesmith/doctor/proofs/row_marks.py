"""Defines marks, which say what each element of a tensor can depend on.

The low byte of a mark is the union of the codes of some rows of the batch. Two further bits stand
for a size that the server chooses: that of the batch, or a padded length. An array of marks
broadcasts against the tensor that it describes.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.evaluation import Data

# An array, or a list of them for a sequence.
Marks = Any

Mark = np.uint16
UNMARKED = np.zeros((), Mark)
ROWS = 0xFF
# The element is a polynomial of the size, or of a row's place in the batch.
SIZE = 0x100
# It is some other function of them, so a few sizes do not show what it does at the others.
IRREGULAR = 0x200
ANY_SIZE = SIZE | IRREGULAR
# Every code has four bits, so none holds another, and one byte tells 70 rows apart.
_CODE_BITS = 4
ROW_CODES = np.array([code for code in range(256) if code.bit_count() == _CODE_BITS], Mark)


class Unknown(Exception):
    """Any element of the results, and their shapes too, may depend on any of the inputs."""


@dataclass(frozen=True)
class Site:
    """A node with its values. The marks of each input have that input's rank."""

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
        """Raises Unknown if any other input is marked."""
        if any(union(marks) for index, marks in enumerate(self.marks) if index not in indices):
            raise Unknown


def union(marks: Marks) -> int:
    """Joins all marks of a tensor, or of a list of tensors and sequences, into one."""
    if isinstance(marks, list):
        return functools.reduce(operator.or_, map(union, marks), 0)
    return int(np.bitwise_or.reduce(marks, None))


def each(change: Callable[[Array], Array], marks: Marks) -> Marks:
    """Applies `change` to a tensor's marks, or to those of each tensor in a sequence."""
    if isinstance(marks, list):
        return [each(change, part) for part in marks]
    return change(np.asarray(marks, Mark))


def with_bits(marks: Marks, bits: int) -> Marks:
    return each(lambda part: part | Mark(bits), marks)


def is_mixed(marks: Array) -> Array:
    """Tells where more than one row is marked."""
    return np.asarray(np.bitwise_count(marks & ROWS) > _CODE_BITS)


def either(marks: Iterable[Marks]) -> Array:
    return np.asarray(functools.reduce(np.bitwise_or, marks, UNMARKED))


def along(marks: Array, axes: Iterable[int]) -> Array:
    """Gives each element the marks of all that differ from it only on `axes`."""
    axes = tuple({axis % marks.ndim for axis in axes})
    return np.asarray(np.bitwise_or.reduce(marks, axes, keepdims=True))


def laid(vector: Array, axis: int, rank: int) -> Array:
    """Reshapes a vector so that it lies along one axis of a tensor of that rank."""
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])


def is_constant_along(array: Array, axis: int) -> bool:
    return not array.size or bool((array.take([0], axis) == array).all())
