"""Unpacks the weights that ONNX Runtime quantizes in blocks, as published q4 files hold them."""

import numpy as np
import onnx_ir as ir

from enginesmith.core.fixes import advise
from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import (
    Editor,
    Unsupported,
    attribute,
    optional,
    required,
    required_constant,
)
from enginesmith.doctor.repairs.fused.layers import add
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, Rule, apply_rules


def dequantize(model: ir.Model, blamed: Blamed) -> list[Place]:
    rules: dict[str, Rule] = {"MatMulNBits": _product, "GatherBlockQuantized": _lookup}
    return apply_rules(model, rules, blamed, "com.microsoft")


def _product(edit: Editor, node: ir.Node) -> Results:
    rows, width = attribute(node, "N"), attribute(node, "K")
    packed = required_constant(required(node, 1)).reshape(rows, -1)
    blocks = np.arange(width) // attribute(node, "block_size")
    if groups := optional(node, 4):
        blocks = required_constant(groups)[:width]
    weights = _in_floats(node, _unpacked(node, packed)[:, :width], blocks, packed)
    product = edit.op("MatMul", required(node, 0), edit.const(weights.T))
    return [add(edit, product, optional(node, 5))]


def _lookup(edit: Editor, node: ir.Node) -> Results:
    packed = required_constant(required(node, 0))
    if attribute(node, "quantize_axis", 1) not in (-1, packed.ndim - 1):
        raise Unsupported("its blocks do not lie along the last axis")
    levels = _unpacked(node, packed.reshape(-1, packed.shape[-1]))
    blocks = np.arange(levels.shape[1]) // attribute(node, "block_size", 128)
    table = _in_floats(node, levels, blocks, packed).reshape(*packed.shape[:-1], -1)
    axis = attribute(node, "gather_axis", 0)
    return [edit.op("Gather", edit.const(table), required(node, 1), axis=axis)]


def _in_floats(node: ir.Node, levels: Array, blocks: Array, packed: Array) -> Array:
    """Dequantizes the rows of `levels`. For each column, `blocks` has the number of its block."""
    scales = required_constant(required(node, 2)).reshape(len(levels), -1)
    weights = levels.astype(np.float32)
    if zeros := optional(node, 3):
        stored = required_constant(zeros).reshape(len(levels), -1)
        weights -= _unpacked(node, stored).astype(np.float32)[:, blocks]
    elif packed.dtype == np.uint8:
        weights -= 2 ** (attribute(node, "bits", 4) - 1)
    weights *= scales.astype(np.float32)[:, blocks]
    return weights.astype(scales.dtype, copy=False)


def _unpacked(node: ir.Node, rows: Array) -> Array:
    """Splits bytes into their numbers, lowest bits first. Other types hold one number each."""
    if rows.dtype != np.uint8:
        return rows
    bits = attribute(node, "bits", 4)
    if 8 % bits:
        raise Unsupported("its numbers cross the ends of bytes")
    numbers: Array = (rows[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return numbers.reshape(len(rows), -1)


REPAIR = Repair(
    "weights_dequantized",
    dequantize,
    "TensorRT cannot read the packed weights of {places}, so they are now stored as floats. The "
    "answers are the same, but the engine is as large and as fast as the float model's.",
    advise("Upload the float model with {}, which is more exact.", precision="fp16"),
    severity="warning",
)
