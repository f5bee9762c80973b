"""Runs the search on a real graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from enginesmith.backends.interface import RunError
from enginesmith.doctor.graph.editing import label
from enginesmith.doctor.reduction.cuts import Cut, Cutter
from enginesmith.doctor.reduction.judges import CutJudge, Evidence
from enginesmith.doctor.reduction.parts import Part, Parts
from enginesmith.doctor.reduction.search import smallest_failing


@dataclass(frozen=True)
class Reduction:
    # The first node at fault or, if the time ran out, the run of nodes that it is in.
    suspects: list[ir.Node]
    # Those of the smallest cut that fails.
    nodes: list[ir.Node]


def reduce_graph(
    parts: Parts,
    cutter: Cutter,
    judge: CutJudge,
    keep: Callable[[Cut, Evidence], None],
    log: Callable[[str], None],
    hint: str | None,
    is_certain: bool,
) -> Reduction | None:
    """Cuts a graph down to the nodes that fail, or returns None if no cut fails.

    `keep` gets each that does, and the last is the smallest. The whole graph is the dearest to
    test, so it is left out if its failure `is_certain`.
    """
    verdicts: dict[Part, bool] = {}

    def fails(numbers: Sequence[int]) -> bool:
        part = parts.of_steps(numbers)
        if part not in verdicts and part.outputs:
            span = " to ".join(dict.fromkeys(label(parts.steps[numbers[at]]) for at in (0, -1)))
            try:
                evidence = judge(cut := cutter.cut(part))
            except RunError:
                evidence, outcome = None, "ONNX Runtime cannot run what it needs"
            else:
                outcome = "fails" if evidence else "does not fail so"
                if evidence:
                    keep(cut, evidence)
            verdicts[part] = evidence is not None
            log(f"{len(numbers)} of {len(parts.steps)} nodes ({span}): {outcome}")
        return verdicts.get(part, False)

    if not parts.steps or not (is_certain or fails(range(len(parts.steps)))):
        return None
    names = [node.name or f"node_of_{label(node)}" for node in parts.steps]
    found = smallest_failing(len(names), fails, names.index(hint) if hint in names else None)
    if not fails(found.nodes):
        return None
    suspects = [parts.steps[number] for number in found.suspects]
    return Reduction(suspects, list(parts.of_steps(found.nodes).nodes))
