"""The second step of a build: its profiles, checked on the original before anything compiles."""

from collections.abc import Iterable
from dataclasses import replace

from enginesmith.backends.interface import Problem
from enginesmith.backends.messages import without_noise
from enginesmith.builder.steps.check.explore import explore
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, advise, joined, offer
from enginesmith.core.profiles import SUGGESTED_PREFIX, Profile
from enginesmith.core.tensors import FREE
from enginesmith.doctor.diagnosis.boundary import forget_names
from enginesmith.doctor.diagnosis.explanation import locate, node_title
from enginesmith.doctor.graph.outline import edited_copy
from enginesmith.doctor.profiles.agreement import loosened, misleading_axes, unsatisfiable
from enginesmith.doctor.profiles.derived import adopt_declared_rules
from enginesmith.doctor.profiles.flattening import flattened_batch
from enginesmith.doctor.profiles.planning import BadCorner, PlannedProfile, ProfilePlanner
from enginesmith.doctor.profiles.space import Space
from enginesmith.doctor.profiles.stated_profiles import as_option, read_profiles
from enginesmith.doctor.proofs.reference import FixedBatch
from enginesmith.doctor.refusal import Refusal
from enginesmith.doctor.subject import Subject

# No real sentence, sound or picture is smaller.
_FEWEST_REAL = 8
_ASK_FOR_SAMPLE = advise("If requests have other sizes, upload one with {}.", sample="@inputs.npz")


def settle_profiles(build: BuildContext, subject: Subject) -> None:
    recipe, prober, options = build.recipe, subject.prober, build.job.options
    space = prober.space
    stated = adopt_declared_rules(prober, read_profiles(options, space, build.backend))
    chooser = explore(build, subject, list(stated.values()))
    planner = ProfilePlanner(prober, recipe.base, chooser, len(stated))
    unbounded, alone = build.backend == "onnxruntime", bool(options.profiles)
    recipe.profiles = [
        build.task.adapt_profile(space, planned)
        for name, spans in stated.items()
        for planned in planner.plan(name, spans, unbounded, alone)
    ]
    prober.end_search()
    prober.was_cut_short = chooser is not None and chooser.is_cut_short
    errors: dict[str, Finding] = {}
    mended: dict[str, PlannedProfile] = {}
    for index, planned in enumerate(list(recipe.profiles)):
        bad = planner.bad_corner(planned)
        if bad and prober.rows is None and (rows := planner.baked_rows(bad)):
            subject.baked, prober.rows = bad, rows
            if still := planner.bad_corner(planned):
                # Its rows cannot be run apart either, so no repair of the batch could be proved.
                is_ours = set(space.batch) <= set(planned.chosen)
                subject.baked, prober.rows = (None, None) if is_ours else (bad, rows)
            bad = bad if still and prober.rows is None else still
        if bad and recipe.base is not None and (safe := _safe(build, space, planner, planned)):
            recipe.profiles[recipe.profiles.index(planned)] = safe
            note_retreat(build, corner_error(subject, bad), is_pinned=False)
            planned, bad = safe, None
        near = planner.corrected(planned) if bad else None
        error = corner_error(subject, bad) if bad else unsatisfiable(prober, planned)
        if error is None:
            _notice_flattening(build, subject, planned)
            continue
        if planned.name.startswith(SUGGESTED_PREFIX) and index:
            _cut_back(build, planned, near, error)
        else:
            errors[planned.name] = error
            mended |= {planned.name: near} if near else {}
    if errors:
        fix = offer_profiles(build, space, mended.values())
        raise Refusal(*(replace(e, fix=fix) if name in mended else e for name, e in errors.items()))
    space.adopt(loosened(space, recipe.profiles))
    recipe.style, recipe.rows, recipe.case_cap = prober.style, prober.rows, planner.case_cap
    recipe.structure, recipe.misleading_axes = space.structure, misleading_axes(space)
    forget_misleading_names(build, subject)


def _safe(
    build: BuildContext, space: Space, planner: ProfilePlanner, planned: PlannedProfile
) -> PlannedProfile | None:
    """Returns the profile with less of what the service chose, if the model failed on that."""
    base = build.recipe.base or ()
    others = set(range(len(base))) - set(space.batch)
    options = [planned.narrowed(space, top=True)]
    options += (planned.pinned(space, base, places) for places in (others, range(len(base))))
    return next((one for one in options if one != planned and not planner.bad_corner(one)), None)


def note_retreat(build: BuildContext, error: Finding, is_pinned: bool) -> None:
    outcome = "The model builds only at fixed sizes" if is_pinned else "Its ranges were narrowed"
    message = f"{outcome}. With the usual ranges: {error.message}"
    fix = joined(_ASK_FOR_SAMPLE, error.fix)
    found = replace(error, severity="warning", code="profile_narrowed", message=message, fix=fix)
    build.note(replace(found, code="profile_pinned") if is_pinned else found)


