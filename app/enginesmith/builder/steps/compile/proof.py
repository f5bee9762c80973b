"""Proves a rewritten graph equal to the upload, at the sizes of the build's profiles."""

from pathlib import Path

from enginesmith.builder.steps.context import BuildContext
from enginesmith.doctor.profiles.space import resized
from enginesmith.doctor.proofs.equality import proof_shapes, prove_equal
from enginesmith.doctor.subject import Subject
from enginesmith.verification.comparison import Rule


def prove(build: BuildContext, subject: Subject, model: Path, row_by_row: bool) -> str | None:
    """Why it is not shown to be equal, if it is not."""
    base, rows, batch = build.recipe.base, subject.prober.rows, subject.prober.space.batch
    if base is None:
        return f"ONNX Runtime cannot run the original: {subject.no_reference}"
    shapes = proof_shapes(subject.prober, base, build.recipe.profiles, build.recipe.case_cap)
    if rows and subject.baked and not row_by_row:
        shapes = list(dict.fromkeys(resized(sizes, batch, rows.size) for sizes in shapes))
    build.reporter.log(f"Comparing the rewritten graph with the original at {len(shapes)} shapes")
    rules = subject.rules
    if subject.precision == "int8":
        # A tie that rounds the other way moves a few values by a whole step.
        rules = {n: Rule("jumpy") if r.is_continuous else r for n, r in rules.items()}
    return prove_equal(subject.prober, model, shapes, rules, subject.proof_tolerance)
