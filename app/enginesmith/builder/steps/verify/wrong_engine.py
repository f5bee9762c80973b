"""What a build tries before it refuses an engine whose answers differ."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from enginesmith.builder.steps.compile.graph import Compilation
from enginesmith.builder.steps.compile.retreat import drop_added_profiles, drop_smallest_sizes
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.attempt import Attempt
from enginesmith.builder.steps.verify.engine import WrongEngine
from enginesmith.builder.steps.verify.exact_products import (
    INTOLERABLE,
    largest_plain_error,
    multiplies_as_tf32,
    with_exact_products,
)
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
    attempt = Attempt.at_verifying(build, subject, compiled)
    attempt = with_exact_products(build, subject, compiled, attempt)
    while isinstance(wrong := attempt.refused, WrongEngine):
        while remedies:
            if remedies.pop(0)(build, subject, compiled, wrong.findings[0]):
                break
        else:
            # No narrower engine came of it, so only the error is worth telling.
            kept = (f for f in build.findings if f in before or f.code != "profile_narrowed")
            build.findings[:] = kept
            build.suspect = _wrong_engine(build, subject, compiled, wrong.findings[0])
            raise wrong
        attempt = Attempt.at_verifying(build, subject, compiled)
    build.findings += attempt.findings
    if attempt.refused:
        raise attempt.refused
    _note_amplified_rounding(build, subject)
    return attempt.cases


def _note_amplified_rounding(build: BuildContext, subject: Subject) -> None:
    """Warns if rounding alone moves the answers far.

    Verification allows what rounding alone does, which a higher precision would avoid.
    """
    precision, result = build.job.options.precision, build.verification
    worst = largest_plain_error(build, subject)
    if not (result and result.passed and result.tolerance and worst):
        return
    if precision == "model":
        if not multiplies_as_tf32(build, subject):
            return
        limit, cause = INTOLERABLE * result.tolerance, "On a GPU"
        fix = offer("The CPU rounds less, with {}.", backend="onnxruntime")
    else:
        limit, cause = result.tolerance, f"With precision={precision}"
        fix = offer(
            "To hold the engine to that, set {}. The build then keeps the nodes that "
            f"{precision} harms at a higher precision.",
            tolerance=f"{result.tolerance:g}",
        )
    if (error := worst.relative_error or 0) > limit:
        message = (
            f"{cause}, output '{worst.output}' is off by {error:.2g} of its largest value, where "
            f"{result.tolerance:g} is usual. It passes because this model amplifies any rounding."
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
