"""The second step of a build: its profiles, checked on the original before anything compiles."""

from dataclasses import replace

from enginesmith.backends.interface import CompileError, Problem, RunError
from enginesmith.backends.messages import without_noise
from enginesmith.builder.pipeline.inspect import batch_not_freed
from enginesmith.builder.pipeline.state import BuildContext, Subject
from enginesmith.core.findings import Finding
from enginesmith.core.profiles import SUGGESTED_PREFIX, Profile
from enginesmith.core.tensors import FREE
from enginesmith.doctor.diagnosis.boundary import forget_names
from enginesmith.doctor.diagnosis.explanation import explain, locate, node_title
from enginesmith.doctor.graph.outline import edited_copy
from enginesmith.doctor.profiles.default_profile import find_base
from enginesmith.doctor.profiles.dimension_names import misleading_axes
from enginesmith.doctor.profiles.flattening import flattened_batch
from enginesmith.doctor.profiles.planning import BadCorner, PlannedProfile, ProfilePlanner
from enginesmith.doctor.profiles.space import Space, Span
from enginesmith.doctor.profiles.stated_profiles import Stated, as_option, read_profiles
from enginesmith.doctor.proofs.reference import FixedBatch
from enginesmith.doctor.refusal import Refusal

_MAX_HINTS = 24


def settle_profiles(build: BuildContext, subject: Subject) -> None:
    recipe, prober, options = build.recipe, subject.prober, build.job.options
    stated = read_profiles(options, prober.space, build.backend)
    _find_base(build, subject, list(stated.values()))
    planner = ProfilePlanner(prober, recipe.base, len(stated))
    unbounded = build.backend == "onnxruntime"
    recipe.profiles = [
        planner.plan(name, spans, unbounded, bool(options.pad)) for name, spans in stated.items()
    ]
    errors = []
    for planned in list(recipe.profiles):
        bad = planner.bad_corner(planned)
        if bad and prober.rows is None and (rows := planner.baked_rows(bad)):
            subject.baked, prober.rows = bad, rows
            bad = planner.bad_corner(planned)
        if bad is None:
            _notice_flattening(build, subject, planned)
            continue
        near = planner.corrected(planned)
        error = corner_error(subject, bad, near.profile(prober.space) if near else None)
        if planned.name.startswith(SUGGESTED_PREFIX) and planned is not recipe.profiles[0]:
            _cut_back(build, planned, near, error)
        else:
            errors.append(error)
    if errors:
        raise Refusal(*errors)
    recipe.style, recipe.rows, recipe.case_cap = prober.style, prober.rows, planner.case_cap
    recipe.misleading_axes = misleading_axes(prober, recipe.base, recipe.profiles)
    forget_misleading_names(build, subject)


def _notice_flattening(build: BuildContext, subject: Subject, planned: PlannedProfile) -> None:
    prober, base = subject.prober, build.recipe.base
    if base is not None and prober.rows is None:
        subject.baked = flattened_batch(subject.outline, prober, base, planned)
        prober.rows = FixedBatch(1, prober.space.batched_inputs()) if subject.baked else None


def _cut_back(
    build: BuildContext, planned: PlannedProfile, near: PlannedProfile | None, error: Finding
) -> None:
    """Requests that the model could never take must not stop it from being tuned."""
    profiles = build.recipe.profiles
    if near and not any(near.lies_within(other) for other in profiles if other is not planned):
        profiles[profiles.index(planned)] = near
        message = f"{error.message} So it was cut back."
    else:
        profiles.remove(planned)
        message = f"{error.message} So it was left out."
    fix = "Have clients keep to the sizes that the model takes."
    build.note(replace(error, severity="warning", code="profile_cut", message=message, fix=fix))


def forget_misleading_names(build: BuildContext, subject: Subject) -> None:
    if axes := build.recipe.misleading_axes:
        build.reporter.log(f"These axes share a name with others, but not their size: {axes}")
        work_dir = build.job.work_dir
        subject.graph = edited_copy(subject.graph, work_dir, lambda m: forget_names(m, axes))


