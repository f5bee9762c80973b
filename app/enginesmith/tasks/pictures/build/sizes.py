"""Makes a build's profiles and the sizes of its pictures agree."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from enginesmith.core.profiles import Profile
from enginesmith.core.signature import ImageInput
from enginesmith.core.tensors import FREE, TensorSpec
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.space import Space
from enginesmith.options.build import BuildOptions
from enginesmith.tasks.pictures.build.settings import AXES, image_mismatch

Images = Mapping[str, ImageInput]


def with_fixed_sides(spec: TensorSpec, image: ImageInput, options: BuildOptions) -> TensorSpec:
    """Fixes the sizes of an image input that nothing states a range for."""
    shape, names = list(spec.shape), list(spec.dim_names)
    is_stated = bool(options.profiles) and all(spec.name in r for r in options.profiles.values())
    sizes = (image.height, image.width, image.depth)
    for axis, size in zip(AXES[image.layout], sizes, strict=True):
        has_range = image.fit == "limit" or is_stated or names[axis] in options.dims
        if shape[axis] == FREE and not (has_range and axis != AXES[image.layout][2]):
            shape[axis], names[axis] = size, None
    return replace(spec, shape=tuple(shape), dim_names=tuple(names))


def up_to_max_side(images: Images, space: Space, planned: PlannedProfile) -> PlannedProfile:
    """Ends the sides that the service chose where the fit "limit" ends."""
    spans = {}
    for name, image in _limited(images).items():
        step = _step(space, name, image)
        high = max(image.max_side // step, 1) * step
        for place in set(_sides(space, name, image)) & set(planned.chosen):
            low = min(-(-planned.spans[place][0] // step) * step, high)
            usual = min(image.short_side or image.closest_side or high, high)
            spans[place] = (low, max(usual // step * step, low), high)
    return planned.with_spans(space, spans) if spans else planned


def require_picture_sizes(images: Images, space: Space, profiles: Sequence[Profile]) -> None:
    for name, image in images.items():
        step = _step(space, name, image) if image.fit == "limit" else 1
        height, width = (side - side % step for side in (image.height, image.width))
        ranges = (profile.inputs[name] for profile in profiles)
        if not any(r.holds((r.min[0], height, width, image.depth)) for r in ranges):
            most = "up to " * (image.fit == "limit")
            problem = f"pictures become {most}{height}x{width}, which no profile holds"
            fix = f"Widen a profile, or state another {'max_side' if most else 'size'} in image."
            raise image_mismatch(name, problem, fix)


def served_images(
    images: Images, space: Space, profiles: Sequence[Profile]
) -> dict[str, ImageInput]:
    """Keeps the fit "limit" to sizes that both the model and its final profiles take."""
    served = dict(images)
    for name, image in _limited(images).items():
        step = _step(space, name, image)
        ends = [
            (max(*r.min[1:3], 1), min(s for s in (*r.max[1:3], image.max_side) if s != FREE))
            for r in (profile.inputs[name] for profile in profiles)
        ]
        low, high = max(ends, key=lambda pair: (pair[1], -pair[0]))
        high = max(high // step, 1) * step
        low = min(-(-low // step) * step, high)
        if image.rounding and high == image.max_side // step * step:
            high = image.max_side  # The libraries scale to it first, and then round down.
        served[name] = replace(image, height=high, width=high, min_side=low, multiple_of=step)
    return served


def _limited(images: Images) -> dict[str, ImageInput]:
    return {name: image for name, image in images.items() if image.fit == "limit"}


def _sides(space: Space, name: str, image: ImageInput) -> list[int]:
    sides = AXES[image.layout][:2]
    return [p for p, axis in enumerate(space.axes) if axis.input == name and axis.index in sides]


def _step(space: Space, name: str, image: ImageInput) -> int:
    steps = (space.structure.steps[place] for place in _sides(space, name, image))
    return math.lcm(image.multiple_of, *steps)
