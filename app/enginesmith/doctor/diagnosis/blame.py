"""Puts what a search has found into a finding, in the names of the upload."""

from collections.abc import Sequence
from dataclasses import replace

from enginesmith.backends.interface import CompileError, Problem
from enginesmith.core.findings import Finding
from enginesmith.core.targets import Target
from enginesmith.doctor.diagnosis.explanation import explain, node_title
from enginesmith.doctor.diagnosis.pitfalls import fix_for_hang
from enginesmith.doctor.graph.outline import Node, Outline
from enginesmith.doctor.refusal import listed

_REPRODUCER = "GET /builds/ID/reproducer and enginesmith check --reduce give it"


def with_culprit(
    finding: Finding,
    problems: Sequence[Problem],
    suspects: Sequence[str],
    smallest: Sequence[str],
    upload: Outline,
    target: Target,
) -> Finding:
    """`suspects` and `smallest` are labels of nodes in the graph as it was compiled."""
    origins = _Origins(upload)
    within = [node.label for node in origins.of(smallest)]
    nodes = origins.of(suspects)
    # A node that the runtime itself named stands, as does one in a subgraph or function.
    is_inner = any(one.parent and one.label == finding.node for one in upload.written_nodes())
    if finding.node in within or is_inner or any(one.op for one in problems) or not nodes:
        return finding
    offer = f"A model of only {listed(within)} fails in the same way: {_REPRODUCER}."
    if len(nodes) > 1:
        message = (
            f"{finding.message} The fault lies in the nodes from {node_title(nodes[0])} to "
            f"{node_title(nodes[-1])}. The search stopped there, at ENGINESMITH_REDUCE_SECONDS."
        )
        return replace(finding, message=f"{message} {offer}")
    (node,) = nodes
    message = f"{finding.message} The first node at fault is {node_title(node)}."
    if problems and (finding.node or finding.code == "build_failed"):
        # With the node known, a rule may know the cause.
        known = CompileError([replace(problems[0], node=node.label)])
        again = explain(known, upload, target)[0]
        if again.node == node.label and (finding.node or again.code != "build_failed"):
            finding, message = again, again.message
    if finding.code == "build_stalled" and (fix := fix_for_hang(node)):
        finding = replace(finding, fix=fix)
    message = f"{message} {offer}"
    return replace(finding, message=message, node=node.label, op=node.op, scope=node.scope)


class _Origins:
    """A rewrite names its nodes after the node or the tensor that they stand for."""

    def __init__(self, upload: Outline) -> None:
        nodes = [*upload.nodes, *upload.written_nodes()]
        self._known = {name: users[0] for name, users in upload.consumers.items() if users}
        self._known |= {name: node for node in nodes for name in node.proto.output}
        self._known |= {node.label: node for node in nodes}

    def of(self, labels: Sequence[str]) -> list[Node]:
        found: dict[str, Node] = {}
        for name in labels:
            while name and name not in self._known:
                name = name.rpartition("/")[0]
            if name:
                found.setdefault(self._known[name].label, self._known[name])
        return list(found.values())
