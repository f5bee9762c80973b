"""Convolutions and products with an activation or a transposition fused in, and the Gelu family."""

import math

import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    optional,
    rank_of,
    required,
    type_of,
)
from enginesmith.doctor.repairs.repair import Results, Rule

_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def plain_attributes(node: ir.Node) -> dict[str, ir.Attr]:
    return {name: attr for name, attr in node.attributes.items() if "activation" not in name}


def add(edit: Editor, value: ir.Value, *terms: ir.Value | None) -> ir.Value:
    for term in filter(None, terms):
        value = edit.op("Add", value, term)
    return value


def scale(edit: Editor, value: ir.Value, factor: float, dtype: Type) -> ir.Value:
    return value if factor == 1 else edit.op("Mul", value, edit.const(factor, dtype))


def convolve(edit: Editor, node: ir.Node, weight: ir.Value) -> ir.Value:
    bias = filter(None, [optional(node, 2)])
    result = edit.op("Conv", required(node, 0), weight, *bias, **plain_attributes(node))
    result = add(edit, result, optional(node, 3))
    activation, numbers = attribute(node, "activation"), attribute(node, "activation_params", ())
    if activation == "Clip":
        return edit.clip(result, numbers[0], numbers[1], type_of(weight))
    if activation == "HardSwish":
        return edit.op("Mul", result, edit.op("HardSigmoid", result, alpha=1 / 6, beta=0.5))
    named = dict(zip(_PARAMETERS.get(activation, ()), numbers, strict=False))
    return edit.op(activation, result, **named) if activation else result


def _conv(edit: Editor, node: ir.Node) -> Results:
    return [convolve(edit, node, required(node, 1))]


def _gemm(edit: Editor, node: ir.Node) -> Results:
    result = edit.op("Gemm", *node.inputs, **plain_attributes(node))
    numbers = {
        name.removeprefix("activation_"): attr.value
        for name, attr in node.attributes.items()
        if name.startswith("activation_")
    }
    activation = attribute(node, "activation")
    return [edit.op(activation, result, **numbers) if activation else result]


def _matmul(edit: Editor, node: ir.Node) -> Results:
    operands = []
    for index, letter in enumerate("AB"):
        value = required(node, index)
        swaps, rolls = attribute(node, f"trans{letter}"), attribute(node, f"transBatch{letter}")
        if (swaps or rolls) and rank_of(value) > 1:
            order = list(range(rank_of(value)))
            if rolls:
                order = [*order[1:-1], 0, order[-1]]
            if swaps:
                order[-2:] = order[-1], order[-2]
            value = edit.op("Transpose", value, perm=order)
        operands.append(value)
    alpha = attribute(node, "alpha", 1.0)
    return [scale(edit, edit.op("MatMul", *operands), alpha, type_of(required(node, 0)))]


def _gated(edit: Editor, value: ir.Value, gate: ir.Value, dtype: Type) -> ir.Value:
    return scale(edit, edit.op("Mul", value, add(edit, gate, edit.const(1, dtype))), 0.5, dtype)


def _gelu(edit: Editor, node: ir.Node) -> Results:
    dtype = type_of(required(node, 0))
    value = add(edit, required(node, 0), optional(node, 1))
    gate = edit.op("Erf", edit.op("Div", value, edit.const(math.sqrt(2), dtype)))
    return [_gated(edit, value, gate, dtype)]


def _fast_gelu(edit: Editor, node: ir.Node) -> Results:
    value, dtype = required(node, 0), type_of(required(node, 0))
    if node.op_type == "GemmFastGelu":
        value = add(edit, edit.op("MatMul", value, required(node, 1)), optional(node, 2))
    else:
        value = add(edit, value, optional(node, 1))
    if edit.opset >= 20:
        return [edit.op("Gelu", value, approximate="tanh")]
    cubic = scale(edit, edit.op("Pow", value, edit.const(3, dtype)), 0.044715, dtype)
    gate = edit.op("Tanh", scale(edit, add(edit, value, cubic), math.sqrt(2 / math.pi), dtype))
    return [_gated(edit, value, gate, dtype)]


def _quick_gelu(edit: Editor, node: ir.Node) -> Results:
    value = required(node, 0)
    gate = edit.op("Sigmoid", scale(edit, value, attribute(node, "alpha", 1.702), type_of(value)))
    return [edit.op("Mul", value, gate)]


def _bias_softmax(edit: Editor, node: ir.Node) -> Results:
    data = required(node, 0)
    if attribute(node, "axis", 1) not in (-1, rank_of(data) - 1):
        raise Unsupported("it spans several axes")
    return [edit.op("Softmax", add(edit, data, required(node, 1)), axis=-1)]


RULES: dict[str, Rule] = {
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "TransposeMatMul": _matmul,
    "Gelu": _gelu,
    "BiasGelu": _gelu,
    "FastGelu": _fast_gelu,
    "GemmFastGelu": _fast_gelu,
    "QuickGelu": _quick_gelu,
    "BiasSoftmax": _bias_softmax,
}
