"""A line of Python that cuts a model off before the nodes that cannot be built."""

from collections.abc import Collection

from enginesmith.doctor.graph.outline import Outline

# With more, the cut runs through the middle of the model, and a client could not do the rest.
_MOST_OUTPUTS = 8


def cut_before(outline: Outline, labels: Collection[str]) -> str | None:
    """None if nothing would be left, or if the graph has parts that the tool cannot cut."""
    if outline.model.functions or any(node.parent for node in outline.nodes):
        return None
    graph = outline.model.graph
    inputs = [value.name for value in graph.input if value.name not in outline.constants]
    pending = [node for node in outline.nodes if node.label in labels]
    removed = set(pending)
    while pending:
        for name in filter(None, pending.pop().proto.output):
            users = set(outline.consumers.get(name, ())) - removed
            removed |= users
            pending += users
    needed = [name for node in outline.nodes if node in removed for name in node.proto.input]
    computed = outline.downstream(inputs) - set(inputs)
    outputs = [
        name
        for name in dict.fromkeys([*needed, *(value.name for value in graph.output)])
        if name in computed and outline.producers[name] not in removed
    ]
    if not 0 < len(outputs) <= _MOST_OUTPUTS:
        return None
    return f"onnx.utils.extract_model('model.onnx', 'cut.onnx', {inputs}, {outputs})"
