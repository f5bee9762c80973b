"""TopK with a K above TensorRT's limit, in rounds."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Unsupported,
    attribute,
    optional,
    required,
    required_constant,
    type_of,
)
from enginesmith.doctor.repairs.constants import fold
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

LIMIT = 3840
_MOST_ROUNDS = 16


def split(model: ir.Model, blamed: Blamed) -> list[Place]:
    if "TopK" in blamed:
        fold(model, ())
    return apply_rules(model, {"TopK": _rounds}, blamed)


def _rounds(edit: Editor, node: ir.Node) -> Results:
    data, dtype = required(node, 0), type_of(required(node, 0))
    count = int(required_constant(optional(node, 1)).item())
    if not LIMIT < count <= LIMIT * _MOST_ROUNDS or not dtype.is_floating_point():
        raise Unsupported("K is within the limit, or far past it")
    axis = attribute(node, "axis", -1)
    keys = data if attribute(node, "largest", 1) else edit.op("Neg", data)
    # Winners become -inf, so no other entry may be.
    keys = edit.op("Max", keys, edit.const(dtype.min, dtype))
    rounds = []
    for start in range(0, count, LIMIT):
        best, indices = edit.many(
            "TopK", [keys, edit.ints(min(LIMIT, count - start))], 2, axis=axis
        )
        gone = edit.op("Expand", edit.const(-np.inf, dtype), edit.op("Shape", best))
        keys = edit.op("ScatterElements", keys, indices, gone, axis=axis)
        rounds.append(indices)
    indices = edit.op("Concat", *rounds, axis=axis)
    return [edit.op("GatherElements", data, indices, axis=axis), indices]


REPAIR = Repair(
    "topk_split",
    split,
    f"TensorRT takes a K of at most {LIMIT}, so {{places}} now picks in several rounds.",
    f"Export with a K of {LIMIT} or less, which is also faster.",
)
