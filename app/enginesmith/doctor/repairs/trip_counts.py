"""Loops that stop on a counter, as Keras and TorchScript write them. Their length can be known."""

import functools
from contextlib import suppress

import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    constant,
    nodes_of,
    optional,
    required,
    required_constant,
    subgraphs,
    type_of,
)
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs.constants import fold
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

# As `counter < limit + slack`: the counter's side, and the slack.
_COMPARISONS = {"Less": (0, 0), "LessOrEqual": (0, 1), "Greater": (1, 0), "GreaterOrEqual": (1, 1)}
# TensorRT's sizes are int32, so a larger limit only says that there is none.
_NO_LIMIT = 2**31 - 1


def count_steps(model: ir.Model, blamed: Blamed = ()) -> list[Place]:
    """Whatever is blamed: the parser may name a node of the body."""
    editor, places = Editor(model), []
    for loop in (node for node in nodes_of(model) if node.op_type == "Loop"):
        with suppress(Unsupported):
            _limit(editor, loop)
            places.append(Place.of(loop))
    if places:
        tidy(model)
        infer(model)
        fold(model, ())
    return places


def _limit(edit: Editor, loop: ir.Node) -> None:
    edit.before(loop)
    body: ir.Graph = attribute(loop, "body")
    counts = _Counters(edit, loop).steps_while(body.outputs[0])
    if not counts:
        raise Unsupported("it has no condition")
    limit = optional(loop, 0)
    if limit is not None and ((stored := constant(limit)) is None or stored.item() < _NO_LIMIT):
        counts.append(limit)
    count = functools.reduce(lambda a, b: edit.op("Where", edit.op("Less", a, b), a, b), counts)
    count = edit.reshape(edit.op("Where", required(loop, 1), count, edit.const(0, Type.INT64)))
    loop.replace_input_with(0, count)
    loop.replace_input_with(1, None)
    edit.after(body.inputs[1])
    body.outputs[0] = edit.op("Constant", value=ir.tensor(True, Type.BOOL))
    body.outputs[0].type = ir.TensorType(Type.BOOL)


class _Counters:
    """Reads a loop's body. What it builds goes before the loop, in int64."""

    def __init__(self, edit: Editor, loop: ir.Node) -> None:
        self._edit = edit
        self._body: ir.Graph = attribute(loop, "body")
        states = self._body.inputs[2:]
        self._first = dict(zip(states, loop.inputs[2:], strict=True))
        self._next = dict(zip(states, self._body.outputs[1:], strict=False))

    def steps_while(self, condition: ir.Value) -> list[ir.Value]:
        """The number of steps that each part of the condition allows."""
        condition = _uncopied(condition)
        if condition is self._body.inputs[1]:
            return []
        node = condition.producer()
        if node is not None and node.op_type == "And":
            return [count for side in (0, 1) for count in self.steps_while(required(node, side))]
        is_negated = node is not None and node.op_type == "Not"
        node = _uncopied(required(node, 0)).producer() if node and is_negated else node
        if node is None or node.op_type not in _COMPARISONS:
            raise Unsupported("its condition is no comparison")
        side, slack = (part ^ is_negated for part in _COMPARISONS[node.op_type])
        with suppress(Unsupported):
            return [self._steps(required(node, side), required(node, 1 - side), slack, 1)]
        return [self._steps(required(node, 1 - side), required(node, side), slack, -1)]

    def _steps(self, moving: ir.Value, fixed: ir.Value, slack: int, sign: int) -> ir.Value:
        """While `sign * moving < sign * fixed + slack`. A counter that falls has the sign -1."""
        edit = self._edit
        counter, offset = _offset(moving)
        first, stride = self._progression(counter)
        offset, stride = sign * offset, sign * stride
        if stride <= 0:
            raise Unsupported("its counter never reaches its limit")
        limit = self._outside(_uncopied(fixed))
        if type_of(limit).is_floating_point():
            raise Unsupported("its limit is no integer")
        # The condition is tested after a step, so the first step always runs.
        room = edit.op("Sub", *(edit.cast(limit, Type.INT64), first)[::sign])
        room = edit.op("Add", room, edit.const(slack - offset + 2 * stride - 1, Type.INT64))
        count, one = edit.op("Div", room, edit.const(stride, Type.INT64)), edit.const(1, Type.INT64)
        return edit.op("Where", edit.op("Less", count, one), one, count)

    def _progression(self, counter: ir.Value) -> tuple[ir.Value, int]:
        if counter is self._body.inputs[0]:
            return self._edit.const(0, Type.INT64), 1
        if (first := self._first.get(counter)) is not None and type_of(first).is_integer():
            source, stride = _offset(self._next[counter])
            if source is counter:
                return self._edit.cast(first, Type.INT64), stride
        raise Unsupported("its condition does not follow a counter")

    def _outside(self, value: ir.Value) -> ir.Value:
        """A value that is the same at every step, as it is known before the loop."""
        if value.graph is not self._body:
            return value
        if (stored := constant(value)) is not None:
            return self._edit.const(stored)
        if (first := self._first.get(value)) is not None and _uncopied(self._next[value]) is value:
            return first
        node = value.producer()
        if node is None or node.domain or subgraphs(node) or node.op_type.startswith("Random"):
            raise Unsupported("its limit changes from step to step")
        inputs = [one and self._outside(one) for one in node.inputs]
        copies = self._edit.many(node.op_type, inputs, len(node.outputs), **node.attributes)
        copy = copies[node.outputs.index(value)]
        copy.type = value.type
        return copy


def _uncopied(value: ir.Value) -> ir.Value:
    """Behind copies, and casts that change no count. Old opsets compare only floats."""
    node = value.producer()
    if node is None or node.op_type not in ("Identity", "Cast"):
        return value
    source = required(node, 0)
    is_exact = node.op_type == "Identity" or not type_of(source).is_floating_point()
    return _uncopied(source) if is_exact else value


def _offset(value: ir.Value) -> tuple[ir.Value, int]:
    """`value` as another value plus a number."""
    value = _uncopied(value)
    node = value.producer()
    if node is None or node.op_type not in ("Add", "Sub") or not type_of(value).is_integer():
        return value, 0
    side = int(node.op_type == "Add" and constant(_uncopied(required(node, 0))) is not None)
    source, offset = _offset(required(node, side))
    number = int(required_constant(_uncopied(required(node, 1 - side))).item())
    return source, offset + (number if node.op_type == "Add" else -number)


REPAIR = Repair(
    "loop_counted",
    count_steps,
    "TensorRT must know how many steps a loop takes. {places} stops on a counter, so that number "
    "is now computed before the loop.",
    "Write a for loop over a range. In Keras, pass unroll=True to the recurrent layer.",
)
