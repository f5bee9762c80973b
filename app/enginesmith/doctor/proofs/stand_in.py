"""A float32 stand-in for a graph in a type for which ONNX Runtime lacks most CPU kernels."""

from collections.abc import Collection

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

_SUFFIX = "__stored"


def compute_in_float32(model: ModelProto, types: Collection[int]) -> None:
    """Weights stay as they are stored, and are cast when they are read."""
    _convert(model.graph, types)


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
            if attribute.name in ("to", "dtype") and attribute.i in types:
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
