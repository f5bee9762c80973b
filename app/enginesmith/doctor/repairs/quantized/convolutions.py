"""Quantized convolutions, for the editions of TensorRT that have no int8 kernels for them."""

import onnx_ir as ir

from enginesmith.core.fixes import advise, joined
from enginesmith.doctor.graph.editing import Editor, Unsupported, nodes_of, required
from enginesmith.doctor.graph.evaluation import Evaluation
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs.quantized.centring import PAIR
from enginesmith.doctor.repairs.quantized.emulation import emulate_pairs
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

_CONVOLUTIONS = ("Conv", "ConvTranspose")


def dequantize(model: ir.Model, blamed: Blamed) -> list[Place]:
    if "Conv" not in blamed:
        return []
    editor, places = Editor(model), []
    for node in nodes_of(model):
        source = required(node, 1).producer() if node.op_type in _CONVOLUTIONS else None
        if source is None or source.op_type != "DequantizeLinear":
            continue
        try:
            weights = Evaluation(model)[source.outputs[0]]
        except Unsupported:
            continue
        editor.before(node)
        node.replace_input_with(1, editor.const(weights))
        places.append(Place.of(node))
    if places:
        tidy(model)
        infer(model)
        # Their compiler also trips over a pair beside a float convolution.
        emulate_pairs(model, {n for n in nodes_of(model) if n.op_type in PAIR}, [])
    return places


REPAIR = Repair(
    "convolutions_dequantized",
    dequantize,
    "This TensorRT has no int8 convolutions, such as {places}. The model's rounding is now done "
    "in floats, so it gives up the speed of int8, and is slower than the float model.",
    joined(
        "Install standard TensorRT, or TensorRT-RTX 1.7 or later.",
        advise("Or upload the float model with {}.", precision="fp16"),
    ),
    severity="warning",
)
