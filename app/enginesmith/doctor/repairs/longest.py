"""Takes `lengths.max()` from the shape of the padded input, which TensorRT knows before a run."""

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from enginesmith.doctor.graph.operators import ELEMENTWISE, RESHAPES

_KEEPING_ROWS = ELEMENTWISE | RESHAPES


def read_longest_from_shape(model: ModelProto, axes: Mapping[str, tuple[str, int]]) -> None:
    """Reads the longest length from an input's shape.

    `axes` gives, by input of lengths, the input and axis that its rows are padded along.
    """
    for lengths, (padded, axis) in axes.items():
        _rewrite(model.graph, lengths, padded, axis)


def _rewrite(graph: GraphProto, lengths: str, padded: str, axis: int) -> None:
    """Repeats the arithmetic on the lengths, such as a subsampling, on the padded size."""
    kind = next(value for value in graph.input if value.name == lengths).type.tensor_type
    shape, index, size, longest = (
        f"{lengths}__{part}" for part in ("padded_shape", "padded_axis", "padded_size", "longest")
    )
    picked = np.full((1,) * len(kind.shape.dim), axis, np.int64)
    added = [
        helper.make_node("Shape", [padded], [shape]),
        helper.make_node("Constant", [], [index], value=numpy_helper.from_array(picked)),
        helper.make_node("Gather", [shape, index], [size]),
        helper.make_node("Cast", [size], [longest], to=kind.elem_type),
    ]
    nodes, twins, needed = list(added), {lengths: longest}, set[str]()
    for node in graph.node:
        if node.op_type == "ReduceMax" and node.input[0] in twins:
            node.input[0] = twins[node.input[0]]
            needed.add(node.input[0])
        elif node.op_type in _KEEPING_ROWS and not twins.keys().isdisjoint(node.input):
            twins[node.output[0]] = f"{node.output[0]}__{longest}"
            nodes.append(_twin(node, twins))
        nodes.append(node)
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output) or not set(node.output) & set(twins.values()):
            needed.update(node.input)
            kept.append(NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(reversed(kept))


def _twin(node: NodeProto, twins: Mapping[str, str]) -> NodeProto:
    inputs = [twins.get(name, name) for name in node.input]
    twin = helper.make_node(node.op_type, inputs, [twins[node.output[0]]])
    twin.attribute.extend(node.attribute)
    return twin
