"""Faults in how a graph's nodes are connected, which the runtimes report without a place."""

import graphlib
from dataclasses import replace

from enginesmith.core.findings import Finding
from enginesmith.doctor.diagnosis.causes import INVALID_GRAPH
from enginesmith.doctor.diagnosis.explanation import at_node
from enginesmith.doctor.graph.outline import Node, Outline
from enginesmith.doctor.refusal import listed

_MAX_ERRORS = 8


def wiring_errors(outline: Outline) -> list[Finding]:
    """Of the main graph. Nodes that are merely out of order are no fault."""
    graph = outline.model.graph
    nodes = [node for node in outline.written_nodes() if node.parent is None]
    makers = {name: node for node in nodes for name in node.proto.output if name}
    given = {"", *(v.name for v in graph.input), *(v.name for v in graph.initializer)}
    given |= {sparse.values.name for sparse in graph.sparse_initializer}
    errors = [
        _at(node, f"it reads {listed(missing)}, which no input, weight or node provides")
        for node in nodes
        if (missing := [n for n in node.proto.input if n not in given and n not in makers])
    ]
    sources = {node: [makers[n] for n in node.proto.input if n in makers] for node in nodes}
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        first, *cycle = error.args[1]
        path = listed([node.label for node in cycle])
        errors.append(_at(first, f"it depends on its own result, by way of {path}"))
    return errors[:_MAX_ERRORS]


def _at(node: Node, fault: str) -> Finding:
    return at_node(replace(INVALID_GRAPH, message=fault), node, None)
