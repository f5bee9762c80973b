"""Finds the values that a model's last steps flatten, such as the logits behind a label.

A classifier gives nearly every generated input the same answer, so equal answers prove little.
"""

from enginesmith.doctor.graph.operators import REORDERS, named
from enginesmith.doctor.graph.outline import Outline

_SATURATING = {"Sigmoid", "HardSigmoid", "Softmax", "LogSoftmax", "Hardmax", "Tanh", "Exp", "Erf"}
_SATURATING |= {"Relu", "Elu", "Selu", "Gelu", "HardSwish", "Softplus", "Clip", "Min", "Max"}
_SATURATING |= {"ArgMax", "ArgMin", "TopK", "Round", "Floor", "Ceil", "Sign", "Cast", "Equal"}
_SATURATING |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_PASSING = REORDERS | named(
    "Dropout Concat Add Sub Mul Neg Abs Log Pow Sqrt Where Not And Or BatchNormalization"
)
# These pass with one operand from the request. With two, they attend or normalize.
_WEIGHTED = {"MatMul", "Gemm", "Div"}
_PICKING = {"Gather", "GatherElements", "Slice", "Split", "ReduceMax", "ReduceMin", "ReduceMean"}
_PICKING |= {"ReduceSum", "ArrayFeatureExtractor"}


def saturated_values(outline: Outline) -> list[str]:
    """Searches back from the outputs, as far as the layers that mix positions."""
    graph = outline.model.graph
    from_request = outline.downstream(value.name for value in graph.input)
    written = {name for node in graph.node for name in node.output}
    outputs = [value.name for value in graph.output]
    # With each value: whether only a part of it, or a total over it, reaches the output.
    pending, found = [(name, False) for name in outputs], set()
    seen = set(pending)
    while pending:
        name, is_picked = pending.pop()
        if (node := outline.producers.get(name)) is None:
            continue
        sources = from_request.intersection(node.proto.input)
        if node.op in _SATURATING:
            # Before a pick, padded places may differ and do no harm. So only a head is followed.
            if is_picked and node.op not in ("Sigmoid", "Softmax", "ArgMax", "TopK"):
                continue
            found |= sources
        elif node.op == "Where" and not is_picked:
            found |= sources  # No test value may ever choose one of its sides.
        elif node.op in _PICKING:
            is_picked = True
        elif node.op not in _PASSING and not (node.op in _WEIGHTED and len(sources) == 1):
            continue
        fresh = {(source, is_picked) for source in sources} - seen
        seen |= fresh
        pending += fresh
    return sorted((found & written) - set(outputs))
