"""Moves the axis of a search to the end, where TensorRT takes only one of the last four."""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Unsupported, attribute, rank_of, required
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_REACHABLE_AXES = 4


def move(model: ir.Model, blamed: Blamed) -> list[Place]:
    rules = dict.fromkeys(("ArgMax", "ArgMin", "Hardmax", "TopK"), _along_the_last)
    return apply_rules(model, rules, blamed)


def _along_the_last(edit: Editor, node: ir.Node) -> Results:
    data, is_arg = required(node, 0), node.op_type.startswith("Arg")
    rank = rank_of(data)
    axis = attribute(node, "axis", 0 if is_arg else -1) % rank
    if rank - axis <= _REACHABLE_AXES:
        raise Unsupported("TensorRT takes this axis")
    if node.op_type == "Hardmax" and edit.opset < 13:
        raise Unsupported("it works on all the later axes at once")
    swap = [*range(axis), rank - 1, *range(axis + 1, rank - 1), axis]
    attributes = {**node.attributes, "axis": rank - 1} | ({"keepdims": 1} if is_arg else {})
    inputs = [edit.op("Transpose", data, perm=swap), *node.inputs[1:]]
    found = edit.many(node.op_type, inputs, len(node.outputs), **attributes)
    results = [edit.op("Transpose", value, perm=swap) for value in found]
    if attribute(node, "keepdims", 1):
        return results
    return [edit.along("Squeeze", results[0], [axis])]


REPAIR = Repair(
    "axis_moved_last",
    move,
    "This TensorRT searches only along one of a tensor's last four axes, so the axis of {places} "
    "is now moved to the end, and back.",
    "Move the axis yourself, as in x.movedim(0, -1).argmin(-1).",
)
