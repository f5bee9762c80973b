"""Turns uint8 with a zero point of 128 into int8, which holds the same numbers."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Type, constant, nodes_of, optional
from enginesmith.doctor.graph.operators import MOVES
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

PAIR = ("QuantizeLinear", "DequantizeLinear")
_MOVES = MOVES | {"MaxPool"}


def recentre(model: ir.Model, blamed: Blamed = PAIR) -> list[Place]:
    if set(PAIR).isdisjoint(blamed):
        return []
    editor = Editor(model)
    places: list[Place] = []
    for node in nodes_of(model):
        if node.op_type in PAIR and _is_centred(node):
            nodes, values = group_of(node)
            ends = [one for one in nodes if one.op_type not in _MOVES]
            at_edge = any(value.is_graph_input() or value.is_graph_output() for value in values)
            is_free = not at_edge and not moves_weights(values)
            if is_free and all(one.op_type in PAIR and _is_centred(one) for one in ends):
                _shift(editor, nodes, values)
                places += map(Place.of, ends)
    return places


def group_of(start: ir.Node) -> tuple[list[ir.Node], list[ir.Value]]:
    """Finds the integer tensors that `start` touches, all they are moved to, and their nodes."""
    first = start.outputs[0] if start.op_type == "QuantizeLinear" else start.inputs[0]
    assert first is not None
    nodes: dict[ir.Node, None] = {}
    values = {first: None}
    pending = [first]
    while pending:
        value = pending.pop()
        for node in filter(None, (value.producer(), *value.consumers())):
            if node.op_type in ("Constant", "Shape") or node in nodes:
                continue
            nodes[node] = None
            if node.op_type in _MOVES:
                moved = (*node.inputs, *node.outputs)
                found = [v for v in moved if v and v.dtype == first.dtype and v not in values]
                values |= dict.fromkeys(found)
                pending += found
    return list(nodes), list(values)


def moves_weights(values: list[ir.Value]) -> bool:
    """Tells whether a weight is moved. TensorRT takes int8 weights only straight before a DQ."""
    stored = [value for value in values if constant(value) is not None]
    return any(node.op_type not in PAIR for value in stored for node in value.consumers())


def _is_centred(node: ir.Node) -> bool:
    zero = constant(optional(node, 2))
    return zero is not None and zero.dtype == np.uint8 and bool((zero == 128).all())


def _shift(edit: Editor, nodes: list[ir.Node], values: list[ir.Value]) -> None:
    for node in nodes:
        edit.before(node)
        node.attributes.pop("output_dtype", None)
        for index, value in enumerate(node.inputs):
            stored = constant(value)
            if stored is not None and stored.dtype == np.uint8:
                node.replace_input_with(index, edit.const(stored.astype(np.int16) - 128, Type.INT8))
    for value in values:
        if constant(value) is None:
            value.dtype = Type.INT8


REPAIR = Repair(
    "quantization_recentred",
    recentre,
    "TensorRT wants int8 with a zero point of 0, and {places} used uint8 around 128. These are "
    "the same numbers, so the layers stay quantized.",
    "Quantize with activation_type=QuantType.QInt8 and weight_type=QuantType.QInt8.",
)
