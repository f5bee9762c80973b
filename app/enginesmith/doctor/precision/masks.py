"""Shrinks attention masks, whose huge negative fill only has to vanish in the next Softmax."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, attribute, constant
from enginesmith.doctor.graph.operators import ARITHMETIC, CASTS, MOVES, READS_SHAPE, named
from enginesmith.doctor.precision.ranges import Ranges, Span, is_fp32

# fp16 has room to add any score to it, and swallows ordinary scores as fp32's lowest value does.
FILL = -49152.0
_LARGEST_SCORE = 2**14 - 2**6
_ENDS = READS_SHAPE | named("Softmax Exp Sigmoid Attention MultiHeadAttention")
_CARRIERS = ARITHMETIC | CASTS | MOVES
_CARRIERS |= named("Sum Where Min Max Clip ReduceMax Pad Trilu ScatterND ConstantOfShape")


def shrink_fills(model: ir.Model, ranges: Ranges) -> None:
    """Raises each fill that reaches only a Softmax to FILL, in the graph and in `ranges`."""
    editor = Editor(model)
    shrunk: set[ir.Value] = set()
    unsafe: set[ir.Value] = set()
    for node in list(model.graph):
        stored = [i for i, value in enumerate(node.inputs) if _is_fill(value, ranges)]
        tensor = attribute(node, "value") if node.op_type == "ConstantOfShape" else None
        is_filled = is_fp32(node.outputs[0]) and tensor and -np.inf < tensor.numpy().item() < FILL
        if not stored and not is_filled:
            continue
        reached, ends_well = _reach(node, ranges)
        if not ends_well:
            unsafe |= reached
            continue
        shrunk |= reached
        editor.before(node)
        if is_filled:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor([FILL], ir.DataType.FLOAT))
        for index in stored:
            old = node.inputs[index]
            data = constant(old)
            assert old is not None
            assert data is not None
            new = editor.const(np.where(np.isinf(data), data, np.maximum(data, FILL)))
            ranges[new] = Span(0.0, ranges[old].high)
            node.replace_input_with(index, new)
    for value in shrunk - unsafe:
        ranges[value] = Span(0.0, ranges.get(value, Span()).high)


def _is_fill(value: ir.Value | None, ranges: Ranges) -> bool:
    return value is not None and value.is_initializer() and ranges.get(value, Span()).low < FILL


def _reach(start: ir.Node, ranges: Ranges) -> tuple[set[ir.Value], bool]:
    """Returns the values that carry the fill, and whether its size never matters in the end."""
    reached: set[ir.Value] = set()
    pending = [start]
    ends_well = True
    while pending:
        node = pending.pop()
        if node.op_type in _ENDS:
            continue
        if node.op_type not in _CARRIERS or node.graph is not start.graph:
            ends_well = False
            continue
        for value in set(node.outputs) - reached:
            reached.add(value)
            is_small = ranges.get(value, Span()).high < _LARGEST_SCORE
            ends_well &= is_small and not value.is_graph_output()
            pending += value.consumers()
    return reached, ends_well
