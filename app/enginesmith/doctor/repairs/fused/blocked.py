"""ONNX Runtime's NCHWc layout, which stores channels in blocks as wide as the CPU's vectors."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    nodes_of,
    required,
    required_constant,
)
from enginesmith.doctor.graph.evaluation import run_node
from enginesmith.doctor.repairs.fused.layers import convolve
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

DOMAIN = "com.microsoft.nchwc"


def unblock(model: ir.Model, blamed: Blamed) -> list[Place]:
    if DOMAIN not in model.opset_imports:
        return []
    editor, block = Editor(model), _block_size(model)
    blocked: set[ir.Value | None] = set()
    places = []
    for node in nodes_of(model):
        is_blocked = node.domain == DOMAIN or not blocked.isdisjoint(node.inputs)
        outputs = node.outputs
        editor.before(node)
        if node.domain == DOMAIN:
            places.append(Place.of(node))
            outputs = [_plain(editor, node, block, node.inputs[0] in blocked)]
            editor.replace(node, outputs)
        elif is_blocked and node.op_type == "Reshape":  # It only set the blocks apart.
            outputs = [editor.op("Identity", required(node, 0))]
            editor.replace(node, outputs)
        if is_blocked and node.op_type != "ReorderOutput":
            blocked.update(outputs)
    return places


def _block_size(model: ir.Model) -> int:
    """The file does not record it, so ONNX Runtime, the reference, assumes this CPU's."""
    node = ir.node("ReorderInput", [ir.val("x")], domain=DOMAIN, outputs=[ir.val("y")])
    return int(
        run_node(model, node, [np.zeros((1, 4, 1, 1), np.float32)])[node.outputs[0]].shape[1]
    )


def _plain(edit: Editor, node: ir.Node, block: int, reads_blocks: bool) -> ir.Value:
    data = required(node, 0)
    match node.op_type:
        case "ReorderInput":
            if attribute(node, "channels_last"):
                data = edit.op("Transpose", data, perm=[0, 3, 1, 2])
            missing = edit.op("Mod", edit.op("Neg", edit.size(data, 1)), edit.ints(block))
            pads = edit.op("Concat", edit.ints(0, 0, 0, 0, 0), missing, edit.ints(0, 0), axis=0)
            known = node.inputs[0] and node.inputs[0].shape
            channels = known[-1 if attribute(node, "channels_last") else 1] if known else None
            if isinstance(channels, int) and channels % block == 0:
                return edit.op("Identity", data)
            return edit.op("Pad", data, pads)
        case "ReorderOutput":
            data = edit.slice(data, 1, 0, attribute(node, "channels"))
            is_last = attribute(node, "channels_last")
            return edit.op("Transpose", data, perm=[0, 2, 3, 1]) if is_last else data
        case "Conv":
            weight = required_constant(node.inputs[1])
            outs, ins, height, width = weight.shape
            inner = block if reads_blocks and ins >= block else 1
            cells = weight.reshape(outs // block, ins // inner, height, width, inner, block)
            plain = cells.transpose(0, 5, 1, 4, 2, 3).reshape(weight.shape)
            return convolve(edit, node, edit.const(plain))
        case "Upsample":
            scales = edit.const(attribute(node, "scales"), Type.FLOAT)
            mode = attribute(node, "mode", "nearest")
            transform = attribute(node, "coordinate_transformation_mode", "asymmetric")
            if edit.opset < 11:
                return edit.op("Resize", data, scales, mode=mode)
            options = {"coordinate_transformation_mode": transform, "nearest_mode": "floor"}
            return edit.op("Resize", data, edit.const([], Type.FLOAT), scales, mode=mode, **options)
        case pooling if pooling.endswith("Pool"):
            return edit.op(pooling, data, **node.attributes)
    raise Unsupported(f"{node.op_type} is not known")


REPAIR = Repair(
    "blocked_layout_undone",
    unblock,
    "ONNX Runtime saved this file with its weights reordered for one kind of CPU, at {places}. "
    "They were put back as ONNX Runtime reads them on this host. If the file came from a CPU "
    "with other vector instructions, the results are wrong here and in ONNX Runtime alike.",
    "Upload the export itself, or save it with graph_optimization_level=ORT_ENABLE_BASIC.",
    severity="warning",
)
