"""Checks that the built model would accept the upload's own sample as a request."""

from enginesmith.answering.validation import Validator
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.errors import InvalidInput
from enginesmith.core.fixes import advise, joined
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.space import Sizes, Space, resized
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Subject
from enginesmith.tasks.building import TaskBuild


def require_sample_accepted(build: BuildContext, subject: Subject) -> None:
    """Refuses a sample that the engine would not take.

    Its rows may be any number. A task makes its own tensors, and a stated range crops it.
    """
    space, sample = subject.prober.space, subject.prober.sample
    if not (build.job.sample and sample and build.signature) or type(build.task) is not TaskBuild:
        return
    own = space.sizes_of(sample)
    wanted = [one for one in build.recipe.profiles if _is_left_room(space, one, own)]
    if not wanted:
        return
    sizes = resized(own, space.batch, wanted[0].spans[space.batch[0]][0] if space.batch else 0)
    try:
        Validator(build.signature).check_extents(space.extents(sizes))
    except InvalidInput as error:
        failure = subject.prober.failure(sizes)
        cause = " It does not run on ONNX Runtime either." if failure else ""
        raise refusal(
            "sample_mismatch",
            f"The engine would refuse its own sample. {error.message}{cause}",
            joined(
                "Check that the sample runs in ONNX Runtime.",
                advise("If it does, state its sizes with {}.", opt_shapes="NAME:1x128"),
            ),
        ) from None


def _is_left_room(space: Space, planned: PlannedProfile, sizes: Sizes) -> bool:
    """Tells whether the ranges that the user stated hold these sizes."""
    return all(
        low <= sizes[place] <= high
        for place, (low, _, high) in enumerate(planned.spans)
        if place not in (*planned.chosen, *space.batch)
    )
