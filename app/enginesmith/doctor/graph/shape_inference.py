"""Types and shapes, worked out afresh from the inputs, since declared ones are often stale."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from enginesmith.doctor.graph.editing import Type, attribute, nodes_of

_SEQUENCE_MAKERS = {
    *("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SplitToSequence")
}


def infer(model: ir.Model) -> None:
    declared = [(value, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]
    for node in nodes_of(model):
        for value in node.outputs:
            value.shape = None
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for value, shape in declared:
        if shape is not None:
            value.shape = shape
    _carry_types(model)


def tidy(model: ir.Model) -> None:
    """Drop what no output needs, and inner shapes, which a rewrite may have made wrong."""
    for graph in reversed(list(model.graphs())):
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                _remove(node)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]
        for node in graph:
            for value in node.outputs:
                if graph is not model.graph or not value.is_graph_output():
                    value.shape = None
    used = {node.domain for node in nodes_of(model)} | {""}
    for domain in set() if model.functions else set(model.opset_imports) - used:
        del model.opset_imports[domain]


def _remove(node: ir.Node) -> None:
    assert node.graph is not None
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            for inner in attr.as_graph().all_nodes():
                for index in range(len(inner.inputs)):
                    inner.replace_input_with(index, None)
    node.graph.remove(node, safe=True)


def _carry_types(model: ir.Model) -> None:
    """ONNX's inference stops at an operator that it does not know. Types can go on past it."""
    for node in nodes_of(model):
        for index, value in enumerate(node.outputs):
            if value.type is None and (dtype := _output_type(model, node, index)):
                value.dtype = dtype
            # onnx_ir 1.0 takes over only the element type of an inferred sequence.
            if node.op_type in _SEQUENCE_MAKERS and isinstance(value.type, ir.TensorType):
                value.type = ir.SequenceType(value.type)


def schema_of(model: ir.Model, node: ir.Node) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op_type, model.opset_imports[node.domain], node.domain)
    except (onnx.defs.SchemaError, KeyError):
        return None


def _output_type(model: ir.Model, node: ir.Node, index: int) -> Type | None:
    types = [value.dtype if value is not None else None for value in node.inputs]
    if node.op_type == "Cast":
        return Type(attribute(node, "to"))
    if node.op_type in ("Constant", "ConstantOfShape"):
        return getattr(attribute(node, "value"), "dtype", None)
    if node.op_type.endswith("uantizeLinear") and len(types) > 1:
        return types[1] if node.op_type[0] == "D" else [*types, None][2] or Type.UINT8
    if node.op_type.endswith("EmbedLayerNormalization") and index == 1:
        return Type.INT32
    if node.op_type in ("QLinearConcat", "QGemm"):
        return [*types, None, None][1 if node.op_type == "QLinearConcat" else 8] or Type.FLOAT
    schema = schema_of(model, node)
    if schema is None:
        if node.op_type.startswith("QLinear"):
            return types[0]
        return next((dtype for dtype in types if dtype and dtype.is_floating_point()), None)
    formal = schema.outputs[min(index, len(schema.outputs) - 1)]
    if len(formal.types) == 1:
        name = next(iter(formal.types)).removeprefix("tensor(").removesuffix(")")
        return Type.__members__.get(name.upper())
    if not formal.is_homogeneous:
        return None
    pairs = zip(schema.inputs, types, strict=False)
    return next((dtype for given, dtype in pairs if given.type_str == formal.type_str), None)
