"""Rewrites the recurrent layers on which TensorRT's compiler hangs or fails."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.diagnosis.pitfalls import MOST_UNITS_THAT_HANG, RECURRENT_GATES
from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    nodes_of,
    required,
    size_of,
    type_of,
)
from enginesmith.doctor.graph.operators import MOVES
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_UNITS = 8


def widen(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, dict.fromkeys(RECURRENT_GATES, _more_units), blamed)


def _more_units(edit: Editor, node: ir.Node) -> Results:
    """Adds copies of the last unit, which no unit reads."""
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


def part_from_casts(model: ir.Model, blamed: Blamed = ()) -> list[Place]:
    """Puts a step that changes nothing between each layer in fp32 and a cast from 16 bits.

    The compiler merges such a cast into the layer's loop, and there takes all steps for one.
    """
    edit, places = Editor(model), []
    for node in nodes_of(model):
        if node.op_type in RECURRENT_GATES and _is_widened(steps := required(node, 0)):
            edit.before(node)
            # It removes a product with 1, and keeps this.
            node.replace_input_with(0, edit.op("Max", steps, steps))
            places.append(Place.of(node))
    return places


def _is_widened(value: ir.Value) -> bool:
    """Tells whether a value holds fp32 numbers that were cast from 16 bits, and then only moved."""
    while (source := value.producer()) and source.op_type in MOVES:
        value = required(source, 0)
    if source is None or source.op_type != "Cast" or attribute(source, "to") != Type.FLOAT:
        return False
    return required(source, 0).dtype in (Type.FLOAT16, Type.BFLOAT16)


PART = Repair(
    "recurrence_parted",
    part_from_casts,
    "TensorRT cannot build a recurrent layer in fp32 straight after a cast from 16 bits, so "
    "{places} now reads a copy.",
    "Export the whole model in fp32 or in fp16.",
)
WIDEN = Repair(
    "recurrence_widened",
    widen,
    f"TensorRT may never finish compiling a recurrent layer of up to {MOST_UNITS_THAT_HANG} units, "
    f"so {{places}} now has {_UNITS}. Nothing reads the added ones.",
    f"Use {MOST_UNITS_THAT_HANG + 1} units or more.",
)
