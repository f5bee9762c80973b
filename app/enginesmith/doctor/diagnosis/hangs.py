"""Nodes that TensorRT's compiler may never come back from. No failure would name them."""

from enginesmith.core.fixes import Fix, joined
from enginesmith.doctor.diagnosis.causes import FALLBACK
from enginesmith.doctor.graph.outline import Node, Outline

RECURRENT_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# At batch 1, TensorRT-RTX 1.4 and 1.7 hang on most such layers, and are slow on the others.
MOST_UNITS_THAT_HANG = 6


def preventive_steps(outline: Outline, is_rtx: bool) -> list[str]:
    """Each is a repair's code and its operators, as a recipe has them. Most models need none."""
    tiny = {node.op for node in outline.nodes if _is_tiny(node)}
    steps = [" ".join(("recurrence_widened", *sorted(tiny)))] if tiny else []
    # No RTX builds it, and 1.6 aborts where the others refuse.
    if is_rtx and any(node.op == "RoiAlign" for node in outline.nodes):
        steps.append("operators_replaced RoiAlign")
    return steps


def fix_for_hang(node: Node) -> Fix | None:
    if not _is_tiny(node):
        return None
    return joined(f"Give it {MOST_UNITS_THAT_HANG + 1} units or more.", FALLBACK)


def _is_tiny(node: Node) -> bool:
    return node.op in RECURRENT_GATES and node.integer("hidden_size", 0) <= MOST_UNITS_THAT_HANG
