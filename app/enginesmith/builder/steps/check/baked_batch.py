"""A graph whose batch is declared free, and that holds one size of it inside."""

from dataclasses import replace
from pathlib import Path

from enginesmith.backends.interface import CompileError, Problem, RunError
from enginesmith.builder.steps.check.profiles import corner_error, offer_profiles
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import joined
from enginesmith.doctor.diagnosis.explanation import locate
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.flattening import lost_rows
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.space import Space
from enginesmith.doctor.subject import Subject


class _BakedBatch(CompileError):
    """The graph would compile, and then be wrong or fail at all but one batch size."""


def baked_failure(subject: Subject, model: Path) -> CompileError | None:
    """Tells how `model`, the subject or a rewrite, fails at the batch that the upload did."""
    if subject.baked is None:
        return None
    prober, sizes = subject.prober, subject.baked.sizes
    try:
        outputs = prober.reference.run(model, prober.inputs(sizes, 0))
    except RunError as error:
        node = locate(Problem(str(error)), Outline(model).written_nodes())
        return _BakedBatch([Problem(str(error), *((node.label, node.op) if node else ()))])
    # The node that makes such an output is not the one at fault, so none is blamed.
    flaw = sizes[prober.space.batch[0]] > 1 and lost_rows(subject.outline, prober.space, outputs)
    return _BakedBatch([Problem(flaw)]) if flaw else None


def baked_error(build: BuildContext, subject: Subject, failure: CompileError) -> Finding | None:
    """Explains a batch size that is baked in. Returns None for a failure of another kind."""
    if not (isinstance(failure, _BakedBatch) and subject.baked and subject.prober.rows):
        return None
    space, size = subject.prober.space, subject.prober.rows.size
    pinned = [_at_batch(planned, space, size) for planned in build.recipe.profiles]
    error = corner_error(subject, subject.baked)
    export = f"Write x.shape[0] where the code has {size}, and export again."
    return replace(
        error,
        code="batch_baked_in",
        message=f"A batch size of {size} is baked into the graph. {error.message}",
        fix=joined(export, offer_profiles(build, space, pinned)),
    )


def _at_batch(planned: PlannedProfile, space: Space, size: int) -> PlannedProfile:
    published = tuple(
        (size, size, size) if place in space.batch else span
        for place, span in enumerate(planned.published)
    )
    return replace(planned, published=published)
