"""Writes a depthwise convolution along a row as a sum of shifted copies.

With free sizes, TensorRT-RTX 1.4 is far off where one leads to a Transpose, as in PP-OCRv6's
recognizer. No later release is known to be right there.
"""

from functools import partial, reduce

import onnx_ir as ir

from enginesmith.doctor.diagnosis.pitfalls import is_row_kernel
from enginesmith.doctor.graph.editing import (
    END,
    Editor,
    Unsupported,
    attribute,
    optional,
    required,
    size_of,
)
from enginesmith.doctor.graph.operators import ELEMENTWISE, RESHAPES
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_WIDTH = 3
# What a compiler may fuse with the convolution before it.
_EPILOGUE = ELEMENTWISE | RESHAPES | {"BatchNormalization", "PRelu"}


def unroll(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, {"Conv": _as_shifted_sum}, blamed)


def _as_shifted_sum(edit: Editor, node: ir.Node) -> Results:
    data, weights, bias = required(node, 0), required(node, 1), optional(node, 2)
    shape = tuple(weights.shape or ())
    if not is_row_kernel(shape, attribute(node, "group", 1)):
        raise Unsupported("it is no depthwise convolution along a row")
    if set(attribute(node, "strides", [1])) != {1} or not _leads_to_transpose(node):
        raise Unsupported("TensorRT is not known to get it wrong")
    taps, step = size_of(weights, _WIDTH), attribute(node, "dilations", [1])[-1]
    padded = _padded(edit, node, data, (taps - 1) * step)
    by_channel = edit.reshape(weights, 1, -1, 1, taps)
    terms = [
        edit.op(
            "Mul",
            edit.slice(padded, _WIDTH, tap * step, (tap + 1 - taps) * step or END),
            edit.slice(by_channel, _WIDTH, tap, tap + 1),
        )
        for tap in range(taps)
    ]
    if bias is not None:
        terms.append(edit.reshape(bias, 1, -1, 1, 1))
    return [reduce(partial(edit.op, "Add"), terms)]


def _leads_to_transpose(node: ir.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        users = set(pending.pop().successors()) - seen
        seen |= users
        pending += (user for user in users if user.op_type in _EPILOGUE)
    return any(one.op_type == "Transpose" for one in seen)


def _padded(edit: Editor, node: ir.Node, data: ir.Value, reach: int) -> ir.Value:
    """Pads the input as the convolution would, whose kernel spans `reach` further places."""
    fewer, more = reach // 2, reach - reach // 2
    automatic = {"SAME_UPPER": (0, fewer, 0, more), "SAME_LOWER": (0, more, 0, fewer)}
    stated = attribute(node, "pads", [0] * 4)
    top, left, bottom, right = automatic.get(attribute(node, "auto_pad"), stated)
    pads = [0, 0, top, left, 0, 0, bottom, right]
    if edit.opset < 11:
        return edit.op("Pad", data, pads=pads)
    return edit.op("Pad", data, edit.ints(*pads))


REPAIR = Repair(
    "depthwise_unrolled",
    unroll,
    "TensorRT-RTX can give wrong answers where a depthwise convolution along a row leads to a "
    "Transpose, so a sum of shifted copies now stands for {places}.",
    "To keep the convolution clear of that fault, give the model fixed sizes.",
)
