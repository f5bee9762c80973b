"""Which masks' places a value lists, and whether two masks are one."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import constant
from enginesmith.doctor.graph.evaluation import sources

# How far back two masks are compared, if the graph computes the same one twice.
_DEEPEST = 4


def searches(value: ir.Value) -> set[ir.Node]:
    """The nearest NonZero nodes that `value` is computed from."""
    seen: set[ir.Node] = set()
    pending = [value]
    while pending:
        if (node := pending.pop().producer()) and node not in seen:
            seen.add(node)
            pending += [] if node.op_type == "NonZero" else sources(node)
    return {node for node in seen if node.op_type == "NonZero"}


def is_same(left: ir.Value | None, right: ir.Value | None, depth: int = _DEEPEST) -> bool:
    if left is right or left is None or right is None:
        return left is right
    if (a := constant(left)) is not None and (b := constant(right)) is not None:
        return bool(np.array_equal(a, b))
    one, other = left.producer(), right.producer()
    if not (depth and one and other) or one.op_type.startswith(("Random", "Bernoulli")):
        return False
    return _form(left, one) == _form(right, other) and all(
        is_same(a, b, depth - 1) for a, b in zip(one.inputs, other.inputs, strict=True)
    )


def _form(value: ir.Value, node: ir.Node) -> object:
    attributes = {name: one.value for name, one in node.attributes.items()}
    return node.op_identifier(), attributes, len(node.inputs), value.index()
