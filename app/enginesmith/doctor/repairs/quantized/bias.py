"""Biases stored as int32 behind a DequantizeLinear."""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Type, Unsupported, constant, required
from enginesmith.doctor.graph.evaluation import Evaluation
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules


def fold(model: ir.Model, blamed: Blamed = ("DequantizeLinear",)) -> list[Place]:
    rules = {"DequantizeLinear": _stored}
    return apply_rules(model, rules, blamed) + apply_rules(model, rules, blamed, "com.microsoft")


def _stored(edit: Editor, node: ir.Node) -> Results:
    if required(node, 0).dtype != Type.INT32 or constant(node.inputs[0]) is None:
        raise Unsupported("it is not a stored bias")
    return [edit.const(Evaluation(edit.model)[node.outputs[0]])]


REPAIR = Repair(
    "bias_dequantized",
    fold,
    "TensorRT wants float biases, and {places} read int32 ones. They are now stored as floats; "
    "the layers stay quantized.",
    "Quantize with extra_options={'QuantizeBias': False}.",
)
