"""Splits fp32 products into three, so that a GPU's TF32 arithmetic gives fp32's precision."""

import onnx_ir as ir

from enginesmith.core.fixes import offer
from enginesmith.doctor.graph.editing import Editor, Type, Unsupported, required, type_of
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
_LARGEST_HALF = 65504.0


def split(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, dict.fromkeys(_PRODUCTS, _in_three), _PRODUCTS)


def _in_three(edit: Editor, node: ir.Node) -> Results:
    """Multiplies the operands' first 11 bits, which TF32 keeps, apart from the rest."""
    left, right, bias = required(node, 0), required(node, 1), node.inputs[2:]
    if type_of(left) != Type.FLOAT or (bias and node.op_type == "Einsum"):
        raise Unsupported("it is no product of two fp32 tensors")

    def product(*operands: ir.Value | None) -> ir.Value:
        return edit.op(node.op_type, *operands, **node.attributes)

    left_head, right_head = _head(edit, left), _head(edit, right)
    left_rest, right_rest = edit.op("Sub", left, left_head), edit.op("Sub", right, right_head)
    rest = edit.op("Add", product(left_rest, right), product(left_head, right_rest))
    return [edit.op("Add", product(left_head, right_head, *bias), rest)]


def _head(edit: Editor, value: ir.Value) -> ir.Value:
    # fp16 has the mantissa of TF32. What lies beyond its range stays in the rest.
    within = edit.clip(value, -_LARGEST_HALF, _LARGEST_HALF, Type.FLOAT)
    return edit.cast(edit.cast(within, Type.FLOAT16), Type.FLOAT)


REPAIR = Repair(
    "products_split",
    split,
    "This model amplifies the rounding of a GPU, which multiplies fp32 as TF32. So each of "
    "{places} is now three products that keep fp32's precision, and take three times as long.",
    offer("For speed at a larger error, raise tolerance, or use {}.", precision="fp16"),
    "warning",
)
