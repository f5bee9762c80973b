"""Scatters that combine their updates with the target, where TensorRT can only overwrite."""

import contextlib
from collections import Counter, defaultdict

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    constant,
    rank_of,
    required,
    size_of,
    type_of,
)
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

COMBINERS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCTIONS = {"Add": "ReduceSum", "Mul": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}
_MOST_ROUNDS = 64


def split(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, {"ScatterND": _slices, "ScatterElements": _elements}, blamed)


def _combiner(node: ir.Node) -> str:
    if (op := COMBINERS.get(attribute(node, "reduction"))) is None:
        raise Unsupported("it has no reduction")
    return op


def _elements(edit: Editor, node: ir.Node) -> Results:
    op, (data, indices, updates) = _combiner(node), (required(node, index) for index in range(3))
    rank = rank_of(data)
    axis = attribute(node, "axis", 0) % rank
    length = edit.size(data, axis)
    indices = edit.op("Mod", edit.cast(indices, Type.INT64), length)
    places = edit.reshape(edit.count_to(length), -1, *[1] * (rank - 1 - axis))
    totals = _totals(edit, op, type_of(data), indices, updates, places, axis)
    # Along the other axes, the updates may cover only the start of the target.
    places = edit.op("Expand", places, edit.op("Shape", totals))
    combined = edit.op(op, edit.op("GatherElements", data, places, axis=axis), totals)
    return [edit.op("ScatterElements", data, places, combined, axis=axis)]


def _slices(edit: Editor, node: ir.Node) -> Results:
    op, (data, indices, updates) = _combiner(node), (required(node, index) for index in range(3))
    if (stored := constant(indices)) is not None:
        with contextlib.suppress(Unsupported):
            return _rounds(edit, node, op, stored)
    depth = size_of(indices, -1)
    columns, rows = edit.reshape(indices, -1, depth), edit.ints(0)
    for axis in range(depth):
        length = edit.size(data, axis)
        index = edit.op("Mod", edit.slice(columns, 1, axis, axis + 1), length)
        rows = edit.op("Add", edit.op("Mul", rows, length), index)
    target = edit.op("Flatten", data, axis=depth)
    updates = edit.op("Flatten", updates, axis=rank_of(indices) - 1)
    places = edit.reshape(edit.positions(target, 0), -1, 1)
    combined = edit.op(op, target, _totals(edit, op, type_of(data), rows, updates, places, 0))
    return [edit.op("Reshape", combined, edit.op("Shape", data))]


def _totals(
    edit: Editor,
    op: str,
    dtype: Type,
    indices: ir.Value,
    updates: ir.Value,
    places: ir.Value,
    axis: int,
) -> ir.Value:
    """For each of `places` along `axis`, all the updates that go there, combined."""
    lowest, highest = (-np.inf, np.inf) if dtype.is_floating_point() else (dtype.min, dtype.max)
    neutral = edit.const({"Add": 0, "Mul": 1, "Max": lowest, "Min": highest}[op], dtype)
    goes_there = edit.op("Equal", edit.along("Unsqueeze", indices, [axis + 1]), places)
    spread = edit.op("Where", goes_there, edit.along("Unsqueeze", updates, [axis + 1]), neutral)
    return edit.along(_REDUCTIONS[op], spread, [axis], keepdims=0)


def _rounds(edit: Editor, node: ir.Node, op: str, indices: Array) -> Results:
    """Within a round no place is written twice, so it can be read, combined and written back."""
    data = required(node, 0)
    places = indices.reshape(-1, indices.shape[-1])
    if (places < 0).any():
        places = places % [size_of(data, axis) for axis in range(places.shape[1])]
    seen: Counter[bytes] = Counter()
    rounds = defaultdict(list)
    for row, place in enumerate(places):
        rounds[seen[place.tobytes()]].append(row)
        seen[place.tobytes()] += 1
    if len(rounds) > _MOST_ROUNDS:
        raise Unsupported("too many updates meet in one place")
    for rows in rounds.values():
        sources = np.transpose(np.unravel_index(rows, indices.shape[:-1] or (1,)))
        updates = required(node, 2)
        updates = updates if indices.ndim > 1 else edit.along("Unsqueeze", updates, [0])
        updates = edit.op("GatherND", updates, edit.const(sources, Type.INT64))
        targets = edit.const(places[rows], Type.INT64)
        combined = edit.op(op, edit.op("GatherND", data, targets), updates)
        data = edit.op("ScatterND", data, targets, combined)
    return [data]


REPAIR = Repair(
    "scatter_split",
    split,
    "This TensorRT has no scatter with a reduction, so {places} now reads the places, combines "
    "them and writes them back. Unless the indices are stored, it compares every update with "
    "every place, which is slow where both are many.",
    "Write x[index] = x[index] + updates, with no index twice, in place of scatter_add or "
    "index_put(accumulate=True).",
)
