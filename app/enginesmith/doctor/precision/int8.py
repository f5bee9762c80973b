"""precision=int8: symmetric Q/DQ pairs around the layers with weights, and fp16 between them."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, advise, joined, offer
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Editor, label, required
from enginesmith.doctor.graph.shape_inference import tidy
from enginesmith.doctor.precision.calibration import clip_points
from enginesmith.doctor.precision.fp16 import explained, halve, prepare
from enginesmith.doctor.precision.opsets import upgraded
from enginesmith.doctor.precision.pairs import layer_errors, pair, weight_pair
from enginesmith.doctor.precision.ranges import is_fp32, measure
from enginesmith.doctor.precision.result import Choice, Lowered, PrecisionError, already_low
from enginesmith.doctor.repairs.repair import Place
from enginesmith.doctor.repairs.steps import fresh_path, name_places

# Q/DQ takes a scale per channel from opset 13 on, and fp16 from 19 on.
_PER_CHANNEL_OPSET, _HALF_OPSET = 13, 19
_RANGE_BATCHES = 4
_LAYER_ERROR = 0.03
# In `kept`, it sets the layers that stay out of int8 apart from those that stay out of fp16.
_SPARED = "not int8: "
_NO_CONVOLUTIONS = "This TensorRT has no int8 convolutions"
_UPGRADE = joined(
    "Install standard TensorRT, or TensorRT-RTX 1.7 or later.",
    offer("Or use {}.", precision="fp16"),
)


def to_int8(
    model: Path,
    batches: Sequence[Arrays],
    work_dir: Path,
    keep: Sequence[str] | None = None,
    half: bool = True,
    convolutions: bool = True,
) -> Lowered:
    """Quantizes a graph to int8.

    `keep` is as for fp16. Without `half` the rest stays in fp32, which suits a CPU.
    """
    with explained("int8"):
        graph = graph_files.load(model)
        if finding := already_low(graph, "int8"):
            return Lowered(model, [finding])
        if not batches:
            raise _refusal(
                "precision=int8 needs real inputs to calibrate on.",
                advise("Upload some with the model: {}", sample="@inputs.npz"),
            )
        prepare(graph)
        graph = upgraded(graph, (_HALF_OPSET, _PER_CHANNEL_OPSET), batches[0], work_dir)
        layers = _layers(graph)
        left_out = [] if convolutions else [node for node in layers if node.op_type == "Conv"]
        layers = [node for node in layers if node not in left_out]
        if not layers:
            raise _refusal(f"{_NO_CONVOLUTIONS}, and the model has no other layers.", _UPGRADE)
        read = [required(*edge) for edge in _edges(graph, layers)]
        clips = clip_points(graph, list(dict.fromkeys(read)), batches, work_dir)
        if keep is None:
            spared = _sensitive(layer_errors(graph, layers, clips, batches[:2], work_dir))
        else:
            spared = [node for node in layers if _SPARED + label(node) in keep]
        layers = [node for node in layers if node not in spared]
        edges = {
            edge: clips[required(*edge)]
            for edge in _edges(graph, layers)
            if required(*edge) in clips
        }

        is_half = half and graph.opset_imports[""] >= _HALF_OPSET
        findings = [_summary(len(layers), spared, len(batches), "fp16" if is_half else "fp32")]
        if left_out:
            message = f"{_NO_CONVOLUTIONS}, so {len(left_out)} of them are left in floats."
            findings.append(Finding("warning", "int8_partial", message, _UPGRADE))
        kept = [_SPARED + label(node) for node in spared]
        choices = [Choice(_SPARED + label(node), label(node), node.op_type) for node in layers]
        if is_half:
            ranges = measure(graph, batches[:_RANGE_BATCHES], work_dir)
            # RTX 1.4 casts a layer's integer sums to the type of its scales, and fp16 overflows.
            more = halve(graph, ranges, keep, () if convolutions else layers)
            findings, kept, choices = findings + more[0], kept + more[1], choices + more[2]
        _quantize(graph, layers, edges)
        tidy(graph)
        return Lowered(
            graph_files.save(graph, fresh_path(work_dir, "int8")), findings, kept, choices
        )


def _layers(model: ir.Model) -> list[ir.Node]:
    if (opset := model.opset_imports[""]) < _PER_CHANNEL_OPSET:
        raise _refusal(
            f"precision=int8 needs opset 13 or later, and this opset {opset} model cannot be "
            "converted.",
            "Export it again with opset_version=19.",
        )
    if layers := [node for node in model.graph if _has_weights(node)]:
        return layers
    raise _refusal(
        "precision=int8 found no Conv, Gemm or MatMul with stored fp32 weights.",
        offer("Build with {}.", precision="fp16"),
    )


def _sensitive(errors: dict[ir.Node, float]) -> list[ir.Node]:
    """Picks the layers that int8 would harm most.

    A few layers, whose channels differ widely in size, cause most of a model's error.
    """
    worst = sorted(errors, key=lambda node: -errors[node])[: len(errors) // 4]
    return [node for node, error in errors.items() if node in worst and error > _LAYER_ERROR]


def _summary(count: int, spared: Sequence[ir.Node], batches: int, rest: str) -> Finding:
    message = (
        f"Layers in int8: {count}. Batches of the sample that calibrated them: {batches}. "
        f"The rest runs in {rest}"
    )
    if spared:
        names = name_places([Place.of(node) for node in spared])
        message += f", with the layers that int8 would change by over {_LAYER_ERROR:.0%}: {names}"
    return Finding("info", "int8_calibrated", f"{message}.")


def _refusal(message: str, fix: Fix | str) -> PrecisionError:
    return PrecisionError(Finding("error", "precision_failed", message, fix))


def _is_stored(value: ir.Value) -> bool:
    source = value.producer()
    if source is not None and source.op_type in ("Identity", "Transpose"):
        return _is_stored(required(source, 0))
    return value.is_initializer()


def _has_weights(node: ir.Node) -> bool:
    """Tells whether a node multiplies by stored weights.

    Products of two activations, as in attention, lose too much in int8.
    """
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    data, weight = required(node, 0), required(node, 1)
    is_matrix = weight.shape is not None and len(weight.shape) >= 2
    return is_fp32(weight) and is_matrix and _is_stored(weight) and not _is_stored(data)


def _edges(model: ir.Model, layers: Sequence[ir.Node]) -> list[tuple[ir.Node, int]]:
    """Lists the inputs to quantize.

    With its shortcut, a residual Conv and Add become one kernel.
    """
    convolutions = {node for node in layers if node.op_type == "Conv"}

    def is_convolved(value: ir.Value) -> bool:
        source = value.producer()
        if source is not None and source.op_type == "BatchNormalization":
            source = required(source, 0).producer()
        return source in convolutions and len(value.uses()) == 1

    edges = [(node, 0) for node in layers]
    for node in model.graph:
        if node.op_type == "Add":
            left, right = required(node, 0), required(node, 1)
            shortcut = 1 if is_convolved(left) else 0 if is_convolved(right) else None
            if shortcut is not None and not _is_stored(required(node, shortcut)):
                edges.append((node, shortcut))
    return edges


def _quantize(
    model: ir.Model, layers: Sequence[ir.Node], clips: dict[tuple[ir.Node, int], float]
) -> None:
    editor = Editor(model)
    quantized: dict[ir.Value, ir.Value] = {}
    for (node, index), clip in clips.items():
        value = required(node, index)
        if value not in quantized:
            editor.after(value)
            quantized[value] = pair(editor, value, clip)
        node.replace_input_with(index, quantized[value])
    for node in layers:
        editor.before(node)
        node.replace_input_with(1, weight_pair(editor, node))
