"""Finds where a graph that cannot be run node by node computes with a size, by its wiring alone."""

from enginesmith.core.tensors import FREE
from enginesmith.doctor.graph.operators import ELEMENTWISE, MOVES, READS_SHAPE
from enginesmith.doctor.graph.outline import Node, Outline

# By operator, the input through which a size sets only the shape of the result.
_SHAPING = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Resize": 3}
# A token may depend on its position, whereas a row must not.
_SHAPING_A_LENGTH = _SHAPING | {"Range": 1, "Slice": 2}


def node_using_size(outline: Outline, is_batch: bool) -> Node | None:
    """Returns a node at which the batch's size, or else a length, can change an answer."""
    graph, shaping = outline.model.graph, _SHAPING if is_batch else _SHAPING_A_LENGTH
    data = outline.downstream(v.name for v in graph.input if v.name not in outline.constants)
    # With each value: whether its elements hold the size. If not, it is a constant of that size.
    pending = [(node.proto.output[0], True) for node in outline.nodes if _measures(outline, node)]
    seen = set(pending)
    while pending:
        name, holds_size = pending.pop()
        for node in outline.consumers.get(name, ()):
            if node.op in READS_SHAPE or _picks_other_size(outline, node, is_batch):
                continue
            slots = {slot for slot, one in enumerate(node.proto.input) if one == name}
            if holds_size:
                passes_on = slots != {shaping.get(node.op)}
            else:
                passes_on = node.op not in ELEMENTWISE | MOVES | {"Trilu"}
            meets_data = not data.isdisjoint(node.proto.input)
            if holds_size and passes_on and (meets_data or node.op in ("If", "Loop")):
                return node
            fresh = {(one, passes_on) for one in node.proto.output if not meets_data} - seen
            seen |= fresh
            pending += fresh
    return None


def _measures(outline: Outline, node: Node) -> bool:
    if node.op not in READS_SHAPE:
        return False
    shape = outline.shape(node.input(0))
    return (
        shape is None or FREE in shape[node.integer("start", 0) : node.integer("end", len(shape))]
    )


def _picks_other_size(outline: Outline, node: Node, is_batch: bool) -> bool:
    """Tells whether the node takes one size from a shape, and not the one that is followed."""
    source = outline.producers.get(node.input(0))
    if node.op not in ("Gather", "Slice") or not source or source.op != "Shape":
        return False
    axes = outline.integers(node.input(1)) or []
    is_one = (
        node.op == "Gather" or axes == [-1] or outline.integers(node.input(2)) == [sum(axes) + 1]
    )
    if len(axes) != 1 or not is_one or source.proto.attribute:
        return False
    axis, shape = axes[0], outline.shape(source.input(0)) or ()
    if -len(shape) <= axis < len(shape):
        if shape[axis] != FREE:
            return True
        axis %= len(shape)
    return (axis == 0) != is_batch
