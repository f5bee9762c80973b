"""precision=int8: symmetric Q/DQ pairs around the layers with weights, and fp16 between them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.doctor import graph_files
from enginesmith.doctor.precision.fp16 import explained, halve, prepare
from enginesmith.doctor.precision.ranges import Span, is_fp32, measure, outputs_of
from enginesmith.doctor.precision.result import Lowered, PrecisionError, already_low
from enginesmith.doctor.repairs.editing import Editor, Type, attribute, constant, required, type_of
from enginesmith.doctor.repairs.evaluation import Evaluation
from enginesmith.doctor.repairs.inference import tidy
from enginesmith.doctor.repairs.steps import fresh_path
from enginesmith.findings import Finding
from enginesmith.tensors import Array, Arrays

# Q/DQ takes a scale per channel from opset 13 on, and fp16 from 19 on.
_PER_CHANNEL_OPSET, _HALF_OPSET = 13, 19
_STEPS = 127
# Scales must be above zero, in fp16 too.
_SMALLEST_SCALE = 2.0**-23


def to_int8(
    model: Path,
    batches: Sequence[Arrays],
    work_dir: Path,
    keep: Sequence[str] | None = None,
    half: bool = True,
) -> Lowered:
    """`keep` is as for fp16. Without `half` the rest stays in fp32, which suits a CPU."""
    with explained("int8"):
        graph = graph_files.load(model)
        if finding := already_low(graph, "int8"):
            return Lowered(model, [finding])
        if not batches:
            raise _refusal(
                "precision=int8 needs real inputs to calibrate on.",
                "Upload some with the model: -F sample=@inputs.npz",
            )
        prepare(graph)
        graph = _upgraded(graph, batches[0], work_dir)
        opset = graph.opset_imports[""]
        layers = [node for node in graph.graph if _has_weights(node)]
        if opset < _PER_CHANNEL_OPSET:
            raise _refusal(
                f"precision=int8 needs opset 13 or later, and this opset {opset} model cannot "
                "be converted.",
                "Export it again with opset_version=19.",
            )
        if not layers:
            raise _refusal(
                "precision=int8 found no Conv, Gemm or MatMul with stored fp32 weights.",
                "Build with precision=fp16.",
            )
        ranges = measure(graph, batches, work_dir)
        edges = [(node, 0) for node in layers] + _shortcuts(graph, layers)
        peaks = [ranges.get(required(*edge), Span()).peak for edge in edges]
        is_half = half and opset >= _HALF_OPSET
        findings, kept = halve(graph, ranges, keep) if is_half else ([], [])
        _quantize(graph, layers, dict(zip(edges, peaks, strict=True)))
        tidy(graph)
        message = (
            f"{len(layers)} layers run in int8, calibrated on {len(batches)} batches of the "
            f"sample. The rest runs in {'fp16' if is_half else 'fp32'}."
        )
        findings.insert(0, Finding("info", "int8_calibrated", message))
        return Lowered(graph_files.save(graph, fresh_path(work_dir, "int8")), findings, kept)


def _refusal(message: str, fix: str) -> PrecisionError:
    return PrecisionError(Finding("error", "precision_failed", message, fix))


def _upgraded(model: ir.Model, case: Arrays, work_dir: Path) -> ir.Model:
    """The converter breaks some graphs, so its result counts only if it computes the same."""
    if model.opset_imports[""] >= _HALF_OPSET:
        return model
    from onnxscript import version_converter

    expected = outputs_of(model, case, work_dir)
    for opset in (_HALF_OPSET, _PER_CHANNEL_OPSET):
        if opset <= model.opset_imports[""]:
            break
        try:
            copy = model.clone()
            version_converter.convert_version(copy, opset, fallback=True)
            prepare(copy)
            pairs = zip(outputs_of(copy, case, work_dir), expected, strict=True)
            is_same = all(np.allclose(new, old, 1e-4, 1e-5, equal_nan=True) for new, old in pairs)
        except Exception:  # It raises whatever its adapters run into.
            continue
        if is_same and copy.opset_imports[""] == opset and _edges(copy) == _edges(model):
            return copy
    return model


def _edges(model: ir.Model) -> list[str | None]:
    return [value.name for value in (*model.graph.inputs, *model.graph.outputs)]


def _is_stored(value: ir.Value) -> bool:
    source = value.producer()
    if source is not None and source.op_type in ("Identity", "Transpose"):
        return _is_stored(required(source, 0))
    return value.is_initializer()


def _has_weights(node: ir.Node) -> bool:
    """Products of two activations, as in attention, lose too much in int8."""
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    data, weight = required(node, 0), required(node, 1)
    is_matrix = weight.shape is not None and len(weight.shape) >= 2
    return is_fp32(weight) and is_matrix and _is_stored(weight) and not _is_stored(data)


def _shortcuts(model: ir.Model, layers: Sequence[ir.Node]) -> list[tuple[ir.Node, int]]:
    """With its shortcut in int8 too, a residual Conv, Add and Relu become one int8 kernel."""
    convolutions = {node for node in layers if node.op_type == "Conv"}

    def is_convolved(value: ir.Value) -> bool:
        source = value.producer()
        if source is not None and source.op_type == "BatchNormalization":
            source = required(source, 0).producer()
        return source in convolutions and len(value.uses()) == 1

    edges = []
    for node in model.graph:
        if node.op_type == "Add":
            left, right = required(node, 0), required(node, 1)
            shortcut = 1 if is_convolved(left) else 0 if is_convolved(right) else None
            if shortcut is not None and not _is_stored(required(node, shortcut)):
                edges.append((node, shortcut))
    return edges


def _quantize(
    model: ir.Model, layers: Sequence[ir.Node], peaks: dict[tuple[ir.Node, int], float]
) -> None:
    editor = Editor(model)
    quantized: dict[ir.Value, ir.Value] = {}
    for (node, index), peak in peaks.items():
        value = required(node, index)
        if value not in quantized:
            editor.after(value)
            quantized[value] = _pair(editor, value, np.array(peak))
        node.replace_input_with(index, quantized[value])
    for node in layers:
        weight = required(node, 1)
        data = constant(weight)
        data = Evaluation(model)[weight] if data is None else data
        is_first = node.op_type == "Conv" or attribute(node, "transB")
        axis = 0 if is_first else data.ndim - 1
        others = tuple(other for other in range(data.ndim) if other != axis)
        editor.before(node)
        node.replace_input_with(1, _pair(editor, weight, np.abs(data).max(others), axis=axis))


def _pair(editor: Editor, value: ir.Value, peak: Array, **axis: int) -> ir.Value:
    steps = np.maximum(peak.astype(np.float32) / _STEPS, _SMALLEST_SCALE)
    scale = editor.const(steps, type_of(value))
    zero = editor.const(np.zeros(peak.shape), Type.INT8)
    integers = editor.op("QuantizeLinear", value, scale, zero, **axis)
    return editor.op("DequantizeLinear", integers, scale, zero, **axis)
