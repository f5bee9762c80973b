"""Shifts and masks by constants, as arithmetic on two's complement integers."""

import itertools

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    constant,
    nodes_of,
    required,
    required_constant,
    type_of,
)
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs.constants import fold
from enginesmith.doctor.repairs.element_types import IN_RANGE, widen
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_OPS = ("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
_LARGEST_POWER = 62


def as_arithmetic(model: ir.Model, blamed: Blamed) -> list[Place]:
    """Whatever is blamed: the parser stops at an unsigned constant before it sees the node."""
    if not any(node.op_type in _OPS for node in nodes_of(model)):
        return []
    fold(model, ())
    if places := apply_rules(model, dict.fromkeys(_OPS, _arithmetic), _OPS):
        tidy(model)
        infer(model)
        widen(model)
    return places


def _arithmetic(edit: Editor, node: ir.Node) -> Results:
    """In int64, where a uint64 keeps its bits."""
    operands = [required(node, index) for index in range(len(node.inputs))]
    if node.op_type != "BitShift" and constant(operands[0]) is not None:
        operands.reverse()
    dtype, value = type_of(operands[0]), edit.cast(operands[0], Type.INT64)
    is_left = attribute(node, "direction") == "LEFT"
    if node.op_type == "BitwiseNot":
        ones = np.invert(np.zeros((), dtype.numpy())).astype(np.int64)
        result = edit.op("Sub", edit.const(ones), value)
    else:
        operand = required_constant(operands[1]).astype(np.int64)
        if node.op_type == "BitShift":
            result = _shifted(edit, value, operand, dtype, is_left)
        else:
            result = _masked(edit, value, operand, node.op_type)
    result = edit.op("Cast", result, to=int(dtype))
    if not is_left and (cast := result.producer()):
        cast.metadata_props[IN_RANGE] = "yes"
    return [result]


def _shifted(edit: Editor, value: ir.Value, bits: Array, dtype: Type, is_left: bool) -> ir.Value:
    if ((bits < 0) | (bits >= dtype.bitwidth)).any():
        raise Unsupported("it shifts by the whole width")
    if is_left:
        return edit.op("Mul", value, edit.const(1 << bits))
    result = _floor_shift(edit, value, bits)
    if dtype != Type.UINT64:
        return result
    # A division fills with the top bit, and an unsigned shift with zeros.
    zero, filled = edit.const(0, Type.INT64), edit.const(-2 << (63 - bits))
    return edit.op("Sub", result, edit.op("Where", edit.op("Less", value, zero), filled, zero))


def _floor_shift(edit: Editor, value: ir.Value, bits: Array) -> ir.Value:
    """Div rounds toward zero, so the remainder goes first."""
    first = np.minimum(bits, _LARGEST_POWER)
    power = edit.const(1 << first)
    result = edit.op("Div", edit.op("Sub", value, edit.op("Mod", value, power)), power)
    return _floor_shift(edit, result, bits - first) if (bits > first).any() else result


def _masked(edit: Editor, value: ir.Value, mask: Array, op: str) -> ir.Value:
    both = _and(edit, value, mask)
    if op == "BitwiseAnd":
        return both
    either = edit.op("Add", edit.op("Sub", value, both), edit.const(mask))
    return either if op == "BitwiseOr" else edit.op("Sub", either, both)


def _and(edit: Editor, value: ir.Value, mask: Array) -> ir.Value:
    """The sum of the fields that the mask's runs of ones select."""
    if (is_negative := mask < 0).any():  # x & m is x - (x & ~m).
        rest = _and(edit, value, np.where(is_negative, ~mask, mask))
        return edit.op("Where", edit.const(is_negative), edit.op("Sub", value, rest), rest)
    masks, places = np.unique(mask, return_inverse=True)
    total = None
    for runs in itertools.zip_longest(*(_runs(int(one)) for one in masks), fillvalue=(0, 0)):
        start, length = (
            np.array(part)[places].reshape(mask.shape) for part in zip(*runs, strict=True)
        )
        field = _floor_shift(edit, value, start) if start.any() else value
        field = edit.op("Mod", field, edit.const(1 << length))
        field = edit.op("Mul", field, edit.const(1 << start)) if start.any() else field
        total = field if total is None else edit.op("Add", total, field)
    if total is None:
        raise Unsupported("the mask is empty")
    return total


def _runs(mask: int) -> list[tuple[int, int]]:
    """The first bit and the length of each run of ones, none too long for a power in int64."""
    runs = []
    while mask:
        start = (mask & -mask).bit_length() - 1
        length = min((mask >> start ^ (mask >> start) + 1).bit_length() - 1, _LARGEST_POWER)
        runs.append((start, length))
        mask -= (1 << length) - 1 << start
    return runs or [(0, 0)]


REPAIR = Repair(
    "bits_as_arithmetic",
    as_arithmetic,
    "TensorRT has no bit operations, so {places} became integer arithmetic. Requests and replies "
    "keep the types of the upload.",
    "Write x // 16 for x >> 4, x * 16 for x << 4 and x % 16 for x & 15, in int32 or int64.",
)
