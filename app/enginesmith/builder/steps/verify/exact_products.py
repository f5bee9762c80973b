"""Compiles a model again with fp32's whole precision, if a GPU's rounding spoils its answers."""

from enginesmith.builder.steps.compile.graph import Compilation
from enginesmith.builder.steps.compile.repair import adopt
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.attempt import Attempt
from enginesmith.builder.steps.verify.engine import WrongEngine, is_rounding
from enginesmith.builder.steps.verify.examples import ExampleDiffers
from enginesmith.core.findings import OutputError
from enginesmith.doctor.subject import SPLIT_PRODUCTS, Subject

TF32_BACKENDS = ("tensorrt",)
# Times the tolerance: an error that is too large to serve, although rounding explains it.
# The worst values of DINOv2 and T5 are off by twice the tolerance, which harms nobody.
INTOLERABLE = 10
_TURNED_BY_TIES = ("jumpy", "detections", "indices")


def multiplies_as_tf32(build: BuildContext, subject: Subject) -> bool:
    is_fp32 = build.job.options.precision == "model" and subject.precision == "fp32"
    return is_fp32 and build.backend in TF32_BACKENDS


def largest_plain_error(build: BuildContext, subject: Subject) -> OutputError | None:
    """Returns the worst of the outputs that passed, and that only rounding should move."""
    rules = build.task.engine_rules(subject.rules)
    outputs = build.verification.outputs if build.verification else ()
    plain = (one for one in outputs if one.passed and rules[one.output].kind == "close")
    return max(plain, key=lambda one: one.relative_error or 0, default=None)


def with_exact_products(
    build: BuildContext, subject: Subject, compiled: Compilation, first: Attempt
) -> Attempt:
    """Splits the products if the first attempt points to TF32, and keeps them if they are right."""
    if not (multiplies_as_tf32(build, subject) and _shows_rounding(build, subject, first)):
        return first
    from enginesmith.doctor.repairs import apply_proved

    build.phase("repair", "The GPU's rounding moves the answers. Splitting the products")
    split = apply_proved(subject.graph, [SPLIT_PRODUCTS], lambda *_: None, build.job.work_dir)
    if not split.steps or compiled.compile(split.model):
        return first
    second = Attempt.at_verifying(build, subject, compiled)
    if not isinstance(second.refused, WrongEngine):
        adopt(build, subject, split)
        return second
    build.reporter.log("That engine is wrong. Going back to the whole products")
    return Attempt.at_verifying(build, subject, compiled) if compiled.again() else second


def _shows_rounding(build: BuildContext, subject: Subject, attempt: Attempt) -> bool:
    if isinstance(attempt.refused, ExampleDiffers):
        return attempt.refused.passes_within(INTOLERABLE)
    result, worst = build.verification, largest_plain_error(build, subject)
    if not (result and result.tolerance and result.outputs):
        return False
    error = (worst and worst.relative_error) or 0
    if not attempt.refused:
        return error > INTOLERABLE * result.tolerance
    rules = build.task.engine_rules(subject.rules)
    return error > result.tolerance or all(
        one.passed or is_rounding(one) or rules[one.output].kind in _TURNED_BY_TIES
        for one in result.outputs
    )