def corner_error(subject: Subject, bad: BadCorner, corrected: Profile | None) -> Finding:
    node = locate(Problem(str(bad.error)), subject.outline.written_nodes())
    detail = without_noise(str(bad.error))
    space = subject.prober.space
    message = (
        f"The model cannot run the {bad.corner} shapes of profile '{bad.profile.name}' "
        f"({space.describe(bad.sizes)}): "
        + (f"they fail at node {node_title(node)}." if node else detail)
    )
    for axis, size in zip(space.axes, bad.sizes, strict=True):
        if axis.required not in (None, size):
            message += f" Its weights fix axis {axis.index} of '{axis.input}' at {axis.required}."
    fix = "State a profile with sizes that the model takes."
    return Finding(
        "error",
        "profile_unrunnable",
        message,
        f"The model runs this profile: {as_option(corrected)}" if corrected else fix,
        node=node.label if node else None,
        op=node.op if node else None,
        scope=node.scope if node else None,
        detail=detail,
    )


def engine_profiles(build: BuildContext, space: Space) -> list[Profile]:
    """The stated profiles, then TensorRT's for lone requests, which run up to twice as fast."""
    profiles = [planned.profile(space) for planned in build.recipe.profiles]
    if build.backend != "tensorrt" or not space.batch or space.valued:
        return profiles
    for planned in build.recipe.profiles:
        spans = planned.published
        if all(spans[place][0] <= 1 < spans[place][2] for place in space.batch):
            lone = tuple((1, 1, 1) if i in space.batch else span for i, span in enumerate(spans))
            profiles.append(space.profile(planned.name, lone, added=True))
    return profiles


def note_chosen_sizes(build: BuildContext, subject: Subject) -> None:
    options, space = build.job.options, subject.prober.space
    for planned in build.recipe.profiles:
        chosen = {str(space.axes[p]): _spell(planned.published[p]) for p in planned.chosen}
        if not chosen:
            if not options.profiles and not space.axes:
                message = "No profile was given, and none is needed: every input's shape is fixed."
                build.note(Finding("info", "default_profile", message))
            continue
        given = "No profile was given"
        if options.profiles or options.dims:
            given = f"Profile '{planned.name}' left some sizes open"
        sizes = ", ".join(f"{name}={span}" for name, span in chosen.items())
        checked = "and ran the model at them" if build.recipe.base is not None else "unchecked"
        message = f"{given}, so the service chose {sizes} (min:opt:max), {checked}."
        fix = f"To choose others, edit and send {as_option(planned.profile(space))}"
        build.note(Finding("info", "default_profile", message, fix))


def _spell(span: Span) -> str:
    return ":".join("unbounded" if size == FREE else str(size) for size in span)


def _find_base(build: BuildContext, subject: Subject, stated: list[Stated]) -> None:
    if subject.no_reference is None:
        # A size that must match a weight is one of the weights' own.
        sizes = (size for tensor in subject.outline.constants.values() for size in tensor.dims)
        hints = list(dict.fromkeys(size for size in sizes if size > 1))[:_MAX_HINTS]
        try:
            build.recipe.base = find_base(subject.prober, stated, hints)
        except RunError as error:
            subject.no_reference = without_noise(str(error))
            if build.backend == "onnxruntime" and subject.prober.rows is None:
                raise _never_runs(build, subject, error) from None
    if subject.no_reference and subject.prober.rows:
        raise batch_not_freed(f"the original cannot be run row by row: {subject.no_reference}.")


def _never_runs(build: BuildContext, subject: Subject, error: RunError) -> Refusal:
    found = explain(CompileError([Problem(str(error))]), subject.outline, build.compiler.target)[0]
    tried = "the sample" if subject.prober.sample else "any generated input"
    fix = "Check that the sample runs in ONNX Runtime."
    if subject.prober.sample is None:
        fix = "If it needs particular values or sizes, upload real inputs: -F sample=@inputs.npz"
    message = f"The model loads, but does not run on {tried}. {found.message}"
    return Refusal(replace(found, code="model_does_not_run", message=message, fix=fix))
