"""Makes float32 stand-ins for graphs that ONNX Runtime cannot run on a CPU, or runs coarsely."""

from collections.abc import Collection, Iterable

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

HALF_TYPES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
_SUFFIX = "__stored"


def compute_in_float32(model: ModelProto, types: Collection[int]) -> None:
    """Weights stay as they are stored, and are cast when they are read."""
    _convert(model.graph, types)


def drop_accuracy_levels(model: ModelProto) -> None:
    """Stops each MatMulNBits from rounding its input, as TensorRT does not round it."""
    _reset_accuracy(model.graph.node)
    for function in model.functions:
        _reset_accuracy(function.node)


def _reset_accuracy(nodes: Iterable[NodeProto]) -> None:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        _reset_accuracy(attribute.g.node)
        if attribute.name == "accuracy_level":
            attribute.i = 0


def _convert(graph: GraphProto, types: Collection[int]) -> None:
    nodes = []
    stored = {tensor.name for tensor in graph.initializer if tensor.data_type in types}
    for tensor in graph.initializer:
        if tensor.name in stored:
            nodes.append(_cast(tensor.name))
            tensor.name += _SUFFIX
    for value in graph.input:
        value.name += _SUFFIX if value.name in stored else ""
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in types and not value.name.endswith(_SUFFIX):
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        nodes.append(node)
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype", "softmax_precision") and attribute.i in types:
                attribute.i = TensorProto.FLOAT
            elif attribute.HasField("g"):
                _convert(attribute.g, types)
            elif attribute.HasField("t") and attribute.t.data_type in types:
                nodes.append(_cast(node.output[0]))
                node.output[0] += _SUFFIX
    converted = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(converted.node)


def _cast(name: str) -> NodeProto:
    return helper.make_node("Cast", [name + _SUFFIX], [name], to=TensorProto.FLOAT)
