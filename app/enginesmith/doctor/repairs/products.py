"""Splits fp32 products into three, so that a GPU's TF32 arithmetic gives fp32's precision."""

import onnx_ir as ir

from enginesmith.core.fixes import offer
from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    required,
    type_of,
)
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
# TF32 drops the last 13 of fp32's 24 bits.
_SHIFT = 2**13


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
    lefts = left_head, edit.op("Sub", left, left_head), left_head
    rights = right_head, right, edit.op("Sub", right, right_head)
    if node.op_type == "Conv" and attribute(node, "group", 1) == 1:
        # One convolution adds them up, over three times the channels.
        joined = (edit.op("Concat", *parts, axis=1) for parts in (lefts, rights))
        return [product(*joined, *bias)]
    rest = edit.op("Add", *map(product, lefts[1:], rights[1:]))
    return [edit.op("Add", product(left_head, right_head, *bias), rest)]


def _head(edit: Editor, value: ir.Value) -> ir.Value:
    # A sum with a far larger number loses the last bits. The product is exact, so a fused
    # multiply-add changes nothing.
    large = edit.op("Mul", value, edit.const(_SHIFT, Type.FLOAT))
    return edit.op("Sub", edit.op("Add", value, large), large)


REPAIR = Repair(
    "products_split",
    split,
    "This model amplifies the rounding of a GPU, which multiplies fp32 as TF32. So each of "
    "{places} is now three products that keep fp32's precision, and take three times as long.",
    offer("For speed at a larger error, raise tolerance, or use {}.", precision="fp16"),
    "warning",
)
