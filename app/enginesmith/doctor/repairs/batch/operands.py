"""Tensors made for the old batch size (class tokens, masks, states) where they meet the batch."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Type, attribute, optional, required
from enginesmith.doctor.repairs.batch.rows import Layout, Rows

_BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "PRelu", "Where"),
    *("And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
# Inputs that must agree on every axis but the one that the node works along.
_ALIGNED = ("Concat", "GatherElements", "ScatterElements")
# For each input that has a batch, its axis.
_BATCH_AXES = {
    "Attention": {0: 0, 1: 0, 2: 0, 3: 0},
    "com.microsoft.Attention": {0: 0, 3: 0, 5: 0},
    "com.microsoft.MultiHeadAttention": {0: 0, 1: 0, 2: 0, 4: 0, 5: 0},
    "com.microsoft.EmbedLayerNormalization": {0: 0, 1: 0, 7: 0, 8: 0},
    "com.microsoft.SkipLayerNormalization": {0: 0, 1: 0},
    "GridSample": {0: 0, 1: 0},
    "LSTM": {0: 1, 4: 0, 5: 1, 6: 1},
    "GRU": {0: 1, 4: 0, 5: 1},
    "RNN": {0: 1, 4: 0, 5: 1},
}


def match_operands(rows: Rows, node: ir.Node, batched: ir.Value) -> None:
    """`batched` is the first input of `node` that has the batch."""
    op, layout = node.op_type, rows.layouts[batched]
    from_end = layout.axis - len(rows.shape(batched))
    if op in _BROADCASTING or (op == "MatMul" and from_end < -2):
        for index in range(len(node.inputs)):
            _broadcast(rows, node, index, from_end, layout.inner)
    elif op == "Gemm" and batched is node.inputs[0]:
        _broadcast(rows, node, 2, -2, layout.inner)
    elif op in _ALIGNED and attribute(node, "axis", 0) not in (layout.axis, from_end):
        for index in range(len(node.inputs)):
            _repeat(rows, node, index, layout)
    elif op == "Einsum":
        _einsum(rows, node, batched)
    elif op in ("Gather", "GatherND") and _reads_new_rows(rows, node):
        axis = attribute(node, "axis", 0) % len(rows.shape(required(node, 0)))
        _repeat(rows, node, 0, Layout(axis, rows.shape(required(node, 0))[axis] // rows.old_size))
    elif op == "Gather":
        _gather(rows, node)
    elif op in ("GatherND", "ScatterND"):
        _indexed(rows, node, batched)
    else:
        for index, axis in _BATCH_AXES.get(f"{node.domain}.{op}".lstrip("."), {}).items():
            _repeat(rows, node, index, Layout(axis))


def match_shaped(rows: Rows, node: ir.Node) -> None:
    """An Expand or a Reshape of the old batch size's rows to a shape that follows the batch."""
    target = required(node, 1)
    if node.op_type == "Reshape":
        if rows.follows_batch(target) and (shape := rows.shape(required(node, 0))):
            _repeat(rows, node, 0, Layout(0, shape[0] // rows.old_size))
        return
    for entry in np.flatnonzero(rows.old[target] != rows.new[target]):
        _broadcast(rows, node, 0, int(entry) - len(rows.old[target]), 1)


def _lacks_batch(rows: Rows, value: ir.Value | None, axis: int) -> bool:
    if value is None or value in rows.layouts:
        return False
    shape = rows.shape(value)
    return -len(shape) <= axis < len(shape) and shape[axis] % rows.old_size == 0


def _repeat(rows: Rows, node: ir.Node, index: int, layout: Layout) -> None:
    if _lacks_batch(rows, optional(node, index), layout.axis):
        node.replace_input_with(index, rows.repeat(required(node, index), layout))


def _broadcast(rows: Rows, node: ir.Node, index: int, from_end: int, inner: int) -> None:
    if not _lacks_batch(rows, optional(node, index), from_end):
        return
    value = required(node, index)
    size, axis = rows.shape(value)[from_end], len(rows.shape(value)) + from_end
    if size == rows.old_size:
        node.replace_input_with(index, rows.first_row(value, axis))
    elif size > 1:
        _repeat(rows, node, index, Layout(axis, inner))


def _einsum(rows: Rows, node: ir.Node, batched: ir.Value) -> None:
    terms = attribute(node, "equation").replace(" ", "").split("->")[0].split(",")
    if not any("." in term for term in terms):
        layout = rows.layouts[batched]
        letter = terms[node.inputs.index(batched)][layout.axis]
        for index, term in enumerate(terms):
            if letter in term:
                _repeat(rows, node, index, Layout(term.index(letter), layout.inner))


def _reads_new_rows(rows: Rows, node: ir.Node) -> bool:
    """Whether indices that count the rows reach past a table made for the old batch size."""
    data, indices = required(node, 0), rows.new[required(node, 1)]
    if node.op_type == "GatherND":
        indices = indices[..., 0]
    size = rows.shape(data)[attribute(node, "axis", 0)]
    last = indices.max(initial=0)
    return data not in rows.layouts and (last + 1) * rows.old_size == size * rows.new_size


def _gather(rows: Rows, node: ir.Node) -> None:
    """`x[arange(batch), i]`, exported as a Gather from x with its leading axes merged."""
    data, edit = required(node, 0), rows.editor
    layout = rows.layouts.get(data)
    if layout is None or attribute(node, "axis", 0) % len(rows.shape(data)) != layout.axis:
        return
    if rows.shape(data)[layout.axis] != rows.old_size * layout.inner:
        return
    if (found := _row_indices(rows, node, least_rank=1)) is not None:
        indices, numbers = found
        per_row = edit.op("Div", edit.size(data, layout.axis), rows.batch)
        within = edit.op("Mod", indices, per_row)
        node.replace_input_with(1, edit.op("Add", within, edit.op("Mul", numbers, per_row)))


def _indexed(rows: Rows, node: ir.Node, batched: ir.Value) -> None:
    data, edit = required(node, 0), rows.editor
    depth = rows.shape(required(node, 1))[-1]
    layout = rows.layouts[batched]
    from_end = layout.axis - len(rows.shape(batched))
    if attribute(node, "batch_dims", 0):
        for index in (0, 1):
            _repeat(rows, node, index, Layout(0))
    elif batched is not node.inputs[1] and -from_end <= len(rows.shape(data)) - depth:
        # The batch lies within the slices that are read or written.
        for index in range(0, len(node.inputs), 2):
            axis = len(rows.shape(required(node, index))) + from_end
            _repeat(rows, node, index, Layout(axis, layout.inner))
    elif batched is data or node.op_type == "ScatterND":
        axis = layout.axis if batched is data else 0
        if rows.shape(data)[axis] != rows.old_size:
            return
        _repeat(rows, node, 0, Layout(axis))
        if (found := _row_indices(rows, node, least_rank=2)) is not None:
            chosen = np.arange(depth) == axis
            others = edit.op("Mul", found[0], edit.const(~chosen, Type.INT64))
            numbers = edit.op("Mul", found[1], edit.const(chosen, Type.INT64))
            node.replace_input_with(1, edit.op("Add", others, numbers))
            _repeat(rows, node, 2, Layout(0))


def _row_indices(rows: Rows, node: ir.Node, least_rank: int) -> tuple[ir.Value, ir.Value] | None:
    """The indices of `node` and the row numbers, shaped to broadcast, if each row has its own."""
    indices, edit = required(node, 1), rows.editor
    shape = rows.shape(indices)
    if len(shape) < least_rank or shape[0] != rows.old_size:
        return None
    if indices not in rows.layouts:
        indices = rows.first_row(indices, 0)
    elif _counts_rows(rows, node):
        return None
    numbers = edit.reshape(edit.count_to(rows.batch), -1, *[1] * (len(shape) - 1))
    return edit.op("Cast", indices, to=int(Type.INT64)), numbers


def _counts_rows(rows: Rows, node: ir.Node) -> bool:
    """Whether the indices already reach the last row of the new batch."""
    layout = rows.layouts.get(node.inputs[0], Layout(0))
    indices = rows.new[required(node, 1)]
    if node.op_type != "Gather":
        indices = indices[..., layout.axis]
    return bool(indices.max(initial=0) // layout.inner == rows.new_size - 1)
