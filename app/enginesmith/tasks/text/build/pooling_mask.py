"""Gives a graph a second mask, so that its pooling can leave out a prompt that its layers read."""

from pathlib import Path

import onnx_ir as ir

from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Editor, required
from enginesmith.tasks.text.spec import POOLING_MASK


def with_pooling_mask(path: Path, to: Path, ids: str, mask: str | None, states: str | None) -> Path:
    """Adds the input. What the graph computes from `states` then reads it in place of `mask`."""
    model = graph_files.load(path)
    graph = model.graph
    like = next(value for value in graph.inputs if value.name == (mask or ids))
    added = ir.val(POOLING_MASK, like.dtype, like.shape)
    graph.inputs.append(added)
    if states:
        start = next(value for value in graph.outputs if value.name == states)
        _redirect(Editor(model), start, like, added)
    return graph_files.save(model, to)


def _redirect(edit: Editor, states: ir.Value, mask: ir.Value, added: ir.Value) -> None:
    """Makes the pooling read the added mask.

    The layers may share values of the mask with the pooling, so those are computed twice.
    """
    while (source := states.producer()) and source.op_type in ("Identity", "Cast"):
        states = required(source, 0)
    pooling, twins = {states}, {mask: added}
    for node in list(edit.model.graph):
        inputs = [twins.get(value, value) if value else None for value in node.inputs]
        if pooling.intersection(node.inputs):
            pooling.update(node.outputs)
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value)
        elif inputs != list(node.inputs) and states not in node.outputs:
            # Those that the pooling does not read are dropped later, as no output needs them.
            edit.before(node)
            attributes, count = node.attributes.values(), len(node.outputs)
            twin = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=count)
            twins |= zip(node.outputs, edit.insert(twin).outputs, strict=True)
