"""An engine that is wrong at a low precision: finds the fewest nodes to keep out of it."""

from collections.abc import Sequence
from contextlib import closing

from enginesmith.builder.steps.compile.graph import Compilation
from enginesmith.builder.steps.compile.precision import convert
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding, Verification
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.precision.result import Choice
from enginesmith.doctor.reduction.sandbox import Sandbox, Setup
from enginesmith.doctor.reduction.search import OutOfTime, fewest_needed
from enginesmith.doctor.refusal import Refusal
from enginesmith.doctor.repairs.repair import Place
from enginesmith.doctor.repairs.steps import name_places
from enginesmith.doctor.subject import Subject
from enginesmith.verification.engine import verify_engine


def keep_more_in_fp32(
    build: BuildContext, subject: Subject, compilation: Compilation
) -> Finding | None:
    """Compiles again, if the precision is the cause and some of the graph can do without more."""
    job, choices = build.job, compilation.choices
    if len(choices) < 2 or not job.reduce_seconds:
        return None
    build.phase(
        "reduce", f"The answers differ. Finding the nodes that {job.options.precision} harms"
    )
    setup = Setup(build.backend, job.config, job.options, job.work_dir)
    with closing(Sandbox(setup, job.reduce_seconds)) as sandbox:
        chosen = _search(build, subject, compilation, sandbox)
    kept = [*(build.recipe.kept_in_fp32 or ()), *(choice.key for choice in chosen)]
    if not chosen or len(chosen) == len(choices) or not compilation.again_keeping(kept):
        return None
    places = name_places([Place(choice.node, choice.op) for choice in chosen], most=20)
    message = (
        f"With precision={job.options.precision} the engine's answers differed from the upload's, "
        f"so these nodes keep a higher precision too: {places}."
    )
    fix = "None is needed. If a larger error is acceptable, raise tolerance."
    return Finding("warning", "precision_raised", message, fix, chosen[0].node, True, chosen[0].op)


def _search(
    build: BuildContext, subject: Subject, compilation: Compilation, sandbox: Sandbox
) -> list[Choice]:
    choices, kept = compilation.choices, build.recipe.kept_in_fp32 or []

    def verified(numbers: Sequence[int]) -> Verification | None:
        assert build.signature is not None
        sandbox.seconds_left()
        try:
            graph = convert(build, subject, [*kept, *(choices[n].key for n in numbers)]).model
        except Refusal:
            return None
        failure = sandbox.compile(build.task.engine_graph(graph), compilation.profiles)
        graph_files.remove(graph)
        result = None if failure else verify_engine(sandbox, build.signature, build.cases)
        outcome = "right" if result and result.passed else "wrong"
        build.reporter.log(
            f"With {len(numbers)} of {len(choices)} nodes left as they are: {outcome}"
        )
        return result if result and result.passed else None

    def error(result: Verification) -> float:
        rules = build.task.engine_rules(subject.rules)
        smooth = (one for one in result.outputs if rules[one.output].is_continuous)
        return max((one.relative_error or 0 for one in smooth), default=0)

    try:
        # The sandbox leaves out the warm shapes, so it may not see the fault at all.
        best = None if verified([]) else verified(range(len(choices)))
    except OutOfTime:
        return []
    if best is None:
        return []
    # An engine that only just passes these few cases would fail on others.
    limit = max((best.tolerance or 0) / 2, 2 * error(best))

    def suffices(numbers: Sequence[int]) -> bool:
        result = verified(numbers)
        return result is not None and error(result) <= limit

    return [choices[number] for number in fewest_needed(len(choices), suffices)]
