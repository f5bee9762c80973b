"""Resize with antialiasing. It is linear along each axis, so at fixed sizes it is a matrix."""

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    constant,
    optional,
    rank_of,
    required,
    size_of,
    type_of,
)
from enginesmith.doctor.graph.evaluation import run_node
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_LONGEST = 8192


def as_matmul(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, {"Resize": _matrices}, blamed)


def _matrices(edit: Editor, node: ir.Node) -> Results:
    """Only the last two axes may change, as in an image or a signal."""
    data, dtype = required(node, 0), type_of(required(node, 0))
    if not attribute(node, "antialias") or not dtype.is_floating_point():
        raise Unsupported("it does not antialias floats")
    rank = rank_of(data)
    axes = [axis % rank - rank for axis in attribute(node, "axes", range(rank))]
    scales = constant(optional(node, 2))
    result = data
    for axis in (-1, -2):
        if axis not in axes:
            continue
        length = size_of(data, axis)
        if scales is not None and scales.size:
            target = np.array([1, 1, 1, scales[axes.index(axis)]], np.float32)
        else:
            target = np.array([1, 1, length, _new_length(node, axis, axes.index(axis))], np.int64)
        weights = _weights(edit, node, length, target)
        if axis == -1:
            result = edit.op("MatMul", result, edit.const(weights, dtype))
        else:
            result = edit.op("MatMul", edit.const(weights.T, dtype), result)
    return [result]


def _new_length(node: ir.Node, axis: int, entry: int) -> int:
    """Exporters join the input's batch and channels to stored sizes."""
    joined = required(node, 3).producer()
    if node.outputs[0].shape is not None and isinstance(node.outputs[0].shape[axis], int):
        return size_of(node.outputs[0], axis)
    tail = constant(joined.inputs[-1]) if joined and joined.op_type == "Concat" else None
    if tail is None or len(tail) < -axis or attribute(node, "axes"):
        raise Unsupported(f"size {entry} is not fixed")
    return int(tail[axis])


def _weights(edit: Editor, node: ir.Node, length: int, target: Array) -> Array:
    """What the Resize makes of an identity matrix."""
    if length > _LONGEST:
        raise Unsupported("the axis is too long")
    inputs = [
        ir.val("x"),
        None,
        *([None] if target.dtype == Type.INT64.numpy() else []),
        ir.val("t"),
    ]
    options = {
        k: v for k, v in node.attributes.items() if k not in ("axes", "keep_aspect_ratio_policy")
    }
    probe = ir.node("Resize", inputs, options, outputs=[ir.val("y")])
    identity = np.eye(length, dtype=np.float32)[None, None]
    weights: Array = run_node(edit.model, probe, [identity, target])[probe.outputs[0]][0, 0]
    return weights


REPAIR = Repair(
    "resize_as_matmul",
    as_matmul,
    "TensorRT has no antialiasing, so {places} became products with the filter's weights.",
    "Resize before the model, or export with antialias=False.",
)
