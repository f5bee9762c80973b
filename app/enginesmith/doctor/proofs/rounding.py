"""The upload with the rounding of a GPU, to measure how far that alone moves its answers."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Editor, Type, nodes_of
from enginesmith.doctor.graph.shape_inference import infer

# The operands that TF32 and fp16 keep 11 bits of. Quantizing turns that into whole steps.
_OPERANDS = dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "FusedConv"), 2)
_OPERANDS |= dict.fromkeys(("LSTM", "GRU", "RNN"), 3)
_OPERANDS |= dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear"), 1)
# What a transformer amplifies most: its attention scores and its residual stream.
_STORED_IN_HALF = dict.fromkeys(("Softmax", "LayerNormalization"), 1) | {"Add": 2}
# With c = x * (2^13 + 1), c - (c - x) is x without the last 13 of its 24 bits.
_SPLITTER = 2**13 + 1


def with_rounded_products(source: Path, target: Path, is_half: bool) -> Path | None:
    """None if the graph has no such product. With `is_half`, sums are stored rounded too."""
    model = graph_files.load(source)
    if model.functions:
        InlinePass()(model)
    infer(model)
    editor, is_changed = Editor(model), False
    operands = _OPERANDS | (_STORED_IN_HALF if is_half else {})
    for node in nodes_of(model):
        for index, value in enumerate(node.inputs[: operands.get(node.op_type, 0)]):
            if value is not None and value.dtype == Type.FLOAT:
                editor.before(node)
                node.replace_input_with(index, _rounded(editor, value))
                is_changed = True
    return graph_files.save(model, target) if is_changed else None


def _rounded(editor: Editor, value: ir.Value) -> ir.Value:
    scaled = editor.op("Mul", value, editor.const(_SPLITTER, Type.FLOAT))
    rounded = editor.op("Sub", scaled, editor.op("Sub", scaled, value))
    # A mask's fill is infinite, or becomes so.
    return editor.op("Where", editor.op("IsNaN", rounded), value, rounded)
