"""RoiAlign with a fixed number of samples per bin: four lookups per sample, and a pooling."""

import itertools

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Type, Unsupported, attribute, required, type_of
from enginesmith.doctor.repairs.repair import Results


def roi_align(edit: Editor, node: ir.Node) -> Results:
    """Not by GridSample, which needs opset 16, and a copy of the picture for each box."""
    features, ratio = required(node, 0), attribute(node, "sampling_ratio", 0)
    if ratio <= 0:
        raise Unsupported("its number of samples depends on each box's size")
    scale = edit.const(attribute(node, "spatial_scale", 1.0), Type.FLOAT)
    boxes = edit.op("Mul", edit.cast(required(node, 1), Type.FLOAT), scale)
    height, width = edit.size(features, 2), edit.size(features, 3)
    rows = _neighbours(edit, node, boxes, 1, height, attribute(node, "output_height", 1) * ratio)
    columns = _neighbours(edit, node, boxes, 0, width, attribute(node, "output_width", 1) * ratio)

    pixels = edit.op("Flatten", edit.op("Transpose", features, perm=[0, 2, 3, 1]), axis=3)
    top = edit.op("Mul", edit.along("Unsqueeze", required(node, 2), [1]), height)
    is_mean = attribute(node, "mode", "avg") == "avg"
    corners = []
    for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
        start = edit.op("Mul", edit.op("Add", top, row), width)
        values = edit.op("Gather", pixels, _outer(edit, "Add", start, column))
        weights = edit.along("Unsqueeze", _outer(edit, "Mul", row_weight, column_weight), [3])
        corners.append(edit.op("Mul", edit.cast(values, Type.FLOAT), weights))
    samples = edit.op(
        "Transpose", edit.op("Sum" if is_mean else "Max", *corners), perm=[0, 3, 1, 2]
    )
    bins = [ratio, ratio]
    pooled = edit.op(
        "AveragePool" if is_mean else "MaxPool", samples, kernel_shape=bins, strides=bins
    )
    return [edit.cast(pooled, type_of(features))]


def _neighbours(
    edit: Editor, node: ir.Node, boxes: ir.Value, side: int, size: ir.Value, count: int
) -> list[tuple[ir.Value, ir.Value]]:
    """Along one axis, the pixels on both sides of each sample and their weights: [boxes, count]."""
    zero, half, one, before = (edit.const(number, Type.FLOAT) for number in (0, 0.5, 1, -1))
    start = edit.slice(boxes, 1, side, side + 1)
    extent = edit.op("Sub", edit.slice(boxes, 1, side + 2, side + 3), start)
    default = "half_pixel" if edit.opset >= 16 else "output_half_pixel"
    if attribute(node, "coordinate_transformation_mode", default) == "half_pixel":
        start = edit.op("Sub", start, half)
    else:
        extent = edit.op("Max", extent, one)
    shares = edit.const((np.arange(count) + 0.5) / count, Type.FLOAT)
    at = edit.op("Add", start, edit.op("Mul", extent, shares))

    # Up to a pixel outside, a sample is taken at the edge. Further out it is 0.
    size = edit.cast(size, Type.FLOAT)
    is_outside = edit.op("Or", edit.op("Less", at, before), edit.op("Greater", at, size))
    last = edit.op("Sub", size, one)
    at = edit.op("Min", edit.op("Max", at, zero), last)
    low = edit.op("Floor", at)
    high, past = edit.op("Min", edit.op("Add", low, one), last), edit.op("Sub", at, low)
    return [
        (edit.cast(pixel, Type.INT64), edit.op("Where", is_outside, zero, weight))
        for pixel, weight in ((low, edit.op("Sub", one, past)), (high, past))
    ]


def _outer(edit: Editor, op: str, rows: ir.Value, columns: ir.Value) -> ir.Value:
    return edit.op(op, edit.along("Unsqueeze", rows, [2]), edit.along("Unsqueeze", columns, [1]))
