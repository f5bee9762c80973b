"""The first difference between two models, other than the values of their weights."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, ValueInfoProto

_INT64 = 7
# Integer tensors up to this size are shapes, axes and counts, which a compiler builds in.
_STRUCTURAL_ELEMENTS = 16
_TYPES = {1: "float32", 2: "uint8", 3: "int8", 6: "int32", 7: "int64", 9: "bool", 10: "float16"}
_TYPES |= {11: "float64", 16: "bfloat16"}

Facts = Iterator[tuple[str, object]]


def first_difference(old: ModelProto, new: ModelProto) -> str | None:
    # Every list is preceded by its length, so the two stay in step up to the first difference.
    for (subject, before), (_, after) in zip(_model(old), _model(new), strict=False):
        if before != after:
            return f"{subject} was {str(before)[:300]} and is now {str(after)[:300]}"
    return None


def _model(model: ModelProto) -> Facts:
    opsets = {opset.domain or "ai.onnx": opset.version for opset in model.opset_import}
    yield from _graph(model.graph, "")
    yield "the opset", opsets
    yield "the number of functions", len(model.functions)
    for function in sorted(model.functions, key=lambda f: (f.domain, f.name, f.overload)):
        yield "a function", (function.name, list(function.input), list(function.output))
        yield from _nodes(function.node, f" in function '{function.name}'")


def _graph(graph: GraphProto, place: str) -> Facts:
    weights = {tensor.name: tensor for tensor in graph.initializer}
    weights |= {sparse.values.name: sparse.values for sparse in graph.sparse_initializer}
    for kind, values in (("input", graph.input), ("output", graph.output)):
        edge = [value for value in values if kind == "output" or value.name not in weights]
        yield f"the list of {kind}s{place}", [value.name for value in edge]
        for value in edge:
            yield f"{kind} '{value.name}'{place}", _declaration(value)
    yield from _nodes(graph.node, place)
    used = {name for node in graph.node for name in node.input}
    yield f"the number of weights{place}", len(weights)
    for name in sorted(weights, key=lambda name: (name not in used, name)):
        yield f"the name of a weight{place}", f"'{name}'"
        yield f"weight '{name}'{place}", _tensor(weights[name])


def _nodes(nodes: Any, place: str) -> Facts:
    for index, node in enumerate(nodes):
        op = f"{node.domain}.{node.op_type}".removeprefix("ai.onnx.").lstrip(".")
        yield f"node {index}{place}", f"{op} '{node.name}'"
        subject = f"node '{node.name or index}' ({op}){place}"
        yield f"the input list of {subject}", list(node.input)
        yield f"the output list of {subject}", list(node.output)
        attributes = sorted(node.attribute, key=lambda attribute: attribute.name)
        yield f"the attribute list of {subject}", [attribute.name for attribute in attributes]
        for attribute in attributes:
            yield from _attribute(attribute, f"attribute '{attribute.name}' of {subject}")
    yield f"node {len(nodes)}{place}", "absent"


def _attribute(attribute: AttributeProto, subject: str) -> Facts:
    yield f"the type of {subject}", (attribute.type, len(attribute.graphs))
    if attribute.HasField("t"):
        yield subject, _tensor(attribute.t)
    elif attribute.HasField("g") or attribute.graphs:
        for graph in attribute.graphs or [attribute.g]:
            yield from _graph(graph, f" in {subject}")
    else:
        fields = attribute.ListFields()
        ignored = ("name", "type", "doc_string")
        yield subject, " ".join(str(value) for f, value in fields if f.name not in ignored)


def _declaration(value: ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    return f"{_type_name(tensor.elem_type)} {sizes}"


def _tensor(tensor: TensorProto) -> str:
    text = f"{_type_name(tensor.data_type)} {list(tensor.dims)}"
    if tensor.data_type == _INT64 and math.prod(tensor.dims) <= _STRUCTURAL_ELEMENTS:
        raw = struct.unpack_from(f"<{len(tensor.raw_data) // 8}q", tensor.raw_data)
        text += f" holding {list(raw or tensor.int64_data)}"
    return text


def _type_name(data_type: int) -> str:
    return _TYPES.get(data_type, f"type {data_type}")
