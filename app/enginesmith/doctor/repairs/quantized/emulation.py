"""The last resort for a quantized graph: the same rounding, done in floats."""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    constant,
    nodes_of,
    optional,
    rank_of,
    required,
    type_of,
)
from enginesmith.doctor.graph.evaluation import Evaluation
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs.element_types import IN_RANGE, widen
from enginesmith.doctor.repairs.quantized import centring, integers, operators
from enginesmith.doctor.repairs.quantized.integers import as_float, centred, rounded
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_DOMAINS = ("", "com.microsoft")
_EMULATED = (Type.INT8, Type.UINT8, Type.INT16, Type.UINT16, Type.INT32)


def emulate(model: ir.Model, blamed: Blamed) -> list[Place]:
    ops = {*integers.RULES, *operators.RULES, *centring.PAIR}
    # A type that TensorRT lacks stops it before it comes to any node.
    if blamed and ops.isdisjoint(blamed):
        return []
    places = [
        place
        for domain in _DOMAINS
        for place in apply_rules(model, integers.RULES, integers.RULES, domain)
    ]
    places += operators.split(model)
    tidy(model)
    infer(model)
    doomed = {node for node in nodes_of(model) if node.op_type in centring.PAIR and _is_lost(node)}
    return emulate_pairs(model, doomed, places)


def emulate_pairs(model: ir.Model, doomed: set[ir.Node], places: list[Place]) -> list[Place]:
    """Adds the QuantizeLinear and DequantizeLinear nodes of `doomed` to `places`."""

    def pair(edit: Editor, node: ir.Node) -> Results:
        if node not in doomed:
            raise Unsupported("TensorRT takes it as it is")
        return [(_quantize if node.op_type == "QuantizeLinear" else _dequantize)(edit, node)]

    for domain in _DOMAINS:
        places += apply_rules(model, dict.fromkeys(centring.PAIR, pair), centring.PAIR, domain)
    if places:
        _stay_in_floats(model)
        tidy(model)
        infer(model)
        widen(model)
    return places


def _stay_in_floats(model: ir.Model) -> None:
    """TensorRT-RTX 1.4 builds, but cannot run, a MatMul that is fused with a cast to integers."""
    for node in nodes_of(model):
        if node.op_type == "Cast" and attribute(node, "to") == Type.FLOAT:
            source = required(node, 0).producer()
            if source is not None and IN_RANGE in source.metadata_props:
                node.replace_input_with(0, required(source, 0))


def _is_lost(node: ir.Node) -> bool:
    """Symmetric int8 pairs stay quantized, unless they share their integers with other nodes."""
    nodes, values = centring.group_of(node)
    if values[0].dtype != Type.INT8:
        return values[0].dtype in _EMULATED
    zeros = [optional(one, 2) for one in nodes if one.op_type in centring.PAIR]
    stored = [constant(zero) for zero in zeros if zero is not None]
    is_shifted = any(zero is None or zero.any() for zero in stored)
    return (
        is_shifted or centring.moves_weights(values) or any(one.op_type == "Cast" for one in nodes)
    )


def _trailing(node: ir.Node) -> int:
    """How many axes follow the one that has a scale per entry."""
    if attribute(node, "block_size"):
        raise Unsupported("it has a scale per block")
    shape, axis = required(node, 1).shape, int(attribute(node, "axis", 1))
    if shape is None or len(shape) == 0 or shape[0] == 1:
        return 0
    return -axis - 1 if axis < 0 else rank_of(required(node, 0)) - axis - 1


def _quantize(edit: Editor, node: ir.Node) -> ir.Value:
    trailing, zero = _trailing(node), optional(node, 2)
    step = as_float(edit, required(node, 1), trailing)
    steps = edit.op("Div", edit.cast(required(node, 0), Type.FLOAT), step)
    return rounded(edit, steps, zero and as_float(edit, zero, trailing), type_of(node.outputs[0]))


def _dequantize(edit: Editor, node: ir.Node) -> ir.Value:
    if all(value is None or constant(value) is not None for value in node.inputs):
        return edit.const(Evaluation(edit.model)[node.outputs[0]])
    trailing = _trailing(node)
    steps = centred(edit, required(node, 0), optional(node, 2), trailing)
    result = edit.op("Mul", steps, as_float(edit, required(node, 1), trailing))
    result.dtype = Type.FLOAT
    return edit.cast(result, type_of(node.outputs[0]))


REPAIR = Repair(
    "quantization_emulated",
    emulate,
    "TensorRT cannot run the dynamic, asymmetric or integer quantization of {places}. Its "
    "rounding is now done in floats, so these layers give up the speed of int8, and are slower "
    "than the float model's.",
    operators.FIX,
    severity="warning",
)
