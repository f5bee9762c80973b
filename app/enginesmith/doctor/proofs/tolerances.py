"""Says how closely each output of a graph can be expected to match, and why."""

from dataclasses import dataclass
from typing import Literal

from onnx import TensorProto

from enginesmith.core.targets import Backend
from enginesmith.core.tensors import DTYPES, is_float
from enginesmith.doctor.diagnosis.boundary import output_types
from enginesmith.doctor.graph.operators import REORDERS, RESHAPES, named
from enginesmith.doctor.graph.outline import Node, Outline
from enginesmith.verification.comparison import Rule

Precision = Literal["fp32", "fp16", "bf16", "int8"]


@dataclass(frozen=True)
class Tolerance:
    """The errors that a precision allows, each as a share of an output's largest magnitude."""

    # Between two graphs, or two batches, on one runtime.
    proof: float
    onnxruntime: float
    tensorrt: float


# TensorRT multiplies fp32 as TF32, which has the mantissa of fp16. "int8" stands for fp8 too.
TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(1e-4, 1e-3, 1e-2),
    "fp16": Tolerance(5e-3, 3e-2, 3e-2),
    "bf16": Tolerance(3e-2, 1e-1, 1e-1),
    "int8": Tolerance(1e-2, 2e-1, 2e-1),
}

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_QUANTIZING = ("Quantize", "DynamicQuantize", "QLinear", "QGemm", "QAttention", "TRT_FP8")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_CHOOSING = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "Hardmax", "Sign"}
_CHOOSING |= {"Round", "Floor", "Ceil", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_SELECTING = {"TopK", "NonMaxSuppression", "NonZero", "Compress"}
_KEEPING_ORDER = RESHAPES | {"Cast"}
_KEEPING_RANGE = REORDERS | named("Cast Slice Split Gather Resize ReduceMean ReduceMax")


def graph_precision(outline: Outline) -> Precision:
    """Finds the coarsest arithmetic in the graph."""
    if any(node.op.startswith(_QUANTIZING) for node in outline.nodes):
        return "int8"
    types = outline.element_types()
    if TensorProto.BFLOAT16 in types:
        return "bf16"
    return "fp16" if TensorProto.FLOAT16 in types else "fp32"


def engine_tolerance(backend: Backend, *precisions: Precision) -> float:
    return max(float(getattr(TOLERANCES[precision], backend)) for precision in precisions)


def output_rules(outline: Outline) -> dict[str, Rule]:
    inputs = outline.model.graph.input
    floats = [value.name for value in inputs if value.type.tensor_type.elem_type in _FLOATS]
    floats += [name for name, tensor in outline.constants.items() if tensor.data_type in _FLOATS]
    rounded = outline.downstream(floats)
    # Masks and shapes pass through floats too, but hold whole numbers and have no near ties.
    measured = outline.downstream(
        name for name in floats if name not in outline.constants or outline.constants[name].dims
    )
    chosen, selected = (
        outline.downstream(
            name
            for node in outline.nodes
            if node.op in ops and not measured.isdisjoint(node.proto.input)
            for name in node.proto.output[node.op == "TopK" :]
        )
        for ops in (_CHOOSING, _SELECTING)
    )
    random = outline.downstream(
        name for node in outline.nodes if _draws(outline, node) for name in node.proto.output
    )
    rules = {}
    for name, datatype in output_types(outline).items():
        if name in random:
            rules[name] = Rule("random")
        elif datatype == "BYTES":
            rules[name] = Rule("jumpy" if name in rounded else "exact")
        elif datatype and not is_float(DTYPES[datatype]) and (rule := _indices(outline, name)):
            rules[name] = rule
        elif name in selected:
            rules[name] = Rule("detections")
        elif datatype and not is_float(DTYPES[datatype]):
            rules[name] = Rule("jumpy" if name in rounded else "exact")
        else:
            rules[name] = Rule("jumpy") if name in chosen else _continuous(outline, name)
    return rules


def _continuous(outline: Outline, name: str) -> Rule:
    """Takes `name` for probabilities if every way back from it ends at a Sigmoid or a Softmax."""
    pending, seen = [name], set()
    ends: set[str | None] = set()
    while pending:
        seen.add(name := pending.pop())
        node = outline.producers.get(name)
        if node and node.op == "If":
            place = list(node.proto.output).index(name)
            sources = [o.name for one in node.proto.attribute for o in one.g.output[place:][:1]]
        elif node and node.op in (*_KEEPING_RANGE, "Concat"):
            sources = list(node.proto.input if node.op == "Concat" else node.proto.input[:1])
        else:
            sources = []
            ends.add(node.op if node else None)
        pending += set(sources) - seen
    if ends in ({"Sigmoid"}, {"Softmax"}):
        return Rule("sigmoid" if "Sigmoid" in ends else "softmax")
    return Rule(has_probabilities=not ends.isdisjoint({"Sigmoid", "Softmax"}))


def _draws(outline: Outline, node: Node) -> bool:
    if node.op == "Dropout" and (training := node.input(2)):
        flag = outline.constants.get(training)
        return flag is None or any(flag.raw_data) or any(flag.int32_data)
    return node.op.startswith(_RANDOM)


def _indices(outline: Outline, name: str) -> Rule | None:
    node = outline.producers.get(name)
    for _ in outline.nodes:  # A graph with a cycle must not hang this.
        if node is None or node.op not in _KEEPING_ORDER:
            break
        name = node.input(0)
        node = outline.producers.get(name)
    if node is None or node.op not in ("ArgMax", "ArgMin", "TopK") or name != node.proto.output[-1]:
        return None
    graph = outline.model.graph
    written = {value.name for value in graph.input} | {v for one in graph.node for v in one.output}
    if node.input(0) not in written:
        return None
    return Rule("indices", node.input(0), node.integer("axis", -1 if node.op == "TopK" else 0))
