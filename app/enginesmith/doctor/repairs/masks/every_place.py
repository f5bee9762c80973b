"""An assignment that is no plain choice, such as `y[:, mask] += 1`, over a list of fixed length.

The list has an entry for every place of the mask. One that the mask does not select repeats the
first that it does, and writing a value twice changes nothing.
"""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    rank_of,
    required,
)
from enginesmith.doctor.graph.operators import ELEMENTWISE, REORDERS
from enginesmith.doctor.repairs.masks.lists import is_same, searches
from enginesmith.doctor.repairs.repair import Results

# No entry of their result depends on another entry, or on how many there are.
_BY_ENTRY = ELEMENTWISE | (REORDERS - {"Reshape"}) | {"Concat", "Split"}
# By operator, the input that is a shape.
_SHAPED = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}
_LOOKUPS = ("Gather", "GatherND")


def at_every_place(edit: Editor, node: ir.Node) -> Results:
    data, indices, updates = (required(node, index) for index in range(3))
    masks = sorted((required(one, 0) for one in searches(indices)), key=lambda one: str(one.name))
    if not masks or attribute(node, "reduction") in ("add", "mul"):
        raise Unsupported("it has no mask, or would count a repeated entry twice")
    copy = _Copy(edit, masks[0])
    written = (copy.entries(indices, is_index=True), copy.entries(updates, is_index=False))
    result = edit.op("ScatterND", data, *written, **node.attributes)
    return [edit.op("Where", copy.selects_any, result, data)]


class _Copy:
    """Repeats the steps between NonZero and the scatter on the longer list."""

    def __init__(self, edit: Editor, mask: ir.Value) -> None:
        self._edit, self._mask = edit, mask
        self._copies: dict[tuple[ir.Value, str], ir.Value] = {}
        flags = edit.reshape(edit.cast(mask, Type.BOOL), -1)
        count = edit.size(flags, 0)
        numbers = edit.count_to(count)
        first = edit.op("ReduceMin", edit.op("Where", flags, numbers, count))
        self.selects_any = edit.op("Less", first, count)
        first = edit.op("Where", self.selects_any, first, edit.ints(0))
        rest = edit.reshape(edit.op("Where", flags, numbers, first), 1, -1)
        rows = []
        for axis in reversed(range(rank_of(mask))):
            rows.append(edit.op("Mod", rest, edit.size(mask, axis)))
            rest = edit.op("Div", rest, edit.size(mask, axis))
        self._places = edit.op("Concat", *reversed(rows), axis=0)

    def entries(self, value: ir.Value, is_index: bool) -> ir.Value:
        node, role = value.producer(), "index" if is_index else "update"
        if node is None or not searches(value):
            if not (is_index or (value.shape is not None and value.shape.is_static())):
                raise Unsupported("an operand may have a row for each place that is selected")
            return value
        if node.op_type == "NonZero":
            if not is_same(required(node, 0), self._mask):
                raise Unsupported("the places come from several masks")
            return self._places
        if (value, role) in self._copies:
            return self._copies[value, role]
        inputs: list[ir.Value | None]
        if node.op_type in _LOOKUPS and not searches(required(node, 0)):
            inputs = [node.inputs[0], self.entries(required(node, 1), is_index=True)]
        elif node.op_type in _BY_ENTRY or node.op_type in _SHAPED:
            shape = _SHAPED.get(node.op_type)
            inputs = [
                one and (self._sizes(one) if place == shape else self.entries(one, is_index))
                for place, one in enumerate(node.inputs)
            ]
        else:
            raise Unsupported("the updates are not computed place by place")
        return self._repeat(node, inputs, value, role)

    def _sizes(self, value: ir.Value) -> ir.Value:
        node = value.producer()
        if node is None or not searches(value):
            return value
        if (value, "size") in self._copies:
            return self._copies[value, "size"]
        if node.op_type == "NonZero":
            raise Unsupported("a shape depends on the places")
        if node.op_type == "Shape" and not _is_size(source := required(node, 0)):
            return self._repeat(node, [self.entries(source, is_index=True)], value, "size")
        return self._repeat(node, [one and self._sizes(one) for one in node.inputs], value, "size")

    def _repeat(
        self, node: ir.Node, inputs: list[ir.Value | None], value: ir.Value, role: str
    ) -> ir.Value:
        made = self._edit.many(node.op_type, inputs, len(node.outputs), **node.attributes)
        self._copies |= {(old, role): new for old, new in zip(node.outputs, made, strict=True)}
        return self._copies[value, role]


def _is_size(value: ir.Value) -> bool:
    """Tells whether a value follows from the list's length alone."""
    node = value.producer()
    if node is None or node.op_type == "Shape" or not searches(value):
        return True
    return node.op_type != "NonZero" and all(_is_size(one) for one in node.inputs if one)
