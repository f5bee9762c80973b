"""Rewrites `y[mask] = values`, which is exported with NonZero though no result changes size."""

import numpy as np
import onnx_ir as ir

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
)
from enginesmith.doctor.graph.evaluation import Evaluation
from enginesmith.doctor.graph.operators import ELEMENTWISE
from enginesmith.doctor.repairs.masks.every_place import at_every_place
from enginesmith.doctor.repairs.masks.lists import is_same, searches
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules
from enginesmith.doctor.repairs.scatter import COMBINERS


def as_where(model: ir.Model, blamed: Blamed) -> list[Place]:
    ops = {"ScatterND"} if "NonZero" in blamed else blamed
    return apply_rules(model, {"ScatterND": _assignment}, ops)


def _assignment(edit: Editor, node: ir.Node) -> Results:
    try:
        return _where(edit, node)
    except Unsupported:
        return at_every_place(edit, node)


def _where(edit: Editor, node: ir.Node) -> Results:
    data = required(node, 0)
    mask = _mask_of(edit, required(node, 1))
    values = _values(edit, required(node, 2), mask, rank_of(data))
    if op := COMBINERS.get(attribute(node, "reduction")):
        values = edit.op(op, data, values)
    condition = edit.cast(mask, Type.BOOL)
    if trailing := range(rank_of(mask), rank_of(data)):
        condition = edit.along("Unsqueeze", condition, trailing)
    return [edit.op("Where", condition, values, data)]


def _values(edit: Editor, updates: ir.Value, mask: ir.Value, rank: int) -> ir.Value:
    """Makes a tensor that holds each update at the place where it goes, and anything elsewhere."""
    flat = _input_of(updates, "Slice")
    if flat is not updates:
        _require_prefix(updates)
        if not searches(flat):  # masked_scatter
            return _in_order(edit, flat, mask)
    rows = _input_of(flat, "Reshape")
    values, written = _input_of(rows, "Expand"), _as_written(mask)
    if searches(values):
        return _everywhere(edit, values, written, rank - rank_of(written))
    if values is rows:
        return _in_order(edit, updates, mask)
    return (
        values if rank_of(values) <= rank - rank_of(written) else _in_order(edit, values, written)
    )


def _require_prefix(value: ir.Value) -> None:
    node = value.producer()
    assert node is not None
    for index, plain in ((1, 0), (3, 0), (4, 1)):  # Starts, axes and steps.
        if (given := optional(node, index)) and not np.array_equal(constant(given), [plain]):  # type: ignore[arg-type]
            raise Unsupported("the updates are not the first of their source")


def _everywhere(edit: Editor, value: ir.Value, mask: ir.Value, trailing: int) -> ir.Value:
    """Rewrites `f(b[mask])` as `f(b)`, where `f` treats each of the picked rows by itself."""
    node = value.producer()
    if not searches(value):
        if rank_of(value) > trailing and size_of(value, 0) != 1:
            raise Unsupported("an operand has a row for each update")
        return value
    assert node is not None
    is_lookup = node.op_type == "GatherND" or (node.op_type == "Gather" and rank_of(mask) == 1)
    if is_lookup and not attribute(node, "axis") and not attribute(node, "batch_dims"):
        picked = _as_written(_mask_of(edit, required(node, 1)))
        if is_same(picked, mask) and not searches(required(node, 0)):
            return required(node, 0)
    if node.op_type == "MatMul" and trailing and not searches(required(node, 1)):
        rows = _everywhere(edit, required(node, 0), mask, trailing)
        return edit.op("MatMul", rows, required(node, 1))
    if node.op_type not in ELEMENTWISE:
        raise Unsupported("the updates are not computed place by place")
    inputs = [one and _everywhere(edit, one, mask, trailing) for one in node.inputs]
    return edit.op(node.op_type, *inputs, **node.attributes)


def _in_order(edit: Editor, rows: ir.Value, mask: ir.Value) -> ir.Value:
    """Spreads the rows, so that the nth place that the mask selects gets the nth row."""
    zero = edit.const(0, Type.INT64)
    selected = edit.reshape(edit.cast(edit.cast(mask, Type.BOOL), Type.INT64), -1)
    counts = edit.op("CumSum", selected, zero, exclusive=1)
    # A row is added for the places past the last one, and for a source that is empty.
    length = edit.size(rows, 0)
    spare = edit.along("ReduceSum", edit.slice(rows, 0, 0, 1), [0], keepdims=1)
    index = edit.op("Where", edit.op("Less", counts, length), counts, length)
    index = edit.op("Reshape", index, edit.op("Shape", mask))
    return edit.op("Gather", edit.op("Concat", rows, spare, axis=0), index)


def _mask_of(edit: Editor, indices: ir.Value) -> ir.Value:
    """Finds the mask whose places `indices` lists, however the graph rearranges them."""
    found = searches(indices)
    if len(found) != 1:
        raise Unsupported("the indices do not come from one mask")
    [search] = found
    mask = required(search, 0)
    places = np.arange(rank_of(mask) * 11, dtype=np.int64).reshape(-1, 11)
    listed = Evaluation(edit.model, {search.outputs[0]: places})[indices]
    if not np.array_equal(listed, places.T) and not np.array_equal([listed], places):
        raise Unsupported("the indices are not the mask's places")
    return mask


def _as_written(mask: ir.Value) -> ir.Value:
    """Returns the mask before the exporter spread it over the trailing axes."""
    node = mask.producer()
    if node is None or node.op_type not in ("Identity", "Cast", "Expand", "Unsqueeze"):
        return mask
    source = required(node, 0)
    if node.op_type == "Unsqueeze":
        axes = attribute(node, "axes", constant(optional(node, 1)))
        is_spread = axes is not None and min(np.ravel(axes) % rank_of(mask)) == rank_of(source)
    else:
        keeps_zeros = node.op_type != "Cast" or Type.BOOL in (source.dtype, mask.dtype)
        is_spread = keeps_zeros and rank_of(source) == rank_of(mask)
    return _as_written(source) if is_spread else mask


def _input_of(value: ir.Value, op: str) -> ir.Value:
    node = value.producer()
    return required(node, 0) if node is not None and node.op_type == op else value


REPAIR = Repair(
    "mask_as_where",
    as_where,
    "The assignment through a mask at {places} listed the mask's places, whose number depends on "
    "the data. It now works on every place, and keeps the old values where the mask is false.",
    "Write y = torch.where(mask, b, y) in place of y[mask] = b[mask].",
)
