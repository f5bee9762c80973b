"""Finds the nodes on which TensorRT's compiler may hang or crash. No failure would name them."""

from enginesmith.core.fixes import Fix, joined
from enginesmith.doctor.diagnosis.causes import FALLBACK
from enginesmith.doctor.graph.operators import REORDERS
from enginesmith.doctor.graph.outline import Node, Outline

RECURRENT_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# At batch 1, TensorRT-RTX 1.4 and 1.7 hang on most such layers, and are slow on the others.
MOST_UNITS_THAT_HANG = 6


def preventive_steps(outline: Outline, is_rtx: bool) -> list[str]:
    """Lists the repairs that prevent a hang.

    Each is a repair's code and its operators, as a recipe has them. Most models need none.
    """
    tiny = {node.op for node in outline.nodes if _is_tiny(node)}
    steps = [" ".join(("recurrence_widened", *sorted(tiny)))] if tiny else []
    # No RTX builds it, and 1.6 aborts where the others refuse.
    if is_rtx and any(node.op == "RoiAlign" for node in outline.nodes):
        steps.append("operators_replaced RoiAlign")
    if any(_is_unsafe_attention(outline, node) for node in outline.nodes):
        steps.append("operators_expanded Attention")
    return steps


def fix_for_hang(node: Node) -> Fix | None:
    if not _is_tiny(node):
        return None
    return joined(f"Give it {MOST_UNITS_THAT_HANG + 1} units or more.", FALLBACK)


def _is_unsafe_attention(outline: Outline, node: Node) -> bool:
    """Tells whether it lies in a subgraph, or reads one tensor twice as query, key and value."""
    if node.op != "Attention" or node.proto.domain not in ("", "ai.onnx"):
        return False
    sources = {_source(outline, node.input(index)) for index in range(3)}
    return node.parent is not None or len(sources) < 3


def _source(outline: Outline, name: str) -> str:
    """Looks behind the steps that the compiler merges, if they are done twice, or drops."""
    for _ in outline.nodes:  # A damaged graph may hold a cycle.
        node = outline.producers.get(name)
        if node is None or node.op not in REORDERS | {"Cast"}:
            break
        name = node.input(0)
    return name


def _is_tiny(node: Node) -> bool:
    return node.op in RECURRENT_GATES and node.integer("hidden_size", 0) <= MOST_UNITS_THAT_HANG
