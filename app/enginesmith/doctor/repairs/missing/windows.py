"""Operators on sliding windows, as lookups."""

import math

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    is_used,
    optional,
    required,
    required_constant,
    type_of,
)
from enginesmith.doctor.repairs.repair import Results

_LARGEST_TABLE = 2**24
_NOWHERE = 2**31 - 1


def col2im(edit: Editor, node: ir.Node) -> Results:
    """One axis at a time, each pixel sums the entries of the blocks that cover it."""
    data = required(node, 0)
    image, block = (required_constant(optional(node, index)).tolist() for index in (1, 2))
    count = len(image)
    pads = attribute(node, "pads", [0] * 2 * count)
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    axes = zip(image, block, pads[:count], pads[count:], strides, dilations, strict=True)
    blocks, tables = zip(*(_covering(*axis) for axis in axes), strict=True)

    # Each axis of the image gets its place in the block and its block, side by side.
    order = [0, 1, *(2 + axis + part for axis in range(count) for part in (0, count))]
    result = edit.op("Transpose", edit.reshape(data, 0, -1, *block, *blocks), perm=order)
    result = edit.reshape(result, 0, 0, *np.multiply(block, blocks))
    zero = edit.const(0, type_of(data))
    for axis, table in enumerate(tables):
        entries = edit.op("Gather", result, edit.const(table.clip(0), Type.INT64), axis=2 + axis)
        covers = edit.const((table >= 0).reshape(*table.shape, *[1] * (count - 1 - axis)))
        entries = edit.op("Where", covers, entries, zero)
        result = edit.along("ReduceSum", entries, [3 + axis], keepdims=0)
    return [result]


def _covering(
    size: int, block: int, before: int, after: int, stride: int, dilation: int
) -> tuple[int, Array]:
    """The number of blocks, and for each pixel the entries that fall on it, filled up with -1."""
    if size * block > _LARGEST_TABLE:
        raise Unsupported("the image is too large")
    blocks = (size + before + after - dilation * (block - 1) - 1) // stride + 1
    which, rest = np.divmod(np.arange(size)[:, None] + before - np.arange(block) * dilation, stride)
    covers = (rest == 0) & (which >= 0) & (which < blocks)
    table = np.sort(np.where(covers, np.arange(block) * blocks + which, -1))
    return blocks, table[:, -max(covers.sum(1).max(), 1) :]


def max_pool_with_indices(edit: Editor, node: ir.Node) -> Results:
    """The index is the first place in the window that is not below the window's maximum."""
    if len(node.outputs) < 2 or math.prod(attribute(node, "dilations", ())) > 1:
        raise Unsupported("it has no indices, or its windows have gaps")
    data = required(node, 0)
    attributes = {name: one for name, one in node.attributes.items() if name != "storage_order"}
    pooled = edit.op("MaxPool", data, **attributes)
    pooled.shape = node.outputs[0].shape
    if not is_used(node.outputs[1]):
        return [pooled]
    count = len(attribute(node, "kernel_shape"))
    if count > 1 and attribute(node, "storage_order"):
        raise Unsupported("its indices run down the columns")

    # Each axis becomes two: the window, and the place within it.
    inner = [3 + 2 * axis for axis in range(count)]
    windows, places, area = data, edit.ints(0), edit.ints(1)
    for axis in reversed(range(count)):
        pixels = _pixels(edit, node, pooled, axis)
        windows = edit.op("Gather", windows, pixels, axis=2 + axis)
        pixels = edit.reshape(pixels, 0, 0, *[1, 1] * (count - 1 - axis))
        places = edit.op("Add", places, edit.op("Mul", pixels, area))
        area = edit.op("Mul", area, edit.size(data, 2 + axis))
    is_below = edit.op("Less", windows, edit.along("Unsqueeze", pooled, inner))
    places = edit.op("Where", is_below, edit.ints(_NOWHERE), places)
    first = edit.along("ReduceMin", places, inner, keepdims=0)

    # Indices count through the whole batch.
    row = edit.op("Mul", edit.reshape(edit.positions(data, 0), -1, 1), edit.size(data, 1))
    plane = edit.reshape(edit.op("Add", row, edit.positions(data, 1)), 0, 0, *[1] * count)
    return [pooled, edit.op("Add", first, edit.op("Mul", plane, area))]


def max_unpool(edit: Editor, node: ir.Node) -> Results:
    """Its indices count through the whole result, so it is a scatter into a flat one."""
    data, shape = required(node, 0), optional(node, 2)
    if shape is None:
        kernel = attribute(node, "kernel_shape")
        strides = attribute(node, "strides", [1] * len(kernel))
        pads = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1)).sum(0)
        shape = edit.op("Mul", edit.op("Shape", data), edit.ints(1, 1, *strides))
        shape = edit.op("Add", shape, edit.ints(0, 0, *np.subtract(kernel, strides) - pads))
    zeros = edit.reshape(edit.op("Expand", edit.const(0, type_of(data)), shape), -1)
    scatter = "ScatterElements" if edit.opset >= 11 else "Scatter"
    flat = edit.op(scatter, zeros, edit.reshape(required(node, 1), -1), edit.reshape(data, -1))
    return [edit.op("Reshape", flat, shape)]


def _pixels(edit: Editor, node: ir.Node, pooled: ir.Value, axis: int) -> ir.Value:
    """[windows, kernel]. A place in the padding repeats the nearest pixel."""
    kernel = attribute(node, "kernel_shape")
    stride = attribute(node, "strides", [1] * len(kernel))[axis]
    zero, last = edit.ints(0), edit.op("Sub", edit.size(required(node, 0), 2 + axis), edit.ints(1))
    before = edit.ints(attribute(node, "pads", [0] * len(kernel))[axis])
    if (mode := attribute(node, "auto_pad", "")).startswith("SAME"):
        reach = edit.op("Mul", edit.size(pooled, 2 + axis), edit.ints(stride))
        spare = edit.ints(kernel[axis] - stride - 1 + (mode == "SAME_LOWER"))
        before = edit.op("Div", edit.op("Add", edit.op("Sub", reach, last), spare), edit.ints(2))
        before = edit.op("Where", edit.op("Less", before, zero), zero, before)
    starts = edit.op(
        "Sub", edit.op("Mul", edit.positions(pooled, 2 + axis), edit.ints(stride)), before
    )
    pixels = edit.op("Add", edit.reshape(starts, -1, 1), edit.ints(*range(kernel[axis])))
    pixels = edit.op("Where", edit.op("Less", pixels, zero), zero, pixels)
    return edit.op("Where", edit.op("Less", last, pixels), last, pixels)
