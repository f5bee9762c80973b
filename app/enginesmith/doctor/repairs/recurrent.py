"""Recurrent layers so small that TensorRT's compiler hangs on them."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.diagnosis.hangs import MOST_UNITS_THAT_HANG, RECURRENT_GATES
from enginesmith.doctor.graph.editing import (
    Editor,
    Unsupported,
    attribute,
    required,
    size_of,
    type_of,
)
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_UNITS = 8


def widen(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, dict.fromkeys(RECURRENT_GATES, _more_units), blamed)


def _more_units(edit: Editor, node: ir.Node) -> Results:
    """The added units copy the last one, and no unit reads them."""
    steps, weights = required(node, 0).shape, required(node, 2)
    units = attribute(node, "hidden_size") or size_of(weights, 2)
    is_one_step = steps is not None and steps[attribute(node, "layout", 0)] == 1
    if units > MOST_UNITS_THAT_HANG or is_one_step:
        raise Unsupported("TensorRT compiles it as it is")

    def widened(value: ir.Value, axis: int, blocks: int) -> ir.Value:
        copied = np.minimum(np.arange(_UNITS), units - 1) + units * np.arange(blocks)[:, None]
        return edit.op("Gather", value, edit.ints(*copied.flat), axis=axis)

    gates = RECURRENT_GATES[node.op_type]
    # By input: W, R, B, the first hidden state, the first cell state and the peepholes.
    layouts = {1: (1, gates), 2: (1, gates), 3: (1, 2 * gates), 5: (2, 1), 6: (2, 1), 7: (1, 3)}
    inputs = [
        widened(value, *layouts[index]) if value is not None and index in layouts else value
        for index, value in enumerate(node.inputs)
    ]
    is_real = edit.const(np.arange(_UNITS) < units, type_of(weights))
    assert inputs[2] is not None
    inputs[2] = edit.op("Mul", widened(inputs[2], 2, 1), is_real)
    attributes = {**node.attributes, "hidden_size": _UNITS}
    results = edit.many(node.op_type, inputs, len(node.outputs), **attributes)
    return [edit.slice(y, 2 if index else 3, 0, units) for index, y in enumerate(results)]


REPAIR = Repair(
    "recurrence_widened",
    widen,
    f"TensorRT may never finish compiling a recurrent layer of up to {MOST_UNITS_THAT_HANG} units, "
    f"so {{places}} now has {_UNITS}. Nothing reads the added ones.",
    f"Use {MOST_UNITS_THAT_HANG + 1} units or more.",
)
