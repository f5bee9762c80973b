"""Values that never change, but that the graph computes."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Unsupported,
    attribute,
    constant,
    is_used,
    nodes_of,
    subgraphs,
)
from enginesmith.doctor.graph.evaluation import Evaluation, sources
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

_ROUNDS = 8
_SMALL = 64
_LARGEST = 2**27
# Folding a quantized weight would turn its layer into a float one.
_NEVER = ("Random", "Bernoulli", "Multinomial", "Dropout", "QuantizeLinear", "DequantizeLinear")


def fold(model: ir.Model, blamed: Blamed) -> list[Place]:
    """Store shapes, indices and other small values, and all that blamed operators need."""
    places: list[Place] = []
    for _ in range(_ROUNDS):  # Stored shapes let inference see more shapes.
        found = _fold_values(model, blamed) + _take_branches(model)
        if not found:
            break
        places += found
        tidy(model)
        infer(model)
    return [place for place in places if place.op in blamed] or places


def _fold_values(model: ir.Model, blamed: Blamed) -> list[Place]:
    values = Evaluation(model)
    fixed: set[ir.Value] = set()
    computed = []
    for node in nodes_of(model):
        sizes = _fixed_sizes(node)
        if sizes is not None:
            values.known[node.outputs[0]] = np.array(sizes, np.int64)
        if sizes is not None or _is_fixed(node, fixed):
            fixed.update(node.outputs)
            if node.op_type != "Constant":
                computed.append(node)

    editor = Editor(model)
    places = []
    for node in computed:
        for value in node.outputs:
            users = [user for user in value.consumers() if not fixed.issuperset(user.outputs)]
            culprit = next((one for one in (*users, node) if one.op_type in blamed), None)
            if not (users or value.is_graph_output()) or not (culprit or _is_small(value)):
                continue
            try:
                data = values[value]
            except Unsupported:
                continue
            if isinstance(data, np.ndarray):
                places.append(Place.of(culprit or node))
                editor.before(node)
                stored = editor.const(data)
                if value.is_graph_output():
                    editor.hand_over(value, editor.op("Identity", stored))
                else:
                    value.replace_all_uses_with(stored)
    return places


def _is_fixed(node: ir.Node, fixed: set[ir.Value]) -> bool:
    inner = [inner for graph in subgraphs(node) for inner in graph.all_nodes()]
    if any(one.op_type.startswith(_NEVER) for one in (node, *inner)):
        return False
    if any((_elements(value) or 0) > _LARGEST for value in node.outputs):
        return False
    if node.op_type == "Identity" and node.outputs[0].is_graph_output():
        source = node.inputs[0]
        if source is not None and source.is_initializer():
            return False  # This is how a stored value becomes an output.
    return all(value in fixed or value.is_initializer() for value in sources(node))


def _fixed_sizes(node: ir.Node) -> list[int] | int | None:
    """The result of a node that reads only the fixed part of a shape."""
    source = node.inputs[0] if node.inputs else None
    reader = source.producer() if source is not None else None
    if node.op_type == "Size" and source is not None:
        return _elements(source)
    if node.op_type == "Shape":
        sizes = _sizes(node)
    elif node.op_type == "Gather" and reader is not None and reader.op_type == "Shape":
        sizes, indices = _sizes(reader), constant(node.inputs[1])
        if sizes is None or indices is None or np.abs(indices).max(initial=0) >= len(sizes):
            return None
        sizes = sizes[indices]
    else:
        return None
    return None if sizes is None or (sizes < 0).any() else sizes.tolist()


def _sizes(node: ir.Node) -> np.typing.NDArray[np.int64] | None:
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    if shape is None:
        return None
    sizes = np.array([size if isinstance(size, int) else -1 for size in shape], np.int64)
    return sizes[attribute(node, "start") : attribute(node, "end")]


def _elements(value: ir.Value) -> int | None:
    if value.shape is None or not value.shape.is_static():
        return None
    return int(np.prod(value.shape.numpy()))


def _is_small(value: ir.Value) -> bool:
    elements = _elements(value)
    if elements is None:
        return value.dtype is not None and not value.dtype.is_floating_point()
    return elements <= _SMALL


def _take_branches(model: ir.Model) -> list[Place]:
    editor = Editor(model)
    places = []
    for node in reversed(nodes_of(model)):  # Inner ones first, as outer ones are copied.
        condition = constant(node.inputs[0]) if node.op_type == "If" else None
        if condition is not None and any(map(is_used, node.outputs)):
            places.append(Place.of(node))
            branch = attribute(node, "then_branch" if condition.item() else "else_branch")
            editor.before(node)
            editor.replace(node, editor.inline(branch, []))
    return places


REPAIR = Repair(
    "constants_folded",
    fold,
    "TensorRT needs stored values where the graph computed them from constants or fixed shapes, "
    "at {places}. They were computed once and stored.",
    "Fold constants when you export: torch.onnx.export(..., dynamo=True, optimize=True), "
    "or run onnxscript.optimizer.optimize on the file.",
)
