"""Finds the nodes on which TensorRT may hang, crash or be wrong. No failure would name them."""

from collections.abc import Sequence

from enginesmith.core.fixes import Fix, joined
from enginesmith.doctor.diagnosis.causes import FALLBACK
from enginesmith.doctor.graph.operators import CASTS, REORDERS
from enginesmith.doctor.graph.outline import Node, Outline

RECURRENT_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# At batch 1, TensorRT-RTX 1.4 and 1.7 hang on most such layers, and are slow on the others.
MOST_UNITS_THAT_HANG = 6
_COPIES = REORDERS | CASTS | {"Dropout"}
_MOST_TAPS = 15


def preventive_steps(outline: Outline, is_rtx: bool) -> list[str]:
    """Lists the repairs that must precede the first compile.

    Each is a repair's code and its operators, as a recipe has them. Most models need none.
    """
    tiny = {node.op for node in outline.nodes if _is_tiny(node)}
    steps = [" ".join(("recurrence_widened", *sorted(tiny)))] if tiny else []
    # No RTX builds it, and 1.6 aborts where the others refuse.
    if is_rtx and any(node.op == "RoiAlign" for node in outline.nodes):
        steps.append("operators_replaced RoiAlign")
    if _has_unsafe_attention(outline):
        steps.append("operators_expanded Attention")
    if is_rtx and any(_is_row_filter(outline, node) for node in outline.nodes):
        steps.append("depthwise_unrolled Conv")
    return steps


def is_row_kernel(shape: Sequence[object], groups: int) -> bool:
    """Tells whether these are the weights of a short depthwise convolution along a row."""
    return groups > 1 and any(shape == (groups, 1, 1, taps) for taps in range(2, _MOST_TAPS + 1))


def fix_for_hang(node: Node) -> Fix | None:
    if not _is_tiny(node):
        return None
    return joined(f"Give it {MOST_UNITS_THAT_HANG + 1} units or more.", FALLBACK)


def _is_row_filter(outline: Outline, node: Node) -> bool:
    groups = node.integer("group", 1) if node.op == "Conv" else 1
    return groups > 1 and is_row_kernel(outline.shape(node.input(1)) or (), groups)


def _has_unsafe_attention(outline: Outline) -> bool:
    """Tells whether one lies in a subgraph, or reads one tensor twice as query, key and value."""
    nodes = [n for n in outline.nodes if n.op == "Attention" and n.proto.domain in ("", "ai.onnx")]
    sources = _sources(outline) if nodes else {}
    return any(
        node.parent or len({sources.get(name, name) for name in node.proto.input[:3]}) < 3
        for node in nodes
    )


def _sources(outline: Outline) -> dict[str, str]:
    """Gives one name to tensors that the compiler may merge: copies, and repeated steps."""
    sources: dict[str, str] = {}
    first_made: dict[object, str] = {}
    for node in outline.nodes:
        inputs = tuple(sources.get(name, name) for name in node.proto.input)
        attributes = tuple(one.SerializeToString() for one in node.proto.attribute)
        for index, name in enumerate(node.proto.output):
            if inputs and node.op in _COPIES:
                sources[name] = inputs[0]
            else:
                sources[name] = first_made.setdefault((node.op, inputs, attributes, index), name)
    return sources


def _is_tiny(node: Node) -> bool:
    return node.op in RECURRENT_GATES and node.integer("hidden_size", 0) <= MOST_UNITS_THAT_HANG
