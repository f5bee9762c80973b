"""Finds the norms that a model writes by hand: a square, its mean or sum, and a root.

A square overflows fp16 from 256 on, and often only rare inputs get there, as a few tokens do in
T5. No measured range would show that, so these nodes are found by their form.
"""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import constant
from enginesmith.doctor.graph.operators import ARITHMETIC, CASTS, READS_SHAPE, REORDERS, named
from enginesmith.doctor.precision.ranges import is_fp32

_SQUARING_SUMS = {"ReduceSumSquare", "ReduceL2"}
_SUMS = {"ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool", *_SQUARING_SUMS}
_COPIES = CASTS | {"Identity"}
_CARRIERS = ARITHMETIC | CASTS | REORDERS
_CARRIERS |= named("Expand Sqrt Reciprocal Pow Max Min Clip Relu Abs Neg Where Pad")
# From a square to its sum. A longer way would be the model's main stream.
_MOST_STEPS = 4


def norm_nodes(graph: ir.Graph) -> set[ir.Node]:
    statistics = _statistics(graph)
    found = {node for node in graph if node.op_type in _SQUARING_SUMS}
    for square in filter(_is_power, graph):
        if way := _way_to_sums(square, _MOST_STEPS):
            found |= way
            centring = _source(square.inputs[0]).producer()
            if centring is not None and centring.op_type == "Sub":
                means = statistics.intersection(centring.predecessors())
                found |= {centring, *means} if means else set()
    pending = list(found & statistics)
    while pending:
        node = pending.pop()
        joined = statistics.intersection((*node.predecessors(), *node.successors())) - found
        pending += joined
        # What divides by the root, or multiplies by its reciprocal, ends the norm.
        found |= joined | {one for one in node.successors() if one.op_type in ("Mul", "Div")}
    return found


def _statistics(graph: ir.Graph) -> set[ir.Node]:
    """Returns the sums, and what is computed from only sums, weights and sizes."""
    found: set[ir.Node] = set()
    fixed: set[ir.Node | None] = set()
    for node in graph:
        read = [value for value in node.inputs if value and not value.is_initializer()]
        varying = [value for value in read if value.producer() not in fixed]
        if node.op_type in READS_SHAPE or not varying:
            fixed.add(node)
        elif node.op_type in _SUMS or (
            node.op_type in _CARRIERS
            and all(value.producer() in found for value in varying if is_fp32(value))
            and any(map(is_fp32, varying))
        ):
            found.add(node)
    return found


def _is_power(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        exponent = constant(_source(node.inputs[1]))
        return exponent is None or bool((exponent > 1).any())
    return node.op_type == "Mul" and _source(node.inputs[0]) is _source(node.inputs[1])


def _way_to_sums(node: ir.Node, steps: int) -> set[ir.Node]:
    """Returns the nodes from this one to each sum that it soon reaches, if there is any."""
    if node.op_type in _SUMS:
        return {node}
    if not steps or node.op_type not in _CARRIERS:
        return set()
    rest = set().union(*(_way_to_sums(user, steps - 1) for user in node.successors()))
    return {node, *rest} if rest else set()


def _source(value: ir.Value | None) -> ir.Value:
    assert value is not None
    node = value.producer()
    return _source(node.inputs[0]) if node is not None and node.op_type in _COPIES else value
