"""Goes through a graph in order, mending each node before it runs at the new batch size."""

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Unsupported, attribute, label, optional
from enginesmith.doctor.graph.evaluation import sources
from enginesmith.doctor.repairs.batch import operands, shapes
from enginesmith.doctor.repairs.batch.rows import Layout, Rows
from enginesmith.doctor.repairs.repair import Place


def mend_graph(rows: Rows, graph: ir.Graph) -> list[Place]:
    nodes = list(graph)
    last_user = {value: node for node in nodes for value in sources(node)}
    places = []
    for node in nodes:
        read = sources(node)
        places += _mend_node(rows, node)
        for value in read:  # Memory stays at that of a plain run.
            is_done = last_user[value] is node and value.graph is graph
            if is_done and not value.is_graph_input() and not value.is_graph_output():
                rows.old.known.pop(value, None)
                rows.new.known.pop(value, None)
    return places


def _mend_node(rows: Rows, node: ir.Node) -> list[Place]:
    outputs = [value for value in node.outputs if value.name]
    for value in outputs:
        rows.old[value]
    inputs, before = tuple(node.inputs), _form(node)
    batched = next((value for value in sources(node) if value in rows.layouts), None)
    places = _mend_subgraphs(rows, node)
    rows.editor.before(node)
    if node.op_type in shapes.RULES and batched is inputs[0]:
        shapes.RULES[node.op_type](rows, node)
    elif node.op_type in ("Expand", "Reshape") and len(inputs) > 1:
        operands.match_shaped(rows, node)
    elif batched is not None and batched in inputs:
        operands.match_operands(rows, node, batched)
    for value in outputs:
        try:
            rows.observe(value, batched, reshaped=node.op_type in ("Reshape", "Flatten"))
        except Unsupported as error:
            problem = f"'{label(node)}' ({node.op_type}) works at one batch size only: {error}"
            raise Unsupported(problem) from None
    return places if _form(node) == before else [*places, Place.of(node)]


def _form(node: ir.Node) -> tuple[object, ...]:
    return node.op_type, *node.inputs, *map(id, node.attributes.values())


def _mend_subgraphs(rows: Rows, node: ir.Node) -> list[Place]:
    """Loop bodies as on their first step. Both branches of an If, where both can run."""
    if node.op_type == "Loop":
        body = attribute(node, "body")
        for world in (rows.old, rows.new):
            world.known |= {body.inputs[0]: np.array(0, np.int64), body.inputs[1]: np.array(True)}
        for index, formal in enumerate(body.inputs[2:], start=2):
            actual = optional(node, index)
            assert actual is not None
            shape = np.shape(rows.old[actual])
            if actual not in rows.layouts and len(shape) > 1 and shape[0] == rows.old_size:
                rows.editor.before(node)  # A state that starts from a constant.
                actual = rows.repeat(actual, Layout(0))
                node.replace_input_with(index, actual)
            rows.old.known[formal], rows.new.known[formal] = rows.old[actual], rows.new[actual]
            rows.observe(formal, actual if actual in rows.layouts else None, reshaped=False)
            if formal in rows.layouts and formal.shape is not None:
                formal.shape = ir.Shape([None] * len(formal.shape))
        return mend_graph(rows, body)
    places = []
    if node.op_type == "If" and node.inputs[0] is not None:
        taken = "then_branch" if rows.old[node.inputs[0]].item() else "else_branch"
        for branch in ("then_branch", "else_branch"):
            try:
                places += mend_graph(rows, attribute(node, branch))
            except Unsupported:
                if branch == taken:
                    raise
    return places
