"""Nodes that were given the batch size as a number: Reshape and its relatives."""

import math
from collections.abc import Callable
from contextlib import suppress

import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    END,
    Unsupported,
    attribute,
    constant,
    label,
    optional,
    required,
)
from enginesmith.doctor.repairs.batch.rows import Rows


def _reshape(rows: Rows, node: ir.Node) -> None:
    data, target, output = required(node, 0), required(node, 1), node.outputs[0]
    if rows.follows_batch(target):
        return
    axis = _reshaped_axis(rows, node)
    expected = list(rows.shape(output))
    expected[axis] = expected[axis] // rows.old_size * rows.new_size
    with suppress(Unsupported):
        if list(rows.new[output].shape) == expected:
            return  # A 0 or a -1 stands in the right place.
        del rows.new.known[output]

    stored = constant(target)
    if stored is None or stored[axis] != -1:
        same = rows.layouts[data].axis == axis and rows.shape(data)[axis] == rows.old[target][axis]
        if stored is not None and same and 0 not in stored:
            sizes = stored.tolist()
            sizes[axis] = 0
            node.attributes.pop("allowzero", None)
            node.replace_input_with(1, rows.editor.ints(*sizes))
        else:
            rows.scale_entry(node, 1, axis)


def _reshaped_axis(rows: Rows, node: ir.Node) -> int:
    """A batch of one fits on either side of a boundary between axes, so habits must decide."""
    data, shape = required(node, 0), rows.shape(node.outputs[0])
    stride = rows.stride(data)
    fitting = [
        axis
        for axis in range(len(shape))
        if all(shape)
        and stride % math.prod(shape[axis + 1 :]) == 0
        and math.prod(shape[axis:]) % (stride * rows.old_size) == 0
    ]
    if not fitting:
        raise Unsupported(f"'{label(node)}' (Reshape) cuts across the rows of the batch")
    if whole := [axis for axis in fitting if shape[axis] == rows.old_size]:
        return rows.layouts[data].axis if rows.layouts[data].axis in whole else whole[0]
    # Batch merges with the heads that follow it, but never with the features on the last axis.
    return max((axis for axis in fitting if axis < len(shape) - 1), default=fitting[0])


def _expand(rows: Rows, node: ir.Node) -> None:
    data, target = required(node, 0), required(node, 1)
    sizes = rows.old[target]
    entry = rows.layouts[data].axis + len(sizes) - len(rows.shape(data))
    if entry >= 0 and sizes[entry] != 1 and not rows.follows_batch(target):
        rows.scale_entry(node, 1, entry)


def _resize(rows: Rows, node: ir.Node) -> None:
    data, sizes = required(node, 0), optional(node, 3)
    rank = len(rows.shape(data))
    axes = [axis % rank for axis in attribute(node, "axes", range(rank))]
    axis = rows.layouts[data].axis
    if sizes and rows.old[sizes].size and axis in axes and not rows.follows_batch(sizes):
        rows.scale_entry(node, 3, axes.index(axis))


def _slice(rows: Rows, node: ir.Node) -> None:
    data, output = required(node, 0), node.outputs[0]
    shape, axis = rows.shape(data), rows.layouts[data].axis
    if len(node.inputs) == 1 or rows.shape(output)[axis] != shape[axis]:
        return
    ends, given = required(node, 2), optional(node, 3)
    axes = (rows.old[given] % len(shape)).tolist() if given else range(len(rows.old[ends]))
    if axis not in axes or rows.follows_batch(ends):
        return
    entry = axes.index(axis)
    stored = constant(ends)
    if stored is not None and stored[entry] == shape[axis]:
        opened = stored.copy()
        opened[entry] = END if stored.itemsize == 8 else 2**31 - 1
        node.replace_input_with(2, rows.editor.const(opened))
    elif rows.old[ends][entry] == shape[axis]:
        rows.scale_entry(node, 2, entry)


def _squeeze(rows: Rows, node: ir.Node) -> None:
    """With no axes it would drop the batch as well, whenever that is 1."""
    data = required(node, 0)
    shape = rows.shape(data)
    if optional(node, 1) or attribute(node, "axes") or shape[rows.layouts[data].axis] == 1:
        return
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    if not axes:
        node.op_type = "Identity"
    elif rows.editor.opset < 13:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes)
    else:
        node.resize_inputs(2)
        node.replace_input_with(1, rows.editor.ints(*axes))


def _flatten(rows: Rows, node: ir.Node) -> None:
    """One row flattened whole is the same as that row flattened behind its batch axis."""
    data = required(node, 0)
    if attribute(node, "axis") == 0 and rows.layouts[data].axis == 0 and rows.shape(data)[0] == 1:
        node.attributes["axis"] = ir.AttrInt64("axis", 1)


# Each is called when the node's first input is batched.
RULES: dict[str, Callable[[Rows, ir.Node], None]] = {
    "Reshape": _reshape,
    "Expand": _expand,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Flatten": _flatten,
}
