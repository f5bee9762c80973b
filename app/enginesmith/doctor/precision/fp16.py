"""precision=fp16."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from enginesmith.core.findings import Finding, Severity
from enginesmith.core.fixes import Fix, advise, joined, offer
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import label, subgraphs
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.precision import casting, selection
from enginesmith.doctor.precision.masks import shrink_fills
from enginesmith.doctor.precision.norms import norm_nodes
from enginesmith.doctor.precision.ranges import Ranges, is_fp32, measure
from enginesmith.doctor.precision.result import Choice, Lowered, PrecisionError, already_low
from enginesmith.doctor.repairs.recurrent import part_from_casts
from enginesmith.doctor.repairs.repair import Place
from enginesmith.doctor.repairs.steps import fresh_path, name_places


def to_fp16(
    model: Path, cases: Sequence[Arrays], work_dir: Path, keep: Sequence[str] | None = None
) -> Lowered:
    """Converts a graph to fp16.

    With `keep`, the `kept` of an earlier call, exactly those nodes stay in fp32 again.
    """
    with explained("fp16"):
        graph = graph_files.load(model)
        if finding := already_low(graph, "fp16"):
            return Lowered(model, [finding])
        prepare(graph)
        findings, kept, choices = halve(graph, measure(graph, cases, work_dir), keep)
        if not cases:
            findings.append(_UNCHECKED)
        tidy(graph)
        return Lowered(
            graph_files.save(graph, fresh_path(work_dir, "fp16")), findings, kept, choices
        )


@contextmanager
def explained(precision: str) -> Iterator[None]:
    try:
        yield
    except PrecisionError:
        raise
    except Exception as error:  # From ONNX Runtime or onnx_ir, which share no other base.
        finding = Finding(
            "error",
            "precision_failed",
            f"precision={precision} needs to run the model on ONNX Runtime to learn the range of "
            "its values, and to rewrite it. That failed.",
            joined(
                offer("Build with {}.", precision="model"),
                f"Or convert the model to {precision} before you upload.",
            ),
            detail=str(error),
        )
        raise PrecisionError(finding) from error


def prepare(model: ir.Model) -> None:
    """Makes one flat graph, with every constant as a weight and every type known."""
    if model.functions:
        InlinePass()(model)
    for node in list(model.graph):
        value = node.outputs[0]
        tensor = ir.convenience.get_const_tensor(value) if node.op_type == "Constant" else None
        if tensor is not None and not value.is_graph_output():
            weight = ir.val(str(value.name), tensor.dtype, ir.Shape(tensor.shape.numpy()))
            weight.const_value = tensor
            value.replace_all_uses_with(weight)
            model.graph.remove(node, safe=True)
            model.graph.register_initializer(weight)
    tidy(model)
    infer(model)


def halve(
    model: ir.Model, ranges: Ranges, keep: Sequence[str] | None, spared: Sequence[ir.Node] = ()
) -> tuple[list[Finding], list[str], list[Choice]]:
    shrink_fills(model, ranges)
    staying = selection.fp32_by_kind(model) | set(spared)
    free = [node for node in model.graph if node not in staying]
    peaks = selection.overflowing(ranges, selection.HEADROOM)
    norms = norm_nodes(model.graph)
    if keep is None:
        chosen = selection.imprecise(model, ranges) | set(peaks) | norms
    else:
        names = set(keep)
        chosen = {node for node in free if label(node) in names}
        too_large = selection.overflowing(ranges, headroom=1)
        if new := [node for node in free if node in too_large and node not in chosen]:
            raise PrecisionError(_new_overflow(new, too_large))
    kept = [node for node in free if node in chosen]
    findings = _findings(model, kept, peaks, norms)
    names_kept = [label(node) for node in kept]
    choices = [
        Choice(label(node), label(node), node.op_type)
        for node in free
        if node not in chosen and any(v and is_fp32(v) for v in (*node.inputs, *node.outputs))
    ]
    casting.lower(model, staying | chosen)
    part_from_casts(model)
    return findings, names_kept, choices


def _findings(
    model: ir.Model, kept: list[ir.Node], peaks: dict[ir.Node, float], norms: set[ir.Node]
) -> list[Finding]:
    findings = []
    if large := [node for node in kept if node in peaks]:
        message = (
            f"Values reach {max(peaks[node] for node in large):.3g}, near or past fp16's limit of "
            f"65504, so these nodes stay in fp32: {name_places(_places(large), most=20)}."
        )
        fix = "None is needed. For a graph wholly in fp16, scale these values down in the model."
        # A norm stays in fp32 whatever its values are, so nothing was changed for its sake.
        repaired = not norms.issuperset(large)
        findings.append(_at(large[0], "warning", "fp16_overflow", message, fix, repaired))
    others = [node for node in kept if node not in peaks]
    if others := others + [node for node in model.graph if subgraphs(node)]:
        message = (
            "These nodes stay in fp32, as they hold a norm's sum of squares, values too small for "
            "fp16, indices that it would round, or subgraphs whose values cannot be seen: "
            f"{name_places(_places(others))}."
        )
        findings.append(_at(others[0], "info", "fp16_partial", message, None))
    return findings


def _new_overflow(nodes: list[ir.Node], peaks: dict[ir.Node, float]) -> Finding:
    message = (
        f"With the new weights, values reach {max(peaks[node] for node in nodes):.3g}, past fp16's "
        f"limit of 65504, at nodes that the engine runs in fp16: {name_places(_places(nodes))}."
    )
    fix = advise(
        "Upload the model as a new version with {}, in place of a refit.", precision="fp16"
    )
    return _at(nodes[0], "error", "fp16_overflow", message, fix)


def _places(nodes: list[ir.Node]) -> list[Place]:
    return [Place.of(node) for node in nodes]


def _at(
    node: ir.Node,
    severity: Severity,
    code: str,
    message: str,
    fix: Fix | str | None,
    repaired: bool = False,
) -> Finding:
    return Finding(severity, code, message, fix, label(node), repaired, node.op_type)


_UNCHECKED = Finding(
    "warning",
    "fp16_partial",
    "No input could be run, so only the weights were checked for fp16 overflow.",
    advise("Upload real inputs: {}", sample="@inputs.npz"),
)
