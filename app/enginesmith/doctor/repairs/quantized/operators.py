"""Operators that work on integers (QLinearConv and its kin), as Q/DQ around a float operator."""

import onnx_ir as ir

from enginesmith.core.fixes import advise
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
    required_constant,
    type_of,
)
from enginesmith.doctor.repairs.quantized import centring
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, Rule, apply_rules

FIX = advise(
    "Upload the float model with {} and a sample, or quantize with "
    "quant_format=QDQ, QInt8 on both sides and extra_options={'ActivationSymmetric': True, "
    "'QuantizeBias': False}.",
    precision="int8",
)


def split(model: ir.Model) -> list[Place]:
    return apply_rules(model, RULES, RULES) + apply_rules(model, RULES, RULES, "com.microsoft")


def _split_if_symmetric(model: ir.Model, blamed: Blamed) -> list[Place]:
    if RULES.keys().isdisjoint(blamed):
        return []
    places = split(model)
    centring.recentre(model)
    zeros = [constant(optional(n, 2)) for n in nodes_of(model) if n.op_type in centring.PAIR]
    return [] if any(zero is not None and zero.any() for zero in zeros) else places


def _real(edit: Editor, node: ir.Node, index: int, axis: int = 1) -> ir.Value:
    """Dequantizes the input at `index`, whose scale and zero point follow it."""
    data, scale, zero = required(node, index), required(node, index + 1), optional(node, index + 2)
    is_per_axis = scale.shape is not None and len(scale.shape) == 1 and scale.shape[0] != 1
    if is_per_axis and edit.opset < 13:
        raise Unsupported("Q/DQ has no scale per channel in this opset")
    extra = {"axis": axis} if is_per_axis else {}
    return edit.op("DequantizeLinear", data, scale, *filter(None, [zero]), **extra)


def _quantized(edit: Editor, node: ir.Node, value: ir.Value, index: int) -> Results:
    dtype = type_of(node.outputs[0])
    zero = optional(node, index + 1) or edit.const(0, dtype)
    return [edit.op("QuantizeLinear", value, required(node, index), zero)]


def _bias(edit: Editor, node: ir.Node, index: int, factor: float = 1.0) -> list[ir.Value]:
    if optional(node, index) is None:
        return []
    step = required_constant(node.inputs[1]) * required_constant(node.inputs[4]) * factor
    return [edit.const(required_constant(node.inputs[index]) * step, Type.FLOAT)]


def _conv(edit: Editor, node: ir.Node) -> Results:
    operands = _real(edit, node, 0), _real(edit, node, 3, axis=0), *_bias(edit, node, 8)
    return _quantized(edit, node, edit.op("Conv", *operands, **node.attributes), 6)


def _matmul(edit: Editor, node: ir.Node) -> Results:
    weight = required(node, 3)
    columns = _real(edit, node, 3, axis=len(weight.shape) - 1 if weight.shape else -1)
    return _quantized(edit, node, edit.op("MatMul", _real(edit, node, 0), columns), 6)


def _gemm(edit: Editor, node: ir.Node) -> Results:
    weight = _real(edit, node, 3, axis=0 if attribute(node, "transB") else 1)
    bias = _bias(edit, node, 6, attribute(node, "alpha", 1.0))
    result = edit.op("Gemm", _real(edit, node, 0), weight, *bias, **node.attributes)
    return _quantized(edit, node, result, 7) if optional(node, 7) else [result]


def _binary(edit: Editor, node: ir.Node) -> Results:
    op = node.op_type.removeprefix("QLinear")
    return _quantized(edit, node, edit.op(op, _real(edit, node, 0), _real(edit, node, 3)), 6)


def _unary(edit: Editor, node: ir.Node) -> Results:
    if attribute(node, "channels_last"):
        raise Unsupported("its channels come last")
    options = {k: v for k, v in node.attributes.items() if k not in ("channels_last", "opset")}
    is_old_softmax = attribute(node, "opset", 13) < 13 <= edit.opset
    if is_old_softmax and attribute(node, "axis") not in (-1, rank_of(required(node, 0)) - 1):
        raise Unsupported("it spans several axes")
    result = edit.op(node.op_type.removeprefix("QLinear"), _real(edit, node, 0), **options)
    return _quantized(edit, node, result, 3)


def _concat(edit: Editor, node: ir.Node) -> Results:
    parts = [_real(edit, node, index) for index in range(2, len(node.inputs), 3)]
    return _quantized(edit, node, edit.op("Concat", *parts, **node.attributes), 0)


def _where(edit: Editor, node: ir.Node) -> Results:
    result = edit.op("Where", required(node, 0), _real(edit, node, 1), _real(edit, node, 4))
    return _quantized(edit, node, result, 7)


RULES: dict[str, Rule] = {
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QGemm": _gemm,
    "QLinearAdd": _binary,
    "QLinearMul": _binary,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "QLinearSigmoid": _unary,
    "QLinearLeakyRelu": _unary,
    "QLinearSoftmax": _unary,
    "QLinearAveragePool": _unary,
    "QLinearGlobalAveragePool": _unary,
}

REPAIR = Repair(
    "quantized_ops_split",
    _split_if_symmetric,
    "TensorRT has no integer operators such as {places}. Each became Q/DQ pairs around the "
    "float operator, which TensorRT runs in int8. A value may round one step differently.",
    FIX,
)
