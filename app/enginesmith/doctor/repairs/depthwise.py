"""Writes a depthwise convolution along a row as a sum of shifted copies."""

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
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_WIDTH = 3


def unroll(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, {"Conv": _as_shifted_sum}, blamed)


def _as_shifted_sum(edit: Editor, node: ir.Node) -> Results:
    data, weights, bias = required(node, 0), required(node, 1), optional(node, 2)
    shape = tuple(weights.shape or ())
    if not is_row_kernel(shape, attribute(node, "group", 1)):
        raise Unsupported("it is no depthwise convolution along a row")
    is_dense = set(attribute(node, "strides", [1])) == {1}
    if edit.opset < 11 or not is_dense or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        raise Unsupported("it has strides, or its padding cannot be written out")
    top, left, bottom, right = attribute(node, "pads", [0] * 4)
    padded = edit.op("Pad", data, edit.ints(0, 0, top, left, 0, 0, bottom, right))
    taps, step = size_of(weights, _WIDTH), attribute(node, "dilations", [1])[-1]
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


REPAIR = Repair(
    "depthwise_unrolled",
    unroll,
    "TensorRT-RTX can give wrong answers where a depthwise convolution along a row leads to a "
    "Transpose. So each of {places} is now a sum of shifted copies.",
    "Nothing is needed.",
)
