"""Builds a model with image inputs. Its engine takes pixels, and normalises them itself."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix
from enginesmith.core.labels import is_classifier
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import AxisRule, ImageInput, Signature
from enginesmith.core.tensors import Array, Arrays, TensorSpec
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.signals import pictures
from enginesmith.doctor.profiles.space import Sizes, Space
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Subject
from enginesmith.tasks.building import TaskBuild, TaskJob
from enginesmith.tasks.pictures.build import sizes
from enginesmith.tasks.pictures.build.misreadings import picture_misreadings
from enginesmith.tasks.pictures.build.pixels import (
    permuted_range,
    pixel_spec,
    take_pixels,
)
from enginesmith.tasks.pictures.build.settings import image_finding, image_mismatch, settle_images
from enginesmith.tasks.pictures.options import ImageOptions, PictureOptions
from enginesmith.tasks.pictures.pixels import TO_NCHW, TO_NHWC, from_pixels, pixel_values, to_pixels
from enginesmith.tasks.pictures.spec import FAMILY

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


class PictureBuild(TaskBuild):
    # Its answers are about a whole picture, as a classifier's are.
    suits_crops = False

    @staticmethod
    def claims(job: TaskJob) -> bool:
        return bool(job.options.image)

    @property
    def images(self) -> dict[str, ImageInput]:
        return self.job.recipe.images

    def stated_images(self, outline: Outline) -> dict[str, ImageOptions]:
        options: PictureOptions = self.job.options
        return options.image

    def declare_inputs(self, outline: Outline) -> dict[str, dict[str, Range]]:
        recipe, options = self.job.recipe, self.job.options
        if not self.job.is_refit:
            required = [spec for spec in recipe.inputs if not spec.optional]
            recipe.images = settle_images(self.stated_images(outline), required)
            self._prepare_as_earlier()
            outputs = {value.name for value in outline.model.graph.output}
            for name in self.images.keys() & outputs:
                fix = "Give that output a name of its own."
                raise image_mismatch(name, "it is an output too", fix)
            for name in self.images.keys() & options.fills.keys():
                raise image_mismatch(name, "pictures are not padded", "Take it out of pad.")
            recipe.inputs = [
                sizes.with_fixed_sides(spec, self.images[spec.name], options)
                if spec.name in self.images
                else spec
                for spec in recipe.inputs
            ]
        for name, image in self.images.items():
            self.job.note(image_finding(name, image))
        return {
            profile: {
                name: _as_uploaded(one, self.images.get(name)) for name, one in ranges.items()
            }
            for profile, ranges in options.profiles.items()
        }

    def adapt_sample(self, sample: Arrays) -> Arrays:
        """Takes pixels too, in place of what the upload takes."""
        return {name: _from_sample(array, self.images.get(name)) for name, array in sample.items()}

    def open_prober(
        self, reference: Reference, model: Path, space: Space, sample: Arrays | None
    ) -> Prober:
        if sample:
            for name, image in self.images.items():
                _require_pictures(name, sample[name], image)
        prober = PictureProber(reference, model, space, sample)
        prober.images = self.images
        return prober

    def adapt_profile(self, space: Space, planned: PlannedProfile) -> PlannedProfile:
        return sizes.up_to_max_side(self.images, space, planned)

    def settle(self, subject: Subject) -> None:
        space = subject.prober.space
        sizes.require_picture_sizes(self.images, space, self._profiles(space))

    def engine_graph(self, graph: Path) -> Path:
        model = graph_files.load(graph)
        self.edit_for_engine(model)
        folder = Path(tempfile.mkdtemp(prefix="engine-graph-", dir=self.job.work_dir))
        return graph_files.save(model, folder / "model.onnx")

    def edit_for_engine(self, model: ir.Model) -> None:
        for spec in map(self._engine_spec, self.job.recipe.inputs):
            if spec.name in self.images:
                take_pixels(model, spec.name, spec.shape, self.images[spec.name])

    def engine_profile(self, profile: Profile) -> Profile:
        turned = {
            name: permuted_range(profile.inputs[name], TO_NHWC)
            for name, image in self.images.items()
            if image.layout == "nchw"
        }
        return replace(profile, inputs=profile.inputs | turned)

    def engine_inputs(self, inputs: Arrays) -> Arrays:
        return inputs | {name: to_pixels(inputs[name], one) for name, one in self.images.items()}

    def upload_inputs(self, inputs: Arrays) -> Arrays:
        return inputs | {name: from_pixels(inputs[name], one) for name, one in self.images.items()}

    def describe(self, signature: Signature, space: Space) -> Signature:
        # A task with outputs of its own, which the signature lacks as yet, is no classifier.
        if not (self.suits_crops or (signature.outputs and is_classifier(signature.outputs))):
            self._note_crops()
        return replace(
            signature,
            inputs=list(map(self._engine_spec, signature.inputs)),
            axis_rules=list(map(self._engine_rule, signature.axis_rules)),
            images=sizes.served_images(self.images, space, self._profiles(space)),
            family=FAMILY.name,
        )

    def misreadings(self, stored: Signature) -> Iterable[tuple[str, Fix | str]]:
        return picture_misreadings(stored, self.job.upload)

    def _prepare_as_earlier(self) -> None:
        """Keeps the filter and rounding that the presets had when the first build was made."""
        for name, first in (self.job.earlier.images if self.job.earlier else {}).items():
            image = self.images[name]
            self.images[name] = replace(image, resample=first.resample, rounding=first.rounding)

    def _profiles(self, space: Space) -> list[Profile]:
        return [self.engine_profile(one.profile(space)) for one in self.job.recipe.profiles]

    def _engine_spec(self, spec: TensorSpec) -> TensorSpec:
        return pixel_spec(spec, self.images[spec.name]) if spec.name in self.images else spec

    def _engine_rule(self, rule: AxisRule) -> AxisRule:
        return replace(
            rule,
            axis=self._engine_axis(rule.input, rule.axis)[1],
            sum_of=tuple(starmap(self._engine_axis, rule.sum_of)),
            product_of=tuple(starmap(self._engine_axis, rule.product_of)),
        )

    def _engine_axis(self, name: str, axis: int) -> tuple[str, int]:
        image = self.images.get(name)
        return name, TO_NCHW[axis] if image and image.layout == "nchw" else axis

    def _note_crops(self) -> None:
        for name in (name for name, image in self.images.items() if image.fit == "crop"):
            message = (
                f"Pictures for input '{name}' are cropped, so the model never sees their edges. "
                "That suits a classifier, and these outputs are not a classifier's."
            )
            fix = 'In image, set "fit" to "letterbox", "resize" or "limit".'
            self.job.note(Finding("warning", "image_cropped", message, fix, input=name))


def _as_uploaded(bounds: Range, image: ImageInput | None) -> Range:
    """Turns a range in NHWC, which is how a build reports it, into the upload's layout."""
    if image is None or image.layout == "nhwc" or len(bounds.min) != 4:
        return bounds
    is_nhwc = bounds.min[3] == bounds.max[3] == image.depth != image.width
    return permuted_range(bounds, TO_NCHW) if is_nhwc else bounds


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


BUILD = PictureBuild
