"""fp16 and fp32 in one operator, as autocast and partial conversions leave them."""

import onnx_ir as ir

from enginesmith.core.fixes import advise
from enginesmith.doctor.graph.editing import Editor, Type, nodes_of, subgraphs
from enginesmith.doctor.graph.shape_inference import schema_of
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

_HALVES = (Type.FLOAT16, Type.BFLOAT16)


def promote(model: ir.Model, blamed: Blamed) -> list[Place]:
    """Casts the operands of mixed float types.

    As in PyTorch, the result is fp32, and so is what follows until the graph casts it.
    """
    nodes = nodes_of(model)
    if not any(node.op_type in blamed and _is_mixed(_operands(model, node)) for node in nodes):
        return []
    editor, places = Editor(model), []
    promoted: dict[ir.Value, Type] = {}
    for node in nodes:
        editor.before(node)
        operands = _operands(model, node)
        if _is_mixed(operands):
            places.append(Place.of(node))
        elif promoted.keys().isdisjoint(operands.values()):
            operands = {}
        for index, value in enumerate(node.inputs):
            if value is not None and index in operands:
                node.replace_input_with(index, editor.cast(value, Type.FLOAT))
            elif value in promoted and value is not None and node.op_type != "Cast":
                node.replace_input_with(index, editor.cast(value, promoted[value]))
        for value in node.outputs if operands else ():
            if value.dtype in _HALVES and value.dtype is not None:
                promoted[value], value.dtype = value.dtype, Type.FLOAT
    for graph in model.graphs():
        for position, value in enumerate(graph.outputs):
            if value in promoted:
                graph.outputs[position] = editor.leave_as(value, promoted[value])
    return places


def _operands(model: ir.Model, node: ir.Node) -> dict[int, ir.Value]:
    """Returns the float inputs that TensorRT wants in one type, by their places."""
    schema = schema_of(model, node)
    if schema is None or subgraphs(node) or node.op_type.startswith("Cast"):
        return {}
    floats = {i: v for i, v in enumerate(node.inputs) if v and v.dtype in (Type.FLOAT, *_HALVES)}
    if node.op_type == "GridSample":  # ONNX lets the grid have a type of its own.
        return floats
    formal = {index: schema.inputs[min(index, len(schema.inputs) - 1)].type_str for index in floats}
    return {index: floats[index] for index in floats if formal[index] == formal[min(floats)]}


def _is_mixed(operands: dict[int, ir.Value]) -> bool:
    return len({value.dtype for value in operands.values()}) > 1


REPAIR = Repair(
    "operands_promoted",
    promote,
    "TensorRT needs one type for the operands of {places}, which mixed half and full precision. "
    "They now run in fp32.",
    advise("Export in fp32, outside torch.autocast, and upload with {}.", precision="fp16"),
)
