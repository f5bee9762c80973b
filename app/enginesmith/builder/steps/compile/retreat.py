"""A range or profile that the service chose must not be the reason why a model is refused.

Each function compiles with less, and says whether that gave an engine.
"""

from dataclasses import replace

from enginesmith.builder.steps.check.parsing import parse_failure
from enginesmith.builder.steps.check.profiles import note_retreat
from enginesmith.builder.steps.compile.graph import Compilation
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.doctor.profiles.base_sizes import guess
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.subject import Subject

_WITH_ADDED = "With the profiles that the service adds"


def narrow_until_it_builds(
    build: BuildContext, subject: Subject, compilation: Compilation, error: Finding
) -> bool:
    recipe, space = build.recipe, subject.prober.space
    wide, pinned = recipe.profiles, _pinned(build, subject)
    freed = subject.prober.rows and not subject.baked
    if pinned == wide or parse_failure(build, subject.graph):
        return False
    options = [[one.narrowed(space, top) for one in wide] for top in (False, True)]
    # A cache grows with each step, so an engine for one length of it could decode nothing.
    fixes_cache = any(
        one.spans[place] != other.spans[place]
        for one, other in zip(wide, pinned, strict=True)
        for place in space.of_role("past")
    )
    options = ([] if subject.baked else options) + ([] if freed or fixes_cache else [pinned])
    if subject.baked and set(space.batch) <= set(subject.baked.profile.chosen):
        subject.baked = subject.prober.rows = recipe.rows = None
    for index, profiles in enumerate(options):
        if profiles not in (wide, *options[:index]):
            build.reporter.log("Trying with less of the ranges that the service chose")
            recipe.profiles = profiles
            if compilation.attempt(subject.graph) is None:
                note_retreat(build, error, is_pinned=profiles == pinned)
                return True
    recipe.profiles = wide
    return False


def drop_added_profiles(
    build: BuildContext, subject: Subject, compilation: Compilation, error: Finding
) -> bool:
    asked = build.recipe.profiles[: None if build.job.options.profiles else 1]
    if len(asked) == len(compilation.profiles):
        return False
    build.reporter.log("Trying without the profiles that the service added")
    had_several, build.recipe.profiles = len(build.recipe.profiles) > len(asked), asked
    compilation.adds_profiles = False
    if not compilation.again():
        return False
    loss = "the longest pasts and prompts are refused" if had_several else "it may be slower"
    message = f"{_WITH_ADDED}: {error.message} So it has none, and {loss}."
    build.note(Finding("warning", "profile_narrowed", message))
    return True


def drop_smallest_sizes(
    build: BuildContext,
    subject: Subject,
    compilation: Compilation,
    error: Finding,
    profiles: list[PlannedProfile],
) -> bool:
    """Narrows `profiles`, and brings back those that were dropped, since that did not help."""
    narrowed = [planned.narrowed(subject.prober.space, top=False) for planned in profiles]
    if narrowed == profiles:
        return False
    build.reporter.log("Trying without the smallest sizes that the service chose")
    build.recipe.profiles, compilation.adds_profiles = narrowed, True
    build.findings[:] = [one for one in build.findings if not one.message.startswith(_WITH_ADDED)]
    if not compilation.again():
        return False
    note_retreat(build, replace(error, fix=None), is_pinned=False)
    return True


def _pinned(build: BuildContext, subject: Subject) -> list[PlannedProfile]:
    recipe, space = build.recipe, subject.prober.space
    base = recipe.base or guess(space, (None,) * len(space.axes))
    places = space.batch if subject.baked else range(len(base))
    return [planned.pinned(space, base, places) for planned in recipe.profiles]
