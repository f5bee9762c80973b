"""Loops with a small, fixed number of steps."""

from collections.abc import Callable
from contextlib import suppress

import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    nodes_of,
    optional,
    required_constant,
)
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs.constants import fold
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair
from enginesmith.doctor.repairs.trip_counts import count_steps

MOST_STEPS = 64
_MOST_NODES = 20_000


def unroll(model: ir.Model, only: Callable[[ir.Node], bool] = bool) -> list[Place]:
    if not any(node.op_type == "Loop" and only(node) for node in nodes_of(model)):
        return []
    fold(model, ())
    editor = Editor(model)
    places = []
    for node in reversed(nodes_of(model)):  # Inner ones first, as outer ones are copied.
        if node.op_type == "Loop" and only(node):
            place = Place.of(node)
            with suppress(Unsupported):
                editor.before(node)
                editor.replace(node, _steps(editor, node))
                places.append(place)
    tidy(model)
    infer(model)
    return places


def _steps(edit: Editor, loop: ir.Node) -> list[ir.Value]:
    body: ir.Graph = attribute(loop, "body")
    count = int(required_constant(optional(loop, 0)).item())
    if not 0 < count <= MOST_STEPS or count * len(list(body.all_nodes())) > _MOST_NODES:
        raise Unsupported("it has too many steps")
    if optional(loop, 1) is not None and not (_holds(loop.inputs[1]) and _goes_on(body)):
        raise Unsupported("it may stop early")
    carried = [value for value in loop.inputs[2:] if value is not None]
    scanned = []
    for step in range(count):
        counters = edit.const(step, Type.INT64), edit.const(True)
        results = edit.inline(body, [*counters, *carried])[1:]
        carried, scans = results[: len(carried)], results[len(carried) :]
        scanned.append([edit.along("Unsqueeze", value, [0]) for value in scans])
    return [*carried, *(edit.op("Concat", *rows, axis=0) for rows in zip(*scanned, strict=True))]


def _source(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return value


def _holds(condition: ir.Value | None) -> bool:
    return bool(required_constant(_source(condition)).item())


def _goes_on(body: ir.Graph) -> bool:
    return _source(body.outputs[0]) is body.inputs[1] or _holds(body.outputs[0])


def _rewrite(model: ir.Model, blamed: Blamed) -> list[Place]:
    if "Loop" not in blamed:
        return []
    return unroll(model) or (count_steps(model) and unroll(model))


REPAIR = Repair(
    "loop_unrolled",
    _rewrite,
    "TensorRT cannot build {places}: it needs a loop's state to keep one shape. The number of "
    "steps is fixed, so they were written out one by one.",
    "Allocate the state at its final size and write into it, or export one step and loop in "
    "the client.",
)
