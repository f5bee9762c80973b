"""Gives a Squeeze with no axes those that have size 1 in every test run."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Editor, Type, nodes_of, optional, required, subgraphs
from enginesmith.doctor.graph.shape_inference import infer
from enginesmith.doctor.repairs import functions
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, RunCases

# Stands for the shape of a tensor in a branch that a run did not take.
_NOT_RUN = -1


def observe(path: Path, run_cases: RunCases, work_dir: Path) -> tuple[str, ...]:
    """Returns a word such as `0=1,3` for each node whose axes are known: its number, and those."""
    model = graph_files.load(path)
    functions.inline(model, ())
    if not (nodes := _without_axes(model)):
        return ()
    infer(model)
    fixed = [required(node, 0).shape for node in nodes]
    editor = Editor(model)
    outputs = [_shape_as_output(editor, node) for node in nodes]
    with tempfile.TemporaryDirectory(dir=work_dir) as folder:
        runs = run_cases(graph_files.save(model, Path(folder, "observed.onnx")))
    words = []
    for number, (output, shape) in enumerate(zip(outputs, fixed, strict=True)):
        seen = [run[output] for run in runs if output and _NOT_RUN not in run[output]]
        if not seen and shape is not None:
            seen = [np.array([size if isinstance(size, int) else 0 for size in shape])]
        if (axes := _always_one(seen)) is not None:
            words.append(f"{number}={','.join(map(str, axes))}")
    return tuple(words)


def name_axes(model: ir.Model, observed: Blamed) -> list[Place]:
    nodes, editor, places = _without_axes(model), Editor(model), []
    for number, _, listed in (word.partition("=") for word in observed):
        node, axes = nodes[int(number)], [int(axis) for axis in listed.split(",") if axis]
        places.append(Place.of(node))
        editor.before(node)
        data = required(node, 0)
        editor.replace(node, [editor.along("Squeeze", data, axes) if axes else data])
    return places


def _without_axes(model: ir.Model) -> list[ir.Node]:
    squeezes = (node for node in nodes_of(model) if node.op_type == "Squeeze")
    return [node for node in squeezes if not optional(node, 1) and "axes" not in node.attributes]


def _shape_as_output(edit: Editor, node: ir.Node) -> str | None:
    """Makes the model return the shape of the node's input. A loop's body cannot."""
    holders = {graph: one for one in nodes_of(edit.model) for graph in subgraphs(one)}
    enclosing, graph = [], node.graph
    while graph in holders:
        enclosing.append(holders[graph])
        graph = holders[graph].graph
    if any(holder.op_type != "If" for holder in enclosing):
        return None
    edit.before(node)
    shape = edit.op("Shape", required(node, 0))
    shape.dtype = Type.INT64
    for holder in enclosing:
        for branch in subgraphs(holder):
            result = shape
            if branch is not shape.graph:
                edit.after(branch.outputs[0])
                result = edit.op("Identity", edit.ints(_NOT_RUN))
                result.dtype = Type.INT64
            branch.outputs.append(result)
        holder.resize_outputs(len(holder.outputs) + 1)
        shape = holder.outputs[-1]
        shape.name, shape.dtype = edit.name("squeezed_shape"), Type.INT64
    edit.model.graph.outputs.append(shape)
    return shape.name


def _always_one(shapes: Sequence[Array]) -> list[int] | None:
    if len({len(shape) for shape in shapes}) != 1:
        return None
    return [int(axis) for axis in np.flatnonzero((np.array(shapes) == 1).all(axis=0))]


REPAIR = Repair(
    "squeeze_axes_named",
    name_axes,
    "TensorRT must know which axes {places} removes. It now removes those that had size 1 in "
    "every test run.",
    "Name the axis, as in x.squeeze(1).",
    observe=observe,
)
