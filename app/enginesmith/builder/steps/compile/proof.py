"""Proves a rewritten graph equal to the upload, at the sizes of the build's profiles."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from enginesmith.backends.interface import RunError
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.graph.outline import edited_copy
from enginesmith.doctor.profiles.space import Sizes, resized
from enginesmith.doctor.proofs.equality import proof_shapes, prove_equal
from enginesmith.doctor.proofs.stand_in import HALF_TYPES, compute_in_float32
from enginesmith.doctor.subject import Subject
from enginesmith.verification.comparison import Rule

# Attention's work grows as the square of its length, so its proof stays near the usual sizes.
_ATTENTION_GROWTH = 8


def prove(build: BuildContext, subject: Subject, model: Path, row_by_row: bool) -> str | None:
    """Returns why the graph is not shown to be equal, or None if it is."""
    if build.recipe.base is None:
        return f"ONNX Runtime cannot run the original: {subject.no_reference}"
    shapes = _shapes(build, subject, row_by_row)
    build.reporter.log(f"Comparing the rewritten graph with the original at {len(shapes)} shapes")
    rules = subject.rules
    if subject.precision == "int8":
        # A tie that rounds the other way moves a few values by a whole step.
        rules = {n: Rule("jumpy") if r.is_continuous else r for n, r in rules.items()}
    with _loadable(build, subject, model) as graph:
        return prove_equal(subject.prober, graph, shapes, rules, subject.proof_tolerance)


def run_proof_cases(build: BuildContext, subject: Subject, model: Path) -> list[Arrays]:
    """Returns the graph's outputs at each size of a proof. Raises RunError."""
    with _loadable(build, subject, model) as graph:
        cases = map(subject.prober.case, _shapes(build, subject, row_by_row=False))
        return [build.reference.run(graph, case.inputs) for case in cases]


def _shapes(build: BuildContext, subject: Subject, row_by_row: bool) -> list[Sizes]:
    recipe, prober = build.recipe, subject.prober
    assert recipe.base is not None
    cap = recipe.case_cap
    if any(node.op == "Attention" for node in subject.outline.nodes):
        cap = min(cap, _ATTENTION_GROWTH * prober.space.cost(recipe.base))
    shapes = proof_shapes(prober, recipe.base, recipe.profiles, cap)
    if prober.rows and subject.baked and not row_by_row:
        shapes = [resized(sizes, prober.space.batch, prober.rows.size) for sizes in shapes]
    return list(dict.fromkeys(shapes))


@contextmanager
def _loadable(build: BuildContext, subject: Subject, model: Path) -> Iterator[Path]:
    """Gives the graph, or a float32 stand-in where ONNX Runtime lacks kernels for its halves."""
    with tempfile.TemporaryDirectory(dir=build.job.work_dir) as folder:
        try:
            build.reference.load(model)
        except RunError:
            if halves := HALF_TYPES & subject.outline.element_types():
                model = edited_copy(model, Path(folder), partial(compute_in_float32, types=halves))
        yield model
