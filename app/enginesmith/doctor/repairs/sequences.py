"""Sequences whose length is fixed, which are only a way to pass several tensors around."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    constant,
    nodes_of,
    optional,
    rank_of,
    required,
    required_constant,
    size_of,
)
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs.constants import fold
from enginesmith.doctor.repairs.loops import unroll
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

_MOST_PARTS = 1024
_ROUNDS = 4

Lists = dict[ir.Value, list[ir.Value]]


def remove(model: ir.Model, blamed: Blamed) -> list[Place]:
    if not any("Sequence" in op and op != "ReverseSequence" for op in blamed):
        return []
    places = unroll(model, only=_carries_sequence)
    for _ in range(_ROUNDS):  # A length may decide an index, which may decide a shape.
        fold(model, blamed)
        editor = Editor(model)
        lists: Lists = {}
        found = []
        for node in nodes_of(model):
            place = Place.of(node)
            with suppress(Unsupported):
                editor.before(node)
                if _resolve(editor, node, lists):
                    found.append(place)
        if not found:
            break
        places += found
        tidy(model)
        infer(model)
    return places


def _carries_sequence(loop: ir.Node) -> bool:
    return any(value and isinstance(value.type, ir.SequenceType) for value in loop.inputs)


def _resolve(edit: Editor, node: ir.Node, lists: Lists) -> bool:
    """Note what a sequence holds, or replace a node that reads one. True for the latter."""
    op, output = node.op_type, node.outputs[0]
    if op in ("SequenceConstruct", "SequenceEmpty"):
        lists[output] = [value for value in node.inputs if value is not None]
    elif op == "SplitToSequence":
        lists[output] = _split(edit, node)
    if not node.inputs:
        return False
    is_known = node.inputs[0] in lists
    if op == "SequenceAt" and not (is_known and constant(node.inputs[1]) is not None):
        edit.replace(node, [_chunk(edit, node)])
        return True
    if not is_known:
        return False
    items = list(lists[required(node, 0)])
    if op == "SequenceInsert":
        items.insert(_position(node, 2, len(items)), required(node, 1))
    elif op == "SequenceErase":
        del items[_position(node, 1, -1)]
    elif op != "Identity":
        edit.replace(node, [_read(edit, node, items)])
        return True
    lists[output] = items
    return False


def _read(edit: Editor, node: ir.Node, items: list[ir.Value]) -> ir.Value:
    if node.op_type == "SequenceLength":
        return edit.const(len(items), Type.INT64)
    if node.op_type == "SequenceAt":
        return edit.op("Identity", items[_position(node, 1, 0)])
    if node.op_type != "ConcatFromSequence":
        raise Unsupported("it has no form without a sequence")
    axis = attribute(node, "axis")
    if attribute(node, "new_axis"):
        items = [edit.along("Unsqueeze", item, [axis]) for item in items]
    return edit.op("Concat", *items, axis=axis)


def _chunk(edit: Editor, node: ir.Node) -> ir.Value:
    """One of the equal parts of a split, where their size, count or number is not fixed."""
    split = required(node, 0).producer()
    if split is None or split.op_type != "SplitToSequence":
        raise Unsupported("its sequence is not known")
    data, given, axis = required(split, 0), optional(split, 1), attribute(split, "axis", 0)
    number = edit.cast(required(node, 1), Type.INT64)
    if given is None:
        keeps_axis = attribute(split, "keepdims", 1)
        return edit.op("Gather", data, edit.reshape(number, 1) if keeps_axis else number, axis=axis)
    if rank_of(given):
        raise Unsupported("its parts are unequal")
    step = edit.reshape(edit.cast(given, Type.INT64), 1)
    rounded_up = edit.op("Add", edit.size(data, axis), edit.op("Sub", step, edit.ints(1)))
    start = edit.op("Mul", edit.op("Mod", number, edit.op("Div", rounded_up, step)), step)
    return edit.op("Slice", data, start, edit.op("Add", start, step), edit.ints(axis))


def _position(node: ir.Node, index: int, default: int) -> int:
    given = optional(node, index)
    return default if given is None else int(required_constant(given).item())


def _split(edit: Editor, node: ir.Node) -> list[ir.Value]:
    data, given, axis = required(node, 0), optional(node, 1), attribute(node, "axis", 0)
    if given is not None and given.shape is not None and len(given.shape) == 1:
        count = size_of(given, 0)  # The sizes themselves may be computed.
        if edit.opset >= 13:
            return list(edit.many("Split", [data, edit.cast(given, Type.INT64)], count, axis=axis))
        ends = np.cumsum(required_constant(given)).tolist()
    else:
        step = 1 if given is None else int(required_constant(given))
        ends = list(range(step, size_of(data, axis) + step, step))
    if len(ends) > _MOST_PARTS:
        raise Unsupported("it has too many parts")
    parts = [edit.slice(data, axis, *span) for span in zip([0, *ends], ends, strict=False)]
    if given is None and not attribute(node, "keepdims", 1):
        parts = [edit.along("Squeeze", part, [axis]) for part in parts]
    return parts


REPAIR = Repair(
    "sequences_removed",
    remove,
    "TensorRT has no sequence type, so plain tensors took the place of the sequences that were "
    "read by {places}.",
    "Split with fixed sizes, such as x.split([4, 4], dim=1), and join with torch.cat or "
    "torch.stack on a Python list, so that the export holds no sequence.",
)
