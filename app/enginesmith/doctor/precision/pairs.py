"""Symmetric Q/DQ pairs, and how much they change what a layer computes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array, Arrays
from enginesmith.doctor.graph.editing import Editor, Type, attribute, required, type_of
from enginesmith.doctor.graph.evaluation import Evaluation
from enginesmith.doctor.precision.calibration import STEPS
from enginesmith.doctor.precision.probing import probe

# Scales must be above zero, in fp16 too.
_SMALLEST_SCALE = 2.0**-23


def pair(edit: Editor, value: ir.Value, clip: Array | float, **axis: int) -> ir.Value:
    steps = np.maximum(np.asarray(clip, np.float32) / STEPS, _SMALLEST_SCALE)
    scale, zero = edit.const(steps, type_of(value)), edit.const(np.zeros_like(steps), Type.INT8)
    integers = edit.op("QuantizeLinear", value, scale, zero, **axis)
    return edit.op("DequantizeLinear", integers, scale, zero, **axis)


def weight_pair(edit: Editor, layer: ir.Node) -> ir.Value:
    """With a scale for each output channel."""
    weight = required(layer, 1)
    data = Evaluation(edit.model)[weight]
    axis = 0 if layer.op_type == "Conv" or attribute(layer, "transB") else data.ndim - 1
    others = tuple(other for other in range(data.ndim) if other != axis)
    return pair(edit, weight, np.abs(data).max(others), axis=axis)


def layer_errors(
    model: ir.Model,
    layers: Sequence[ir.Node],
    clips: Mapping[ir.Value, float],
    batches: Sequence[Arrays],
    work_dir: Path,
) -> dict[ir.Node, float]:
    """The RMS error of each layer, if it alone were quantized, as a share of its output's."""
    by_name = {value.name: clip for value, clip in clips.items()}

    def squares(edit: Editor, exact: ir.Value) -> list[ir.Value]:
        layer = exact.producer()
        assert layer is not None
        data = required(layer, 0)
        operands = pair(edit, data, by_name[data.name]), weight_pair(edit, layer), *layer.inputs[2:]
        error = edit.op("Sub", edit.op(layer.op_type, *operands, **layer.attributes), exact)
        return [edit.op("ReduceSumSquare", value, keepdims=0) for value in (error, exact)]

    outputs = [layer.outputs[0] for layer in layers]
    sums: Array = sum(map(np.array, probe(model, outputs, squares, batches, work_dir)), np.zeros(1))
    shares = np.sqrt(sums[::2] / np.maximum(sums[1::2], np.finfo(np.float32).tiny))
    return dict(zip(layers, shares.tolist(), strict=True))
