"""Chooses the nodes that must stay in fp32."""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import Type, attribute, subgraphs
from enginesmith.doctor.graph.operators import READS_SHAPE
from enginesmith.doctor.graph.shape_inference import schema_of
from enginesmith.doctor.precision.ranges import Ranges, Span, is_fp32
from enginesmith.doctor.repairs.repair import STAYS_IN_FP32

FP16_MAX = 65504.0
# Real inputs go further than the few that were tried.
HEADROOM = 4
_SMALLEST_NORMAL = 2.0**-14
_LARGEST_EXACT_INTEGER = 2048
HALF = "tensor(float16)"

# These take either type, so they never hold a value in fp32 or ask for a cast.
INDIFFERENT = READS_SHAPE | {"Cast"}
# ONNX Runtime's operators that TensorRT reads too, and that ONNX has no schema for.
_ALSO_HALF = {
    *("Gelu", "LayerNormalization", "MultiHeadAttention"),
    *("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
# They square, exponentiate or keep a running sum inside, where no range can be seen.
_WIDE_INSIDE = {
    *("ReduceL2", "ReduceLogSumExp", "ReduceLogSum", "LpNormalization", "LpPool", "GlobalLpPool"),
    *("MeanVarianceNormalization", "LRN", "CumSum", "STFT", "DFT"),
}
# Their output's type comes from an attribute, or they work in pixel coordinates.
_FIXED_TYPE = ("Random", "EyeLike", "Bernoulli", "Range", "RoiAlign", "NonMaxSuppression")
_SCALING = ("Mul", "Div", "MatMul", "Pow")


def fp32_by_kind(model: ir.Model) -> set[ir.Node]:
    """Finds the nodes that stay whatever the weights: shape arithmetic, or with no fp16 form."""
    staying = set()
    from_shapes: set[ir.Value] = set()
    for node in model.graph:
        inputs = [value for value in node.inputs if value and not value.is_initializer()]
        if node.op_type in READS_SHAPE or (inputs and from_shapes.issuperset(inputs)):
            from_shapes.update(node.outputs)
            staying.add(node)
        elif STAYS_IN_FP32 in node.metadata_props or not _has_half_form(model, node):
            staying.add(node)
    return staying


def _has_half_form(model: ir.Model, node: ir.Node) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
    if not all(isinstance(value.type, ir.TensorType) for value in values):
        return False
    if subgraphs(node) or node.op_type in _WIDE_INSIDE or node.op_type.startswith(_FIXED_TYPE):
        return False
    schema = schema_of(model, node)
    if schema is None:
        return node.op_type in _ALSO_HALF
    if node.op_type == "Cast":
        return True
    tied = {formal.type_str for formal in schema.inputs if HALF in formal.types}
    return all(
        schema.outputs[min(index, len(schema.outputs) - 1)].type_str in tied
        for index, value in enumerate(node.outputs)
        if is_fp32(value) and (value.uses() or value.is_graph_output())
    )


def takes_half(model: ir.Model, node: ir.Node, index: int) -> bool:
    """Tells whether an input may be fp16. Resize, for one, takes fp16 data and fp32 scales."""
    schema = schema_of(model, node)
    if schema is None:
        return True
    return HALF in schema.inputs[min(index, len(schema.inputs) - 1)].types and not (
        node.op_type == "Resize" and index > 0
    )


def overflowing(ranges: Ranges, headroom: float) -> dict[ir.Node, float]:
    """Finds the nodes that make or read a value too large for fp16, with its size."""
    found: dict[ir.Node, float] = {}
    for value, span in ranges.items():
        if span.peak * (1 if value.is_initializer() else headroom) > FP16_MAX:
            for node in _touching(value):
                found[node] = max(found.get(node, 0.0), span.peak)
    return found


def imprecise(model: ir.Model, ranges: Ranges) -> set[ir.Node]:
    """Finds the nodes whose values would all but vanish, or are indices that fp16 would round."""
    found = set()
    for value, span in ranges.items():
        if 0 < span.peak < _SMALLEST_NORMAL:
            nodes = _touching(value)
            found |= {one for one in nodes if value.producer() or one.op_type in _SCALING}
    pending = [
        node
        for node in model.graph
        if node.op_type == "Cast" and Type(attribute(node, "to")).is_integer()
    ]
    while pending:
        for value in filter(None, pending.pop().inputs):
            source = value.producer()
            is_large = ranges.get(value, Span()).peak > _LARGEST_EXACT_INTEGER
            if is_large and source is not None and source not in found:
                found.add(source)
                pending.append(source)
    return found


def _touching(value: ir.Value) -> list[ir.Node]:
    users = [node for node in value.consumers() if node.op_type not in READS_SHAPE]
    return [*filter(None, [value.producer()]), *users]
