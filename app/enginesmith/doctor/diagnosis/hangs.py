"""Nodes that TensorRT's compiler may never come back from. No failure would name them."""

from enginesmith.doctor.graph.outline import Outline

RECURRENT_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# At batch 1, TensorRT-RTX 1.4 and 1.7 hang on most such layers, and are slow on the others.
MOST_UNITS_THAT_HANG = 6


def preventive_steps(outline: Outline) -> list[str]:
    """Each is a repair's code and its operators, as a recipe has them. Most models need none."""
    tiny = {
        node.op
        for node in outline.nodes
        if node.op in RECURRENT_GATES and node.integer("hidden_size", 0) <= MOST_UNITS_THAT_HANG
    }
    return [" ".join(("recurrence_widened", *sorted(tiny)))] if tiny else []
