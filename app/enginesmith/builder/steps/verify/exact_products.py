"""Compiles a model again with fp32's whole precision, if a GPU's rounding spoils its answers."""

from enginesmith.builder.steps.compile.graph import Compilation
from enginesmith.builder.steps.compile.repair import adopt
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.engine import is_rounding
from enginesmith.builder.steps.verify.examples import ExampleNearlyMatches
from enginesmith.core.findings import OutputError
from enginesmith.doctor.refusal import Refusal
from enginesmith.doctor.subject import Subject

TF32_BACKENDS = ("tensorrt",)
_STEP = "products_split"
# Times the tolerance: an error that is too large to serve, although rounding explains it.
# The worst values of DINOv2 and T5 are off by twice the tolerance, which harms nobody.
_INTOLERABLE = 10
_TURNED_BY_TIES = {"jumpy", "detections", "indices"}


def largest_plain_error(build: BuildContext, subject: Subject) -> OutputError | None:
    """Returns the worst of the outputs that passed, and that only rounding should move."""
    rules = build.task.engine_rules(subject.rules)
    outputs = build.verification.outputs if build.verification else ()
    plain = (one for one in outputs if one.passed and rules[one.output].kind == "close")
    return max(plain, key=lambda one: one.relative_error or 0, default=None)


def multiply_exactly(
    build: BuildContext, subject: Subject, compilation: Compilation, refused: Refusal | None
) -> bool:
    """Splits the products if the last verification points to TF32, and tells whether it did."""
    is_fp32 = build.job.options.precision == "model" and subject.precision == "fp32"
    is_tf32 = is_fp32 and build.backend in TF32_BACKENDS and _STEP not in build.recipe.repairs
    if not (is_tf32 and _shows_rounding(build, subject, refused)):
        return False
    from enginesmith.doctor.repairs import apply_proved

    build.phase("repair", "The GPU's rounding moves the answers. Splitting the products")
    # Verification is its proof. Such a model amplifies even fp32's rounding past a proof's limit.
    repaired = apply_proved(subject.graph, [_STEP], lambda *_: None, build.job.work_dir)
    if not repaired.steps or compilation.compile(repaired.model):
        return False
    adopt(build, subject, repaired)
    return True


def _shows_rounding(build: BuildContext, subject: Subject, refused: Refusal | None) -> bool:
    if isinstance(refused, ExampleNearlyMatches):
        return True
    result, worst = build.verification, largest_plain_error(build, subject)
    if not (result and result.tolerance and result.outputs):
        return False
    error = (worst and worst.relative_error) or 0
    if refused:
        rules = build.task.engine_rules(subject.rules)
        failed = {rules[one.output].kind for one in result.outputs if not one.passed}
        return error > result.tolerance or is_rounding(result) or failed <= _TURNED_BY_TIES
    return error > _INTOLERABLE * result.tolerance