def _notice_flattening(build: BuildContext, subject: Subject, planned: PlannedProfile) -> None:
    prober, base = subject.prober, build.recipe.base
    if base is not None and prober.rows is None:
        subject.baked = flattened_batch(subject.outline, prober, base, planned)
        prober.rows = FixedBatch(1, list(prober.space.batch_axes())) if subject.baked else None


def _cut_back(
    build: BuildContext, planned: PlannedProfile, near: PlannedProfile | None, error: Finding
) -> None:
    """Cuts a profile back to what the model takes.

    Requests that the model could never take must not stop it from being tuned.
    """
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


def offer_profiles(build: BuildContext, space: Space, mended: Iterable[PlannedProfile]) -> Fix:
    return offer("The model runs with {}", profiles=_all_profiles(build, space, mended))


def _all_profiles(
    build: BuildContext, space: Space, changed: Iterable[PlannedProfile]
) -> dict[str, object]:
    """Returns the option `profiles` with `changed` in it, and the others as they are."""
    stated = build.job.options.profiles
    written = [*([] if stated else build.recipe.profiles), *changed]
    return as_option(stated | {one.name: one.profile(space).inputs for one in written})


def corner_error(subject: Subject, bad: BadCorner) -> Finding:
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
    return Finding(
        "error",
        "profile_unrunnable",
        message,
        "State a profile with sizes that the model takes.",
        node=node.label if node else None,
        op=node.op if node else None,
        scope=node.scope if node else None,
        detail=detail,
    )


def engine_profiles(build: BuildContext, space: Space) -> list[Profile]:
    """Returns the stated profiles, then TensorRT's for lone requests, up to twice as fast."""
    profiles = [planned.profile(space) for planned in build.recipe.profiles]
    if build.backend != "tensorrt" or not space.batch or space.valued:
        return profiles
    # A decoder's further profiles are narrow already.
    for planned in build.recipe.profiles[: None if build.job.options.profiles else 1]:
        spans = planned.published
        if all(spans[place][0] <= 1 < spans[place][2] for place in space.batch):
            lone = tuple((1, 1, 1) if i in space.batch else span for i, span in enumerate(spans))
            profiles.append(space.profile(planned.name, lone, added=True))
    return profiles


def note_chosen_sizes(build: BuildContext, subject: Subject) -> None:
    options, space, recipe = build.job.options, subject.prober.space, build.recipe
    for index, planned in enumerate(recipe.profiles):
        if not planned.chosen:
            if not options.profiles and not space.axes:
                message = "No profile was given, and none is needed: every input's shape is fixed."
                build.note(Finding("info", "default_profile", message))
            continue
        given = "No profile was given"
        if options.profiles or options.dims:
            given = f"Profile '{planned.name}' left some sizes open"
        if index and not options.profiles:
            given = f"A long past or prompt needs a profile of its own, '{planned.name}'"
        shown = {space.structure.dimensions[place]: place for place in reversed(planned.chosen)}
        sizes = ", ".join(_spell(space, planned, place) for place in sorted(shown.values()))
        checked = "and ran the model at them" if recipe.base is not None else "unchecked"
        message = f"{given}, so the service chose {sizes} (min:opt:max), {checked}."
        if subject.prober.was_cut_short:
            message += " Larger sizes may work, but are too much work to try on a CPU."
        fix = advise(
            "To choose others, edit and send {}", profiles=_all_profiles(build, space, [planned])
        )
        build.note(Finding("info", "default_profile", message, fix))
    if subject.prober.sample is None and (doubtful := _implausible(build, subject)):
        message = f"The service may have guessed wrongly: the model ran only with {doubtful}."
        build.note(Finding("warning", "profile_uncertain", message, _ASK_FOR_SAMPLE))


def _implausible(build: BuildContext, subject: Subject) -> str:
    """Lists open sizes that ended as one value which no weight asks for, or as only tiny ones."""
    space, planned = subject.prober.space, build.recipe.profiles[0]
    weights = {size for tensor in subject.outline.constants.values() for size in tensor.dims}
    doubtful = []
    for place, *_ in space.dimensions("length", "spatial"):
        low, _, high = planned.spans[place]
        is_explained = low == high and high in weights and high > 1
        if place in planned.chosen and not is_explained and (low == high or high < _FEWEST_REAL):
            doubtful.append(_spell(space, planned, place))
    return ", ".join(doubtful)


def _spell(space: Space, planned: PlannedProfile, place: int) -> str:
    (low, best, high), step = planned.published[place], space.structure.steps[place]
    text = f"{space.axes[place]}={low}:{best}:{'unbounded' if high == FREE else high}"
    text += f" in multiples of {step}" if step > 1 else ""
    return text + (f" (run up to {planned.spans[place][2]})" if high == FREE else "")
