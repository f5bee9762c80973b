"""Turns a runtime's failure into findings: the node, the cause in plain words, and the fix."""

import re
from collections.abc import Sequence
from dataclasses import replace

from enginesmith.backends.interface import CompileError, Problem
from enginesmith.backends.messages import without_noise
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import joined, offer
from enginesmith.core.targets import Target
from enginesmith.doctor.diagnosis.causes import FALLBACK, OUT_OF_MEMORY, UNTYPED_OUTPUT, Cause
from enginesmith.doctor.diagnosis.cutting import cut_before
from enginesmith.doctor.diagnosis.layers import operators_behind, without_names
from enginesmith.doctor.diagnosis.symptoms import find_cause, foreseen_cause, is_merged_decoder
from enginesmith.doctor.diagnosis.warnings import memory_warning
from enginesmith.doctor.graph.outline import Node, Outline
from enginesmith.doctor.refusal import listed

MAX_FINDINGS = 50
_MENDED_BY_A_CUT = ("build_failed", "unsupported_operator", "data_dependent_shape")
_NO_RULE = {
    "TensorRT": joined(
        "No rule knows this error; the build's log has all that TensorRT said. Another "
        "release may build the model.",
        FALLBACK,
    ),
    "ONNX Runtime": joined(
        "No rule knows this error. Check the file with "
        "onnx.checker.check_model(path, full_check=True).",
        offer("Or try {}.", backend="tensorrt"),
    ),
}

# Where the runtimes put a node's name. Any other name in the text is only a second choice.
_NAMING = re.compile(r"Name:'([^']+)'|with name '([^']+)'|[Nn]ode \(([^)]+)\)|Invalid Node - (\S+)")
_OPERATOR = re.compile(
    r"running (\w+) node|:(\w+)\(-?\d+\) is not|for (\w+)(?:\(| with)|Op \((\w+)\)"
)
# Layers that TensorRT compiles as one. Its ends are no likelier to be at fault than the rest.
_FUSED_RANGE = re.compile(r"\{ForeignNode\[(.+?)\.\.\.(.+?)\]\}")
_FLOAT_SIZE = re.compile(r"Network input (.+?) is a shape tensor and must have type")
_NO_KERNEL = "Could not find any implementation"
# Words of the runtimes' messages that people also use as names.
_COMMON_WORDS = {"input", "output", "shape", "reshape", "tensor", "profile", "axis", "a", "node"}


def explain(failure: CompileError, outline: Outline, target: Target) -> list[Finding]:
    is_rtx = target.name == "tensorrt-rtx"
    nodes = outline.written_nodes()
    located = [(problem, locate(problem, nodes)) for problem in failure.problems]
    memory = memory_warning(failure.warnings)
    findings = [_finding(one.text, node, outline, target, memory) for one, node in located]
    uncut = [f.node for f in findings if f.node and f.code in _MENDED_BY_A_CUT]
    # A vague line that follows a precise one is its consequence.
    findings = [f for f in findings if f.node or f.code != "build_failed"] or findings
    if target.backend == "tensorrt":
        blamed = {finding.node for finding in findings}
        for node in nodes:
            top_k = max(outline.integers(node.input(1)) or [0]) if node.op == "TopK" else None
            cause = foreseen_cause(node, top_k, is_rtx)
            if cause and node.label not in blamed:
                foreseen = at_node(cause.for_edition(is_rtx), node, None)
                findings.append(replace(foreseen, severity="warning"))
    first, *rest = _merged(findings)[:MAX_FINDINGS]
    uncut += [f.node for f in findings if f.node and f.severity == "warning"]
    if first.node in uncut and (line := cut_before(outline, uncut)):
        first = replace(first, fix=joined(first.fix, f"To keep only the steps before it: {line}"))
    return [first, *rest]


def locate(problem: Problem, nodes: Sequence[Node]) -> Node | None:
    by_label = {node.label: node for node in nodes}
    if problem.node in by_label:
        return by_label[problem.node]
    text = _FUSED_RANGE.sub("", without_noise(problem.text))
    if problem.op:
        same = [node for node in nodes if node.op == problem.op]
        if found := [node for node in same if node.index == problem.node_index] or same:
            return found[0]
    for name in (name for match in _NAMING.findall(text) for name in match):
        if name in by_label:
            return by_label[name]
    words = [word.strip(":.") for word in re.split(r"""[\s,()\[\]{}'"]+|\.\.\.""", text)]
    words += [word.strip("[]") for word in re.findall(r"""[^\s,()'"]+""", text)]
    words = [word for word in words if word not in _COMMON_WORDS]
    # TensorRT numbers the layers that it makes from one node.
    names = [*words, *(re.sub(r"_\d+$", "", word) for word in words)]
    ops = operators_behind(text)
    ops |= {op for match in _OPERATOR.findall(text) for op in match if op}
    candidates = [node for node in nodes if node.op in ops]
    if "Unsupported reduction type" in text:
        scatters = (node for node in nodes if node.op == "ScatterElements")
        candidates = [n for n in scatters if n.attribute("reduction", b"none") != b"none"][:1]
    if "Dilated Deconv" in text:
        candidates = [
            n for n in candidates if _is_spread(n, "strides") and _is_spread(n, "dilations")
        ][:1]
    candidates = list(filter(is_merged_decoder, candidates)) or candidates
    named = [by_label[name] for name in names if name in by_label]
    if likely := [node for node in named if node in candidates or not candidates]:
        return likely[0]
    if len(candidates) == 1 or (candidates and ("registered" in text or ops == {"Attention"})):
        return candidates[0]
    tensors = set(words)
    touching = [node for node in candidates if tensors & {*node.proto.input, *node.proto.output}]
    touching += [node for node in nodes if tensors & set(node.proto.output) - {""}]
    return next(iter(touching or (nodes if len(nodes) == 1 else ())), None)


