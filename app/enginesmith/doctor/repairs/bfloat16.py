"""Runs in fp32, between casts, the operators that TensorRT lacks in bf16."""

import onnx_ir as ir

from enginesmith.core.fixes import advise
from enginesmith.doctor.graph.editing import Editor, Type, constant, label, nodes_of, subgraphs
from enginesmith.doctor.graph.operators import CASTS, MOVES, READS_SHAPE, named
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

# These have a type as an attribute, or a repair that keeps them in bf16.
_NEVER_WIDENED = CASTS | named("Constant QuantizeLinear DequantizeLinear Attention")
# These are spared while another node may be the cause.
_USUALLY_BUILT = MOVES | READS_SHAPE | named("MatMul Gemm Conv Add Sub Mul Div Relu Softmax")


def widen(model: ir.Model, blamed: Blamed) -> list[Place]:
    """Widens the blamed nodes or, if the failure names none in bf16, all that it may stem from."""
    nodes = list(filter(_computes_in_bf16, nodes_of(model)))
    unusual = [node for node in nodes if node.op_type not in _USUALLY_BUILT]
    chosen = (
        [node for node in unusual if node.op_type in blamed]
        or unusual
        or [node for node in nodes if node.op_type in blamed]
    )
    places = [Place.of(node) for node in chosen]
    editor = Editor(model)
    for node in chosen:
        _between_casts(editor, node)
    return places


def _computes_in_bf16(node: ir.Node) -> bool:
    if node.domain or node.op_type in _NEVER_WIDENED or subgraphs(node):
        return False
    return any(value is not None and value.dtype == Type.BFLOAT16 for value in node.inputs)


def _between_casts(edit: Editor, node: ir.Node) -> None:
    edit.before(node)
    # It keeps the name that TensorRT knows it by, so a failure that stays is seen to be the same.
    node.name = node.name or edit.name(f"node_of_{label(node)}")
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype == Type.BFLOAT16:
            # Many operators need their weights stored, and refuse them behind a cast.
            stored = constant(value)
            wide = (
                edit.cast(value, Type.FLOAT) if stored is None else edit.const(stored, Type.FLOAT)
            )
            node.replace_input_with(index, wide)
    for value in node.outputs:
        if value.name and value.dtype == Type.BFLOAT16:
            edit.after(value)
            cast = edit.insert(ir.node("Cast", [None], {"to": int(Type.BFLOAT16)}))
            edit.hand_over(value, cast.outputs[0])
            cast.replace_input_with(0, value)
            value.type = ir.TensorType(Type.FLOAT)


REPAIR = Repair(
    "bf16_widened",
    widen,
    "TensorRT cannot build the model with {places} in bf16, so each now runs in fp32, between "
    "casts. All else stays in bf16.",
    advise("Export in fp32, and upload with {}.", precision="fp16"),
)
