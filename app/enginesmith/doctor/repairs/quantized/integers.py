"""Integer products, in floats: the sums of bytes that they hold are exact there up to 2^24."""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    attribute,
    constant,
    optional,
    required,
    size_of,
    type_of,
)
from enginesmith.doctor.repairs.element_types import IN_RANGE
from enginesmith.doctor.repairs.fused.attention import attention_from, thirds
from enginesmith.doctor.repairs.fused.layers import add, scale
from enginesmith.doctor.repairs.repair import Results, Rule


def as_float(edit: Editor, value: ir.Value, trailing: int = 0) -> ir.Value:
    """With `trailing`, a vector gains that many axes behind it, so as to broadcast along one."""
    stored = constant(value)
    if stored is not None:
        shape = (-1, *[1] * trailing) if stored.ndim == 1 else stored.shape
        return edit.const(stored.reshape(shape), Type.FLOAT)
    value, is_vector = edit.cast(value, Type.FLOAT), len(value.shape or ()) == 1
    return edit.reshape(value, -1, *[1] * trailing) if trailing and is_vector else value


def centred(edit: Editor, value: ir.Value, zero: ir.Value | None, trailing: int = 0) -> ir.Value:
    stored, offset = constant(value), constant(zero)
    if zero is None:
        return as_float(edit, value)
    if stored is None or offset is None:
        return edit.op("Sub", as_float(edit, value), as_float(edit, zero, trailing))
    offset = offset.reshape(-1, *[1] * trailing) if offset.size > 1 else offset.reshape(())
    return edit.const(stored.astype("float32") - offset.astype("float32"), Type.FLOAT)


def rounded(edit: Editor, steps: ir.Value, zero: ir.Value | None, dtype: Type) -> ir.Value:
    """A number of steps as the integer that holds it. `zero` is a float."""
    whole = add(edit, _nearest(edit, steps), zero)
    return _exactly(edit, edit.clip(whole, float(dtype.min), float(dtype.max), Type.FLOAT), dtype)


def _exactly(edit: Editor, whole: ir.Value, dtype: Type) -> ir.Value:
    result = edit.cast(whole, dtype)
    cast = result.producer()
    assert cast is not None
    cast.metadata_props[IN_RANGE] = "true"
    return result


def _nearest(edit: Editor, value: ir.Value) -> ir.Value:
    """Ties go to the even side. Opset 10 has quantization, but no Round."""
    if edit.opset >= 11:
        return edit.op("Round", value)
    half = edit.const(0.5, Type.FLOAT)
    up = edit.op("Floor", add(edit, value, half))
    even = edit.op("Div", edit.op("Floor", add(edit, edit.op("Mul", value, half), half)), half)
    return edit.op("Where", edit.op("Less", edit.op("Sub", up, value), half), up, even)


def _dynamic_steps(edit: Editor, data: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The data in steps, the size of a step, and the zero point before rounding."""
    nought, tiny = edit.const(0, Type.FLOAT), edit.const(1e-30, Type.FLOAT)
    low = edit.op("Min", edit.op("ReduceMin", data, keepdims=0), nought)
    width = edit.op("Sub", edit.op("Max", edit.op("ReduceMax", data, keepdims=0), nought), low)
    step = edit.op("Div", width, edit.const(255, Type.FLOAT))
    step = edit.op("Where", edit.op("Less", width, tiny), edit.const(1, Type.FLOAT), step)
    return edit.op("Div", data, step), step, edit.op("Neg", edit.op("Div", low, step))


def _dynamic_quantize(edit: Editor, node: ir.Node) -> Results:
    steps, step, zero = _dynamic_steps(edit, required(node, 0))
    zero = rounded(edit, zero, None, Type.UINT8)
    return [rounded(edit, steps, as_float(edit, zero), Type.UINT8), step, zero]


def _product(edit: Editor, node: ir.Node, left: int, right: int, *zeros: int) -> ir.Value:
    """The arguments are positions among the node's inputs."""
    data = centred(edit, required(node, left), optional(node, zeros[0]), trailing=0)
    weight, zero = required(node, right), optional(node, zeros[1])
    if "Conv" in node.op_type:
        kernel = centred(edit, weight, zero, _spatial_axes(node, weight) + 1)
        return edit.op("Conv", data, kernel, **node.attributes)
    if node.op_type == "QGemm":
        turned = {name: attribute(node, name, 0) for name in ("transA", "transB")}
        return edit.op("Gemm", data, centred(edit, weight, zero, turned["transB"]), **turned)
    return edit.op("MatMul", data, centred(edit, weight, zero))


def _spatial_axes(node: ir.Node, weight: ir.Value) -> int:
    return len(weight.shape) - 2 if weight.shape else len(attribute(node, "kernel_shape"))


def _integer(edit: Editor, node: ir.Node) -> Results:
    return [_exactly(edit, _product(edit, node, 0, 1, 2, 3), Type.INT32)]


def _linear(edit: Editor, node: ir.Node) -> Results:
    """The operations keep ONNX Runtime's order, so that ties round the same way."""
    bias_at, result_at = (6, 7) if node.op_type == "QGemm" else (8, 6)
    trailing = _spatial_axes(node, required(node, 3)) if "Conv" in node.op_type else 0
    bias = optional(node, bias_at)
    total = add(edit, _product(edit, node, 0, 3, 2, 5), bias and as_float(edit, bias, trailing))
    step = scale(edit, as_float(edit, required(node, 1)), attribute(node, "alpha", 1.0), Type.FLOAT)
    step = edit.op("Mul", step, as_float(edit, required(node, 4), trailing))
    if optional(node, result_at) is None:
        return [edit.op("Mul", total, step)]
    step = edit.op("Div", step, as_float(edit, required(node, result_at)))
    zero = optional(node, result_at + 1)
    steps = edit.op("Mul", total, step)
    return [rounded(edit, steps, zero and as_float(edit, zero), type_of(node.outputs[0]))]


def _integer_to_float(edit: Editor, node: ir.Node) -> Results:
    step = edit.op("Mul", required(node, 2), required(node, 3))
    return [add(edit, edit.op("Mul", _product(edit, node, 0, 1, 4, 5), step), optional(node, 6))]


def _dynamic_matmul(edit: Editor, node: ir.Node) -> Results:
    data, step, zero = _dynamic_quantize(edit, node)
    assert data is not None
    weight = centred(edit, required(node, 1), optional(node, 3))
    product = edit.op("MatMul", centred(edit, data, zero), weight)
    step = edit.op("Mul", step, required(node, 2))
    return [add(edit, edit.op("Mul", product, step), optional(node, 4))]


def _attention(edit: Editor, node: ir.Node) -> Results:
    step = edit.op("Mul", required(node, 3), required(node, 4))
    projected = add(edit, edit.op("Mul", _product(edit, node, 0, 1, 6, 7), step), required(node, 2))
    parts = thirds(edit, node, projected, size_of(required(node, 1), 1))
    return attention_from(edit, node, parts, mask_at=5)


RULES: dict[str, Rule] = {
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _integer,
    "ConvInteger": _integer,
    "QLinearConv": _linear,
    "QLinearMatMul": _linear,
    "QGemm": _linear,
    "MatMulIntegerToFloat": _integer_to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "QAttention": _attention,
}
