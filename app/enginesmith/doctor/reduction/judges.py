"""Whether a cut fails in the way that the whole graph did."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from enginesmith.backends.interface import Problem, RunError
from enginesmith.backends.messages import without_noise
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.doctor.proofs.tolerances import output_rules
from enginesmith.doctor.reduction.cuts import Cut, holds
from enginesmith.doctor.reduction.sandbox import Sandbox
from enginesmith.doctor.reduction.suspect import Failure
from enginesmith.system.stalls import allowed_silence
from enginesmith.verification.comparison import Comparer, Pair

# What changes in a message as the graph around its cause shrinks.
_INCIDENTAL = re.compile(r"(?<=implementation for node).*|\{ForeignNode\[.*?\]\}|\d+")
_ALIKE = 0.85


@dataclass(frozen=True)
class Evidence:
    what_happens: str
    expected: Arrays = field(default_factory=dict)


CutJudge = Callable[[Cut], Evidence | None]


def by_compiling(sandbox: Sandbox, failure: Failure, stall_seconds: float) -> CutJudge:
    def judge(cut: Cut) -> Evidence | None:
        size = sum(file.stat().st_size for file in cut.model.parent.glob(f"{cut.model.name}*"))
        silence = allowed_silence(stall_seconds, size, len(cut.part.nodes))
        found = sandbox.compile(cut.model, cut.profiles, silence)
        if found is None or found.kind != failure.kind:
            return None
        if found.kind == "stalled":
            return Evidence(f"Its compile makes no progress for {silence:.0f} s.")
        if found.kind == "crashed":
            return Evidence(f"The process that compiles it {found.problems[0].text}.")
        same = next((one for one in found.problems if _is_alike(one, failure.problems[0])), None)
        if same is None:
            return None
        # For an operator that it lacks, TensorRT says only "false".
        where = f" at {same.op}" if same.op else ""
        return Evidence(f'Its compile fails{where}, with the error "{without_noise(same.text)}".')

    return judge


def by_running(
    sandbox: Sandbox,
    failure: Failure,
    reference: Reference,
    tolerance: float,
    lower: Callable[[Cut], Path | None] = lambda cut: cut.model,
) -> CutJudge:
    """Returns a judge that compares the engine of what `lower` makes of a cut, against ONNX Runtime
    on the cut itself."""

    def judge(cut: Cut) -> Evidence | None:
        expected = reference.run(cut.model, cut.inputs, seconds=sandbox.seconds_left())
        model = lower(cut)
        if model is None or sandbox.compile(model, cut.profiles):
            return None
        fitting = [n for n, profile in enumerate(cut.profiles) if holds(profile, cut.inputs)]
        try:
            pairs = [Pair(expected, sandbox.run(cut.inputs, number)) for number in fitting]
        except RunError as error:
            text = f"Its engine does not run: {without_noise(str(error))}"
            return Evidence(text, expected) if failure.kind == "cannot_run" else None
        if failure.kind == "cannot_run":
            return None
        comparer = Comparer(output_rules(Outline(cut.model)), tolerance, [expected])
        flaw = comparer.first_flaw(pairs)
        return Evidence(f"Against ONNX Runtime, its {flaw}.", expected) if flaw else None

    return judge


def _is_alike(one: Problem, other: Problem) -> bool:
    left, right = (_INCIDENTAL.sub("", without_noise(p.text)) for p in (one, other))
    ratio = difflib.SequenceMatcher(None, left, right, autojunk=False).ratio()
    return one.op == other.op and ratio >= _ALIKE
