"""Operators that TensorRT takes for a matrix, but not for a vector."""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Unsupported, attribute, rank_of, required
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules


def as_rows(model: ir.Model, blamed: Blamed) -> list[Place]:
    rules = dict.fromkeys(("ArgMax", "ArgMin", "Hardmax", "TopK"), _along_a_row)
    return apply_rules(model, {**rules, "MatMul": _row_times_matrices}, blamed)


def _along_a_row(edit: Editor, node: ir.Node) -> Results:
    """A tensor of unknown rank may be a vector, and a new first axis harms no other."""
    data = required(node, 0)
    if data.shape is not None and len(data.shape) != 1:
        raise Unsupported("it is not a vector")
    axis = attribute(node, "axis", 0 if node.op_type.startswith("Arg") else -1)
    attributes = {**node.attributes, "axis": axis + 1 if axis >= 0 else axis}
    inputs = [edit.along("Unsqueeze", data, [0]), *node.inputs[1:]]
    results = edit.many(node.op_type, inputs, len(node.outputs), **attributes)
    return [edit.along("Squeeze", result, [0]) for result in results]


def _row_times_matrices(edit: Editor, node: ir.Node) -> Results:
    vector, matrices = required(node, 0), required(node, 1)
    if rank_of(vector) != 1 or rank_of(matrices) < 3:
        raise Unsupported("it is not a vector times a stack of matrices")
    product = edit.op("MatMul", edit.along("Unsqueeze", vector, [0]), matrices)
    return [edit.along("Squeeze", product, [rank_of(matrices) - 2])]


REPAIR = Repair(
    "vector_as_row",
    as_rows,
    "TensorRT needs two axes at {places}, so the vector there is now a matrix of one row.",
    "Keep a batch axis through this step, as in x[None].argmax(1)[0].",
)
