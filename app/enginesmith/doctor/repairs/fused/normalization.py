"""Layer normalizations, with a residual sum or an embedding fused in."""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    attribute,
    optional,
    rank_of,
    required,
    required_constant,
    type_of,
)
from enginesmith.doctor.repairs.fused.layers import add
from enginesmith.doctor.repairs.repair import Results, Rule

_EPSILON = 1e-12


def _normalize(
    edit: Editor,
    value: ir.Value,
    gain: ir.Value,
    shift: ir.Value | None,
    epsilon: float,
    centred: bool = True,
    axes: range = range(-1, 0),
) -> ir.Value:
    if centred and edit.opset >= 17:
        return edit.op("LayerNormalization", value, gain, *filter(None, [shift]), epsilon=epsilon)
    dtype = type_of(gain)
    if dtype != Type.FLOAT:  # The squares would overflow fp16.
        value = edit.cast(value, Type.FLOAT)
    if centred:
        value = edit.op("Sub", value, edit.along("ReduceMean", value, axes))
    variance = edit.along("ReduceMean", edit.op("Pow", value, edit.const(2, Type.FLOAT)), axes)
    deviation = edit.op("Sqrt", add(edit, variance, edit.const(epsilon, Type.FLOAT)))
    value = edit.op("Div", value, deviation)
    value = value if dtype == Type.FLOAT else edit.cast(value, dtype)
    return add(edit, edit.op("Mul", value, gain), shift)


def _simplified(edit: Editor, node: ir.Node) -> Results:
    value, axis = required(node, 0), attribute(node, "axis", -1)
    axes = range(axis if axis < 0 else axis - rank_of(value), 0)
    epsilon = attribute(node, "epsilon", 1e-5)
    return [_normalize(edit, value, required(node, 1), None, epsilon, False, axes)]


def _skip(edit: Editor, node: ir.Node) -> Results:
    centred = node.op_type == "SkipLayerNormalization"
    shift, bias = (optional(node, 3), optional(node, 4)) if centred else (None, optional(node, 3))
    total = add(edit, required(node, 0), required(node, 1), bias)
    epsilon = attribute(node, "epsilon", _EPSILON)
    return [_normalize(edit, total, required(node, 2), shift, epsilon, centred), None, None, total]


def _embed(edit: Editor, node: ir.Node) -> Results:
    tokens, segments, mask = required(node, 0), optional(node, 1), optional(node, 7)
    is_quantized = node.op_type.startswith("Q")

    def weight(index: int) -> ir.Value:
        if not is_quantized:
            return required(node, index)
        data, scale, zero = (required_constant(node.inputs[index + at]) for at in (0, 6, 11))
        return edit.const((data.astype("float32") - zero) * scale, Type.FLOAT)

    positions = None if is_quantized else optional(node, 8)
    total = add(
        edit,
        edit.op("Gather", weight(2), tokens),
        edit.op("Gather", weight(3), positions or edit.count_to(edit.size(tokens, 1))),
        segments and edit.op("Gather", weight(4), segments),
    )
    result = _normalize(edit, total, weight(5), weight(6), attribute(node, "epsilon", _EPSILON))
    counted = mask or edit.op("Sub", tokens, tokens)
    return [result, edit.along("ReduceSum", counted, [1], keepdims=0), total]


RULES: dict[str, Rule] = {
    "SimplifiedLayerNormalization": _simplified,
    "SkipLayerNormalization": _skip,
    "SkipSimplifiedLayerNormalization": _skip,
    "EmbedLayerNormalization": _embed,
    "QEmbedLayerNormalization": _embed,
}
