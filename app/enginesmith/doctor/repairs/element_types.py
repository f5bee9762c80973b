"""Element types that TensorRT lacks. The backends cast between the client's and the graph's."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Type, attribute, nodes_of, values_of
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair
from enginesmith.doctor.repairs.unsigned import as_unsigned, depends_on_sign

# Marks a Cast whose input is known to fit, in its node's metadata.
IN_RANGE = "enginesmith.in_range"

_WIDER = {
    Type.INT8: Type.INT32,
    Type.UINT8: Type.INT32,
    Type.INT16: Type.INT32,
    Type.UINT16: Type.INT32,
    Type.UINT32: Type.INT64,
    Type.UINT64: Type.INT64,
    Type.DOUBLE: Type.FLOAT,
}
# TensorRT takes these as inputs and outputs, where they save copying.
_FINE_AT_EDGES = (Type.INT8, Type.UINT8)
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "Integer")
# Their results wrap around in a narrow type, and must go on doing so.
_WRAPPING = ("Add", "Sub", "Mul", "Neg", "Abs", "Cast", "CastLike")
_FLOAT_ONLY = ("MaxPool", "Resize", "Upsample", "Relu")


def widen(model: ir.Model, blamed: Blamed = ()) -> list[Place]:
    narrow = {v: v.dtype for v in values_of(model) if v.dtype is not None and v.dtype in _WIDER}
    for value in _quantized(model, narrow):
        del narrow[value]
    graph, editor = model.graph, Editor(model)
    edges = [value for value in (*graph.inputs, *graph.outputs) if value in narrow]
    places = [Place(str(value.name)) for value in edges if narrow[value] not in _FINE_AT_EDGES]
    nodes = [node for node in nodes_of(model) if not narrow.keys().isdisjoint(_values(node))]
    places += [Place.of(node) for node in nodes]
    unsigned = [node for node in nodes if depends_on_sign(node)]
    kept = {value for value in graph.inputs if narrow.get(value) in _FINE_AT_EDGES}

    for value, dtype in narrow.items():
        if value in kept:
            _enter(editor, value)
        else:
            value.dtype = _WIDER[dtype]
            if value.const_value is not None:
                value.const_value = _widened(value.const_value)
    for node in nodes:
        _mend(editor, node, narrow)
    for node in unsigned:
        as_unsigned(editor, node)
    for position, value in enumerate(graph.outputs):
        if value not in kept and narrow.get(value) in _FINE_AT_EDGES:
            graph.outputs[position] = editor.leave_as(value, Type.FLOAT, narrow[value])
    return places


def _values(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value is not None]


def _quantized(model: ir.Model, narrow: Collection[ir.Value]) -> set[ir.Value]:
    """Finds the integers of quantized layers and of plugins, and all that they are moved to or
    from."""
    pending = [
        node
        for node in nodes_of(model)
        if node.domain or any(word in node.op_type for word in _QUANTIZED)
    ]
    found: set[ir.Value] = set()
    while pending:
        for value in _values(pending.pop()):
            if value in narrow and value not in found and value.dtype != Type.DOUBLE:
                found.add(value)
                pending += filter(None, (value.producer(), *value.consumers()))
    return found


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    data = tensor.numpy()
    if tensor.dtype == Type.DOUBLE:
        largest = np.finfo(np.float32).max
        data = np.where(np.isinf(data), data, np.clip(data, -largest, largest))
    return ir.tensor(np.asarray(data).astype(_WIDER[tensor.dtype].numpy()), name=tensor.name)


def _enter(edit: Editor, value: ir.Value) -> None:
    # Older TensorRT casts uint8 only to and from floats.
    users = list(value.uses())
    edit.after(value)
    wide = edit.cast(edit.cast(value, Type.FLOAT), Type.INT32)
    for node, index in users:
        node.replace_input_with(index, wide)


def _mend(edit: Editor, node: ir.Node, narrow: dict[ir.Value, Type]) -> None:
    output = node.outputs[0]
    if output not in narrow:
        return
    dtype, wide = narrow[output], _WIDER[narrow[output]]
    for name in ("to", "dtype"):
        if attribute(node, name) == dtype:
            node.attributes[name] = ir.AttrInt64(name, int(wide))
    if node.op_type.startswith("Constant") and (tensor := attribute(node, "value")):
        node.attributes["value"] = ir.AttrTensor("value", _widened(tensor))
    if dtype in (Type.DOUBLE, Type.UINT64):
        return

    edit.before(node)
    is_float_only = node.op_type in _FLOAT_ONLY
    if is_float_only and node.inputs[0] is not None:
        node.replace_input_with(0, edit.cast(node.inputs[0], Type.FLOAT))
    elif node.op_type not in _WRAPPING or node.metadata_props.pop(IN_RANGE, ""):
        return
    # The node now writes a new value, and what is added behind it writes the old one.
    raw = edit.many(node.op_type, node.inputs, len(node.outputs), **node.attributes)
    result = edit.cast(raw[0], wide) if is_float_only else _wrapped(edit, raw[0], dtype)
    edit.replace(node, [result, *raw[1:]])
    narrow[result] = dtype


def _wrapped(edit: Editor, value: ir.Value, dtype: Type) -> ir.Value:
    wide, lowest = _WIDER[dtype], int(dtype.min)
    if lowest:
        value = edit.op("Sub", value, edit.const(lowest, wide))
    value = edit.op("Mod", value, edit.const(2**dtype.bitwidth, wide))
    return edit.op("Add", value, edit.const(lowest, wide)) if lowest else value


REPAIR = Repair(
    "types_widened",
    widen,
    "TensorRT cannot compute in the element types of {places}. Integers now run as int32 or "
    "int64, and float64 as float32. Requests and replies keep the types of the upload.",
    "Export with float32, int32 or int64 tensors. A uint8 input may stay if its first step is a "
    "cast: x.float().permute(0, 3, 1, 2).",
)
