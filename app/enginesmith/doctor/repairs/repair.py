"""What a repair is."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from enginesmith.core.findings import Severity
from enginesmith.core.fixes import Fix
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.graph.editing import Editor, Unsupported, label, nodes_of

# The operators that the runtime complained of. Empty if it named none.
Blamed = Collection[str]
Results = Sequence[ir.Value | None]
Rule = Callable[[Editor, ir.Node], Results]
# Runs a graph at the sizes of the proof, and returns the outputs of each run.
RunCases = Callable[[Path], list[Arrays]]
# In a node's metadata, where the conversion to fp16 finds it.
STAYS_IN_FP32 = "enginesmith.fp32"


@dataclass(frozen=True)
class Place:
    """A node that was rewritten or, with no `op`, an input or output."""

    name: str
    op: str | None = None

    @classmethod
    def of(cls, node: ir.Node) -> "Place":
        return cls(label(node), node.op_type)


@dataclass(frozen=True)
class Repair:
    # The finding's code, and the name of the step in a recipe.
    code: str
    # Changes the model, whose types and shapes have been inferred, and says where.
    rewrite: Callable[[ir.Model, Blamed], list[Place]]
    # `{places}` is filled in.
    message: str
    fix: Fix | str
    severity: Severity = "info"
    # The original runs at one batch size only, so the proof must go row by row.
    frees_batch: bool = False
    # Learns from runs what `rewrite` must know, as words that it gets in place of the operators.
    observe: Callable[[Path, RunCases, Path], tuple[str, ...]] | None = None


def in_fp32(rule: Rule) -> Rule:
    """Keeps a rule's nodes in fp32, for coordinates or long sums that fp16 would spoil."""

    def marked(edit: Editor, node: ir.Node) -> Results:
        assert node.graph is not None
        old = set(node.graph)
        results = rule(edit, node)
        for new in set(node.graph) - old:
            new.metadata_props[STAYS_IN_FP32] = "yes"
        return results

    return marked


def apply_rules(
    model: ir.Model, rules: Mapping[str, Rule], ops: Blamed, domain: str = ""
) -> list[Place]:
    """Replaces each node of `ops` by what its rule builds. A node that no rule fits is left."""
    editor = Editor(model)
    places = []
    for node in nodes_of(model):
        if node.domain == domain and node.op_type in rules and node.op_type in ops:
            place = Place.of(node)
            editor.before(node)
            try:
                editor.replace(node, rules[node.op_type](editor, node))
            except Unsupported:
                continue  # What the rule had built is unused, and is tidied away.
            places.append(place)
    return places