def _is_spread(node: Node, name: str) -> bool:
    steps = node.attribute(name)
    return isinstance(steps, list) and max(steps, default=1) > 1


def at_node(cause: Cause, node: Node | None, detail: str | None) -> Finding:
    if node is None:
        message = f"{cause.message[0].upper()}{cause.message[1:]}."
        return Finding("error", cause.code, message, cause.fix, detail=detail)
    return Finding(
        "error",
        cause.code,
        f"Node {node_title(node)}: {cause.message}.",
        cause.fix,
        node=node.label,
        op=node.op,
        scope=node.scope,
        detail=detail,
    )


def node_title(node: Node) -> str:
    return f"'{node.label}' ({node.op}{f', in {node.scope}' if node.scope else ''})"


def _finding(
    text: str, node: Node | None, outline: Outline, target: Target, memory: str | None
) -> Finding:
    runtime = "TensorRT" if target.backend == "tensorrt" else "ONNX Runtime"
    detail = without_noise(text)
    if is_float := _FLOAT_SIZE.search(text):
        return _float_size(is_float[1], detail)
    cause = find_cause(without_names(text, outline), node, runtime)
    if memory and _NO_KERNEL in text:
        cause, detail = OUT_OF_MEMORY, f"{detail}\n{without_noise(memory)}"
    if node is None and (fused := _FUSED_RANGE.search(text)):
        first, last = (_end_of_range(name, outline) for name in fused.groups())
        cause = cause or Cause("build_failed", "it found no way to build them", _NO_RULE[runtime])
        where = f"TensorRT fused the nodes from {first} to {last}"
        cause = replace(cause, message=f"{where}, and failed there: {cause.message}")
    elif cause is None:
        message = f"{runtime} failed with: {detail.rstrip('.')}"
        cause = Cause("build_failed", message, _NO_RULE[runtime])
    elif "convertDtype(output" in text and (untyped := _untyped_outputs(outline)):
        cause = replace(UNTYPED_OUTPUT, message=f"{UNTYPED_OUTPUT.message}: {listed(untyped)}")
    elif cause.code == "unsupported_opset":
        cause = replace(cause, message=f"{cause.message} (it is {outline.opset()})")
    elif node is None and cause.code != "runtime_failed":
        cause = replace(cause, message=f"{cause.message}. {runtime} says: {detail.rstrip('.')}")
    cause = cause.for_edition(target.name == "tensorrt-rtx")
    finding = at_node(cause, node, None if detail == "false" else detail)
    if node and cause.code in (
        "build_failed",
        "unsupported_type",
        "shape_conflict",
        "needs_constant",
    ):
        inputs = "; ".join(outline.describe(name) for name in node.proto.input[:8] if name)
        return replace(finding, message=f"{finding.message} Its inputs are: {inputs or 'none'}.")
    return finding


def _float_size(name: str, detail: str) -> Finding:
    message = (
        f"The values of input '{name}' set the size of a tensor, and TensorRT takes such values "
        "only from an input of 32- or 64-bit integers."
    )
    fix = joined(
        f"Export the model with '{name}' as an integer input, and give the range of its values in "
        'the profile, marked "values": true.',
        FALLBACK,
    )
    return Finding("error", "shape_tensor_needs_values", message, fix, input=name, detail=detail)


def _end_of_range(layer: str, outline: Outline) -> str:
    node = locate(Problem(layer, node=layer), outline.written_nodes())
    return node_title(node) if node else f"'{layer}'"


def _untyped_outputs(outline: Outline) -> list[str]:
    return [
        output.name
        for output in outline.model.graph.output
        if output.type.WhichOneof("value") in (None, "tensor_type")
        and not output.type.tensor_type.elem_type
    ]


def _merged(findings: Sequence[Finding]) -> list[Finding]:
    """Makes one finding for all the nodes of one operator that fail alike."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        key = (finding.severity, finding.code, finding.op, finding.fix)
        groups.setdefault(key if finding.node else finding, []).append(finding)
    merged = []
    for first, *rest in groups.values():
        others = dict.fromkeys(one.node for one in rest if one.node and one.node != first.node)
        also = f" The same goes for {listed(others)}." if others else ""
        merged.append(replace(first, message=first.message + also))
    return merged
