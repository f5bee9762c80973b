"""What runs of the original show of its free axes, before any profile is settled."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

from enginesmith.backends.interface import CompileError, Problem, RunError
from enginesmith.backends.messages import without_noise
from enginesmith.builder.steps.check.inspect import batch_not_freed
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.batchability import rows_are_apart
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise, joined
from enginesmith.doctor.diagnosis.explanation import explain
from enginesmith.doctor.diagnosis.input_uses import table_sizes
from enginesmith.doctor.profiles.base_sizes import find_base
from enginesmith.doctor.profiles.default_profile import SizeChooser
from enginesmith.doctor.profiles.derived import drop_unproved_rules
from enginesmith.doctor.profiles.dimensions import find_dimensions
from enginesmith.doctor.profiles.inputs import is_position
from enginesmith.doctor.profiles.limits import flaws_at
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, resized
from enginesmith.doctor.profiles.stated_profiles import Stated
from enginesmith.doctor.profiles.work import WorkEstimator
from enginesmith.doctor.proofs.reference import Exhausted
from enginesmith.doctor.refusal import Refusal
from enginesmith.doctor.subject import Subject

_MAX_HINTS = 24
_ASK_FOR_SAMPLE = advise(
    "If it needs particular values or sizes, upload real inputs: {}", sample="@inputs.npz"
)


def explore(build: BuildContext, subject: Subject, stated: list[Stated]) -> SizeChooser | None:
    """Sets the recipe's base. None if the model ran on nothing that was tried."""
    prober, space = subject.prober, subject.prober.space
    prober.log = build.reporter.log
    prober.estimator = estimator = WorkEstimator(subject.outline, space)
    _find_base(build, subject, estimator, stated)
    if (base := build.recipe.base) is None:
        return None
    build.reporter.log(f"It runs {space.describe(base)}. Looking for the limits of its sizes")
    prober.limit_work(base)
    drop_unproved_rules(prober, base)
    batch = space.batch
    small = find_dimensions(prober, base, lambda sizes: rows_are_apart(build, subject, sizes))
    if not set(space.batch) <= set(batch):
        turned = resized(resized(base, batch, base[space.batch[0]]), space.batch, 1)
        own = prober.sample and resized(space.sizes_of(prober.sample), space.batch, 1)
        base = build.recipe.base = next(filter(prober.works, (own or turned, turned)), small)
    vocabularies = {
        spec.bounds[1] + 1 for spec in space.specs if spec.bounds and not is_position(spec)
    }
    tables = sorted(Counter(table_sizes(subject.outline)) - Counter(vocabularies))
    selected = [name for name, rule in subject.rules.items() if not rule.is_continuous]
    flaws = partial(flaws_at, prober, subject.outline, selected)
    return SizeChooser(prober, base, small, tables, flaws)


def _find_base(
    build: BuildContext, subject: Subject, estimator: WorkEstimator, stated: list[Stated]
) -> None:
    prober = subject.prober
    if subject.no_reference is None:
        # A size that must match a weight is one of the weights' own, or stands in a Reshape.
        outline = subject.outline
        sizes = [size for tensor in outline.constants.values() for size in tensor.dims]
        targets = (outline.integers(one.input(1)) for one in outline.nodes if one.op == "Reshape")
        sizes += (size for target in targets for size in target or ())
        hints = list(dict.fromkeys(size for size in sizes if size > 1))[:_MAX_HINTS]
        try:
            build.recipe.base = _search(prober, estimator, stated, hints)
        except RunError as error:
            subject.no_reference = without_noise(str(error))
            guessed = (
                stated[0][place] is None for place in prober.space.of_role("length", "spatial")
            )
            if prober.sample is None and any(guessed):
                message = "The model ran at none of the sizes that the service tried."
                build.note(Finding("warning", "profile_uncertain", message, _ASK_FOR_SAMPLE))
            elif build.backend == "onnxruntime" and prober.rows is None:
                raise _never_runs(build, subject, error) from None
    if subject.no_reference and prober.rows:
        raise batch_not_freed(f"the original cannot be run row by row: {subject.no_reference}.")


def _search(
    prober: Prober, estimator: WorkEstimator, stated: list[Stated], hints: list[int]
) -> Sizes:
    """Finds a base with the declared formulas or, as they may be untrue, without them."""
    space, declared = prober.space, prober.space.structure
    try:
        return find_base(prober, estimator, stated, hints)
    except RunError as error:
        if declared.derived and not isinstance(error, Exhausted):
            space.derive(())
            with suppress(RunError):
                return find_base(prober, estimator, stated, hints)
            space.adopt(declared)
        raise


def _never_runs(build: BuildContext, subject: Subject, error: RunError) -> Refusal:
    found = explain(CompileError([Problem(str(error))]), subject.outline, build.compiler.target)[0]
    tried, fix = "any generated input", _ASK_FOR_SAMPLE
    if subject.prober.sample:
        tried, fix = "the sample", joined("Check that the sample runs in ONNX Runtime.")
    message = f"The model loads, but does not run on {tried}. {found.message}"
    return Refusal(replace(found, code="model_does_not_run", message=message, fix=fix))
