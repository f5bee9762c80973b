"""Image inputs in a build. Every check runs in the upload's own terms; only the engine, its
profiles and its reference cases are in pixels."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import ModelProto

from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import AxisRule, ImageInput
from enginesmith.core.tensors import FREE, Array, Arrays, TensorSpec
from enginesmith.doctor.graph.outline import Outline, edited_copy
from enginesmith.doctor.profiles.inputs import fit_sample
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.signals import pictures
from enginesmith.doctor.profiles.space import Sizes, Space
from enginesmith.doctor.refusal import refusal
from enginesmith.tasks.detection.build.head import add_head
from enginesmith.tasks.pictures.build.pixels import (
    TO_NCHW,
    TO_NHWC,
    from_pixels,
    permuted_range,
    pixel_spec,
    pixel_values,
    take_pixels,
    to_pixels,
)
from enginesmith.tasks.pictures.build.settings import (
    AXES,
    image_finding,
    image_mismatch,
    settle_images,
)
from enginesmith.tasks.pictures.options import ONLY_IMAGE, ImageOptions

# In pixel values. A smooth resize overshoots a little; another normalisation, by far more.
_OVERSHOOT = 16


class PictureProber(Prober):
    """Gives an image input only values that some picture would."""

    images: Mapping[str, ImageInput]

    def inputs(self, sizes: Sizes, seed: int, generated: bool = False) -> Arrays:
        arrays = super().inputs(sizes, seed, generated)
        generator = np.random.default_rng(seed)
        for name, image in self.images.items():
            pixels = to_pixels(arrays[name], image)
            if generated or self.sample is None:
                pixels = pictures(pixels.shape, generator)
            arrays[name] = from_pixels(pixels, image).astype(arrays[name].dtype)
        return arrays


def declare_images(build: BuildContext, outline: Outline) -> None:
    """Fixes the sizes that nothing states a range for, and reads NHWC profiles."""
    recipe, options = build.recipe, build.job.options
    if not build.job.refit:
        stated = options.image or _for_task(build, outline)
        recipe.images = settle_images(stated, [s for s in recipe.inputs if not s.optional])
        outputs = {value.name for value in outline.model.graph.output}
        for name in recipe.images.keys() & outputs:
            raise image_mismatch(name, "it is an output too", "Give that output a name of its own.")
        for name in recipe.images.keys() & options.fills.keys():
            raise image_mismatch(name, "pictures are not padded", "Take it out of pad.")
        profiles = {
            profile: {n: _as_uploaded(r, recipe.images.get(n)) for n, r in ranges.items()}
            for profile, ranges in options.profiles.items()
        }
        build.job = replace(build.job, options=replace(options, profiles=profiles))
        recipe.inputs = [_with_size(build, spec) for spec in recipe.inputs]
    build.note(*(image_finding(name, image) for name, image in recipe.images.items()))


def open_prober(build: BuildContext, model: Path, space: Space, sample: Arrays | None) -> Prober:
    """An image input's sample may hold pixels, or what the upload takes."""
    images = build.recipe.images
    required = [spec.name for spec in space.specs if not spec.optional]
    if sample and len(required) == 1 and list(sample) == ["arr_0"]:
        sample = {required[0]: sample["arr_0"]}
    if sample and images:
        sample = {name: _from_sample(array, images.get(name)) for name, array in sample.items()}
    sample = sample and fit_sample(sample, space)
    if not images:
        return Prober(build.reference, model, space, sample)
    for name, image in images.items() if sample else ():
        _require_pictures(name, (sample or {})[name], image)
    prober = PictureProber(build.reference, model, space, sample)
    prober.images = images
    return prober


def pixel_graph(build: BuildContext, graph: Path) -> Path:
    """With pixels in and, for a detector, candidate boxes out."""
    images = build.recipe.images

    def edit(model: ModelProto) -> None:
        for spec in pixel_specs(build, build.recipe.inputs):
            if spec.name in images:
                take_pixels(model, spec.name, spec.shape, images[spec.name])
        if build.head:
            add_head(model, build.head)

    return edited_copy(graph, build.job.work_dir, edit) if images else graph


def pixel_specs(build: BuildContext, specs: list[TensorSpec]) -> list[TensorSpec]:
    images = build.recipe.images
    return [pixel_spec(spec, images[spec.name]) if spec.name in images else spec for spec in specs]


def pixel_profile(build: BuildContext, profile: Profile) -> Profile:
    turned = {
        name: permuted_range(profile.inputs[name], TO_NHWC)
        for name, image in build.recipe.images.items()
        if image.layout == "nchw"
    }
    return replace(profile, inputs=profile.inputs | turned)


def pixel_rule(build: BuildContext, rule: AxisRule) -> AxisRule:
    image = build.recipe.images.get(rule.input)
    return replace(rule, axis=TO_NCHW[rule.axis]) if image and image.layout == "nchw" else rule


def pixel_inputs(build: BuildContext, arrays: Arrays) -> Arrays:
    images = build.recipe.images
    return arrays | {name: to_pixels(arrays[name], image) for name, image in images.items()}


def upload_inputs(build: BuildContext, arrays: Arrays) -> Arrays:
    images = build.recipe.images
    return arrays | {name: from_pixels(arrays[name], image) for name, image in images.items()}


def _for_task(build: BuildContext, outline: Outline) -> dict[str, ImageOptions]:
    """A detector with no settings gets those of its family."""
    if build.job.options.task != "detect":
        return {}
    names = {value.name for value in outline.model.graph.output}
    has_boxes = any((outline.shape(name) or ())[2:] == (4,) or "box" in name for name in names)
    layout = build.job.options.boxes or ("detr" if has_boxes and len(names) > 1 else "yolo")
    return {ONLY_IMAGE: ImageOptions("detr" if layout.startswith("detr") else "yolo")}


def _as_uploaded(bounds: Range, image: ImageInput | None) -> Range:
    """A build reports its profiles in NHWC, so that form is accepted back."""
    if image is None or image.layout == "nhwc" or len(bounds.min) != 4:
        return bounds
    is_nhwc = bounds.min[3] == bounds.max[3] == image.depth != image.width
    return permuted_range(bounds, TO_NCHW) if is_nhwc else bounds


def _with_size(build: BuildContext, spec: TensorSpec) -> TensorSpec:
    options, image = build.job.options, build.recipe.images.get(spec.name)
    if image is None:
        return spec
    shape, names = list(spec.shape), list(spec.dim_names)
    is_stated = bool(options.profiles) and all(spec.name in r for r in options.profiles.values())
    sizes = (image.height, image.width, image.depth)
    for axis, size in zip(AXES[image.layout], sizes, strict=True):
        has_range = image.fit == "limit" or is_stated or names[axis] in options.dims
        if shape[axis] == FREE and not (has_range and axis != AXES[image.layout][2]):
            shape[axis], names[axis] = size, None
    return replace(spec, shape=tuple(shape), dim_names=tuple(names))


def _from_sample(array: Array, image: ImageInput | None) -> Array:
    if image and array.dtype == np.uint8 and array.shape[3:] == (image.depth,):
        return from_pixels(array, image)
    return array


def _require_pictures(name: str, values: Array, image: ImageInput) -> None:
    pixels = pixel_values(values, image)
    if pixels.min() < -_OVERSHOOT or pixels.max() > 255 + _OVERSHOOT:
        raise refusal(
            "sample_mismatch",
            f"The sample's '{name}' was not prepared as the option image says: its values stand "
            f"for pixels from {pixels.min():.0f} to {pixels.max():.0f}.",
            "Check scale, mean and std, or save the sample as uint8 NHWC pixels.",
            input=name,
        )
