"""Makes a build's profiles and the sizes of its pictures agree."""

import math
from dataclasses import replace

from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.labels import is_classifier
from enginesmith.core.profiles import Range
from enginesmith.core.signature import ImageInput, Signature
from enginesmith.core.tensors import FREE
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.space import Space
from enginesmith.tasks.pictures.build.settings import AXES, image_mismatch
from enginesmith.tasks.pictures.build.steps import pixel_profile


def up_to_max_side(build: BuildContext, space: Space, planned: PlannedProfile) -> PlannedProfile:
    """The sides that the service chose end where the fit "limit" does."""
    spans = {}
    for name, image in _limited(build).items():
        step = _step(space, name, image)
        high = max(image.max_side // step, 1) * step
        for place in set(_sides(space, name, image)) & set(planned.chosen):
            low = min(-(-planned.spans[place][0] // step) * step, high)
            spans[place] = (low, max(min(image.short_side or high, high) // step * step, low), high)
    return planned.with_spans(space, spans) if spans else planned


def require_picture_sizes(build: BuildContext, space: Space) -> None:
    for name, image in build.recipe.images.items():
        step = _step(space, name, image) if image.fit == "limit" else 1
        height, width = (side - side % step for side in (image.height, image.width))
        ranges = _ranges(build, space, name)
        if not any(r.holds((r.min[0], height, width, image.depth)) for r in ranges):
            most = "up to " * (image.fit == "limit")
            problem = f"pictures become {most}{height}x{width}, which no profile holds"
            fix = f"Widen a profile, or state another {'max_side' if most else 'size'} in image."
            raise image_mismatch(name, problem, fix)


def served_images(build: BuildContext, space: Space) -> dict[str, ImageInput]:
    """The fit "limit" gives only sizes that the model, and the profiles as they ended, take."""
    images = dict(build.recipe.images)
    for name, image in _limited(build).items():
        step = _step(space, name, image)
        ends = [
            (max(*r.min[1:3], 1), min(s for s in (*r.max[1:3], image.max_side) if s != FREE))
            for r in _ranges(build, space, name)
        ]
        low, high = max(ends, key=lambda pair: (pair[1], -pair[0]))
        high = max(high // step, 1) * step
        low = min(-(-low // step) * step, high)
        images[name] = replace(image, height=high, width=high, min_side=low, multiple_of=step)
    return images


def note_crops(build: BuildContext, signature: Signature) -> None:
    for name, image in signature.images.items():
        if image.fit == "crop" and not is_classifier(signature.outputs):
            message = (
                f"Pictures for input '{name}' are cropped, so the model never sees their edges. "
                "That suits a classifier, and these outputs are not a classifier's."
            )
            fix = 'In image, set "fit" to "letterbox", "resize" or "limit".'
            build.note(Finding("warning", "image_cropped", message, fix, input=name))


def _limited(build: BuildContext) -> dict[str, ImageInput]:
    return {name: image for name, image in build.recipe.images.items() if image.fit == "limit"}


def _sides(space: Space, name: str, image: ImageInput) -> list[int]:
    sides = AXES[image.layout][:2]
    return [p for p, axis in enumerate(space.axes) if axis.input == name and axis.index in sides]


def _step(space: Space, name: str, image: ImageInput) -> int:
    steps = (space.structure.steps[place] for place in _sides(space, name, image))
    return math.lcm(image.multiple_of, *steps)


def _ranges(build: BuildContext, space: Space, name: str) -> list[Range]:
    return [pixel_profile(build, one.profile(space)).inputs[name] for one in build.recipe.profiles]
