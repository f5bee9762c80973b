"""ScatterND that combines its updates with the target, at stored indices."""

from collections import Counter, defaultdict

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    optional,
    required,
    required_constant,
    size_of,
)
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_OPS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_MOST_ROUNDS = 64


def split(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, {"ScatterND": _rounds}, blamed)


def _rounds(edit: Editor, node: ir.Node) -> Results:
    """Within a round no place is written twice, so it can be read, combined and written back."""
    op, data = _OPS.get(attribute(node, "reduction")), required(node, 0)
    if op is None:
        raise Unsupported("it has no reduction")
    indices = required_constant(optional(node, 1))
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
    "TensorRT has no ScatterND with a reduction, so {places} now reads the places, combines "
    "them and writes them back.",
    "Write x[index] = x[index] + updates, with no index twice, in place of index_add or "
    "index_put(accumulate=True).",
)
