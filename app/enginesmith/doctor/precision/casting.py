"""Turns the chosen nodes to fp16, with a Cast wherever the two precisions meet."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Type, subgraphs
from enginesmith.doctor.graph.evaluation import sources
from enginesmith.doctor.precision.ranges import is_fp32
from enginesmith.doctor.precision.selection import INDIFFERENT, takes_half

_TINIEST = np.finfo(np.float16).smallest_subnormal


def lower(model: ir.Model, staying: Collection[ir.Node]) -> None:
    """The graph's inputs and outputs keep their names and types."""
    graph = model.graph
    floats = {
        value for node in graph for value in (*sources(node), *node.outputs) if is_fp32(value)
    }
    editor = Editor(model)
    twins: dict[ir.Value, ir.Value] = {}

    def as_type(value: ir.Value, dtype: Type) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value not in twins:
            editor.after(value)
            twins[value] = (
                _half(editor, value) if value.is_initializer() else editor.cast(value, dtype)
            )
        return twins[value]

    for node in list(graph):
        is_half = node not in staying
        for index, value in enumerate(node.inputs):
            if value in floats and value is not None and node.op_type not in INDIFFERENT:
                half = is_half and takes_half(model, node, index)
                node.replace_input_with(index, as_type(value, Type.FLOAT16 if half else Type.FLOAT))
        for inner in (inner for body in subgraphs(node) for inner in body.all_nodes()):
            for index, value in enumerate(inner.inputs):
                if value in floats and value is not None:
                    inner.replace_input_with(index, as_type(value, Type.FLOAT))
        if is_half:
            _lower_outputs(node, floats)

    for position, value in enumerate(graph.outputs):
        if value in floats and value.dtype == Type.FLOAT16:
            twin = as_type(value, Type.FLOAT)
            value.name, twin.name, twin.shape = (
                editor.name(f"{value.name}/fp16"),
                value.name,
                value.shape,
            )
            graph.outputs[position] = twin


def _lower_outputs(node: ir.Node, floats: Collection[ir.Value]) -> None:
    for index, value in enumerate(node.outputs):
        # A normalization's mean and deviation are fp32 whatever it is given.
        if value in floats and not (
            index and node.op_type.endswith("LayerNormalization") and index < 3
        ):
            value.type = ir.TensorType(Type.FLOAT16)
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", int(Type.FLOAT16))


def _half(editor: Editor, weight: ir.Value) -> ir.Value:
    """Converted only as it is written, so that one weight at a time is in memory."""
    source = weight.const_value
    assert source is not None
    assert weight.graph is not None
    name = editor.name(f"{weight.name}/fp16")

    def convert() -> ir.TensorProtocol:
        data = source.numpy()
        if data.size == 1 and 0 < abs(data.item()) < _TINIEST:
            data = np.full_like(
                data, np.copysign(_TINIEST, data.item())
            )  # An epsilon must not be 0.
        return ir.tensor(np.asarray(data, np.float16), name=name)

    shape = ir.Shape(source.shape.numpy())
    tensor = ir.LazyTensor(convert, Type.FLOAT16, shape, name=name)
    value = ir.val(name, Type.FLOAT16, shape, const_value=tensor)
    weight.graph.register_initializer(value)
    return value
