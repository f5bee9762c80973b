"""What a build tries before it refuses an engine whose answers differ."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from enginesmith.builder.steps.compile.graph import Compilation
from enginesmith.builder.steps.compile.retreat import drop_added_profiles, drop_smallest_sizes
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.engine import WrongEngine, verify
from enginesmith.builder.steps.verify.exact_products import largest_plain_error, multiply_exactly
from enginesmith.builder.steps.verify.examples import ExampleNearlyMatches
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import offer
from enginesmith.doctor.reduction.suspect import Answers, Failure, Suspect
from enginesmith.doctor.subject import Subject

# Compiles the model in another way, and tells whether that gave an engine.
_Remedy = Callable[[BuildContext, Subject, Compilation, Finding], bool]


def verify_compiled(build: BuildContext, subject: Subject, compiled: Compilation) -> Path | None:
    """Verifies the compiled engine.

    A wrong engine is compiled again at a higher precision. Then it loses what nobody asked for:
    the added profiles, or else the tiny sizes, or else both.
    """
    without_tiny_sizes = partial(drop_smallest_sizes, profiles=build.recipe.profiles)
    remedies: list[_Remedy] = [
        _raise_precision,
        drop_added_profiles,
        without_tiny_sizes,
        drop_added_profiles,
    ]
    before = list(build.findings)
    while True:
        noted, cases, refused = len(build.findings), None, None
        try:
            cases = verify(build, subject, compiled.profiles, compiled.parsed.outputs)
        except (WrongEngine, ExampleNearlyMatches) as error:
            build.reporter.log(error.findings[0].message)
            refused = error
        # The next verification, if there is one, notes its own.
        findings, build.findings[noted:] = build.findings[noted:], []
        if multiply_exactly(build, subject, compiled, refused):
            continue
        if isinstance(refused, WrongEngine):
            while remedies:
                if remedies.pop(0)(build, subject, compiled, refused.findings[0]):
                    break
            else:
                # No narrower engine came of it, so only the error is worth telling.
                kept = (f for f in build.findings if f in before or f.code != "profile_narrowed")
                build.findings[:] = kept
                build.suspect = _wrong_engine(build, subject, compiled, refused.findings[0])
                raise refused
            continue
        build.findings += findings
        if refused:
            raise refused
        _note_amplified_rounding(build, subject)
        return cases


def _note_amplified_rounding(build: BuildContext, subject: Subject) -> None:
    """Warns if rounding alone moves the answers far.

    Verification allows what rounding alone does, which a higher precision would avoid.
    """
    precision, result = build.job.options.precision, build.verification
    if precision == "model" or not (result and result.passed and result.tolerance):
        return
    worst = largest_plain_error(build, subject)
    if worst and (error := worst.relative_error or 0) > result.tolerance:
        message = (
            f"With precision={precision}, output '{worst.output}' is off by {error:.2g} of its "
            f"largest value, where {result.tolerance:g} is usual. It passes because this model "
            "amplifies any rounding."
        )
        fix = offer(
            "To hold the engine to that, set {}. The build then keeps the nodes that "
            f"{precision} harms at a higher precision.",
            tolerance=f"{result.tolerance:g}",
        )
        build.note(Finding("warning", "rounding_amplified", message, fix))


def _raise_precision(
    build: BuildContext, subject: Subject, compiled: Compilation, error: Finding
) -> bool:
    if build.job.options.precision == "model" or error.code != "verification_failed":
        return False
    from enginesmith.builder.steps.verify.fp32_retry import keep_more_in_fp32

    if finding := keep_more_in_fp32(build, subject, compiled):
        build.note(finding)
    return finding is not None


def _wrong_engine(
    build: BuildContext, subject: Subject, compiled: Compilation, error: Finding
) -> Suspect:
    assert build.signature is not None
    is_lowered = build.job.options.precision != "model"
    unlowered = build.task.engine_graph(subject.graph) if is_lowered else None
    failure = Failure("wrong" if error.code == "verification_failed" else "cannot_run")
    answers = Answers(build.signature, build.cases, unlowered)
    return Suspect(build.backend, compiled.compiled, compiled.profiles, failure, answers)
