"""New weights for an engine: its build's rewrites are repeated, and nothing compiles."""

from pathlib import Path

from enginesmith.backends.interface import CompileError, RunError
from enginesmith.backends.messages import without_noise
from enginesmith.builder.job import RefitSource
from enginesmith.builder.steps.check.profiles import forget_misleading_names
from enginesmith.builder.steps.compile.lengths import with_lengths_from_shapes
from enginesmith.builder.steps.compile.precision import lower
from enginesmith.builder.steps.compile.proof import prove
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.doctor.refusal import Refusal, refusal
from enginesmith.doctor.subject import SPLIT_PRODUCTS, Subject

_UPLOAD_ANEW = "Upload it to POST /models, which builds a new engine."


def refit(build: BuildContext, subject: Subject, source: RefitSource) -> Path:
    """Returns the graph whose weights the engine now has."""
    recipe = build.recipe
    if recipe.base is not None:
        try:
            subject.prober.case(recipe.base)
        except RunError as error:
            message = f"The model does not run with the new weights: {without_noise(str(error))}"
            raise refusal("refit_failed", message, _UPLOAD_ANEW) from None
    repeat_repairs(build, subject)
    if recipe.proved_repairs and (reason := prove(build, subject, subject.graph, True)):
        message = f"The first build's repairs do not hold for the new weights: {reason}"
        raise refusal("refit_failed", message, _UPLOAD_ANEW)
    graph = subject.graph
    if SPLIT_PRODUCTS in recipe.repairs:
        from enginesmith.doctor.repairs import replay

        graph = replay(graph, [SPLIT_PRODUCTS], build.job.work_dir)
    if build.job.options.precision != "model":
        lowered = lower(build, subject, recipe.kept_in_fp32)
        build.note(*lowered.findings)
        graph = lowered.model

    graph = build.task.engine_graph(graph)
    build.reporter.log("Putting the new weights into the engine")
    try:
        build.compiler.refit(source.engine, graph, build.engine)
    except CompileError as error:
        detail = without_noise(str(error))
        message = f"The engine did not take the new weights: {detail}"
        raise Refusal(
            Finding("error", "refit_failed", message, _UPLOAD_ANEW, detail=detail)
        ) from None
    build.note(Finding("info", "refitted", "The engine of an earlier version got these weights."))
    return graph


def repeat_repairs(build: BuildContext, subject: Subject) -> None:
    """Brings the subject to where the earlier build had it before any change of precision."""
    recipe = build.recipe
    subject.no_reference = subject.no_reference or (
        "it ran on none of the inputs tried" if recipe.base is None else None
    )
    forget_misleading_names(build, subject)
    if recipe.padded_axes:
        subject.graph = with_lengths_from_shapes(build, subject.graph, recipe.padded_axes)
    if recipe.proved_repairs:
        from enginesmith.doctor.repairs import replay

        build.phase("repair", "Repeating the repairs of the first build")
        subject.graph = replay(subject.graph, recipe.proved_repairs, build.job.work_dir)
