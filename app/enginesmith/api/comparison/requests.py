"""Makes the tensors that two engines are compared on: the sample's rows, or generated ones."""

import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from enginesmith.answering.validation import Validator
from enginesmith.backends import ladder
from enginesmith.core.compatibility import Change
from enginesmith.core.defaults import with_lone_array_named
from enginesmith.core.errors import InvalidInput, Unavailable
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Array, Arrays, Shape, TensorSpec, is_float
from enginesmith.core.traffic import Seen
from enginesmith.tasks.pictures.pixels import to_pixels
from enginesmith.tasks.serving import File, SentInput

MOST_ROWS = 1024

_SAMPLE_BYTES = 2**27
_BATCH_ROWS = 8
_GENERATED_BATCHES = 8
# Stands for an axis with no limit.
_UNBOUNDED = 1024


def refused_shapes(old: Signature, new: Signature, traffic: Sequence[Seen]) -> list[Change]:
    """Lists what `old` takes and `new` does not. They have the same inputs."""
    names = {profile.name for profile in new.profiles}
    gone = [one.name for one in old.stated_profiles() if one.name not in names]
    changes = [Change(f"A request that names the profile '{name}' fails.", False) for name in gone]
    ours, theirs = Validator(old), Validator(new)
    if any(bounds.values for one in old.profiles for bounds in one.inputs.values()):
        traffic = ()  # It holds no values.
    for extents in (*(dict(seen.shapes) for seen in traffic), *_corners(old)):
        # An input that only `new` has takes its stored default.
        more = {spec.name: new.profiles[0].inputs[spec.name].opt for spec in new.inputs}
        # A request that must be split is put off only until its build's rows are proved.
        with suppress(InvalidInput, KeyError, Unavailable):
            ours.check_extents(extents)
            try:
                theirs.check_extents(more | extents)
            except InvalidInput as error:
                return [Change(f"A request that works now is refused. {error.message}"), *changes]
    return changes


def sample_batches(path: Path, owner: Signature, other: Signature) -> list[Arrays]:
    """Cuts batches from the sample that `owner` was built with."""
    sample = _first_rows(path)
    required = [spec.name for spec in owner.inputs if not spec.optional]
    sample = with_lone_array_named(sample, required)
    for name, image in owner.images.items():
        is_pixels = sample[name].dtype == np.uint8 and sample[name].shape[3:] == (image.depth,)
        sample[name] = sample[name] if is_pixels else to_pixels(sample[name], image)
    specs = [spec for spec in owner.inputs if spec.name in sample]
    if (span := shared_span(owner, other)) is None:
        return [{spec.name: _cut(sample[spec.name], spec, owner) for spec in specs}]
    stacked = [(s.name, s.batch_axis) for s in specs if s.batch_axis is not None]
    rows = min(min(sample[name].shape[axis] for name, axis in stacked), MOST_ROWS)
    size = max(span[0], min(span[1], _BATCH_ROWS))
    batches = []
    for start in range(0, rows, size):
        # A last batch that is too small for the engines is filled up with the first rows.
        chosen = np.arange(start, start + max(span[0], min(size, rows - start))) % rows
        batch = {spec.name: sample[spec.name] for spec in specs}
        batches.append(batch | {name: sample[name].take(chosen, axis) for name, axis in stacked})
    return batches


def generated_batches(signature: Signature, other: Signature) -> Iterator[Arrays]:
    """Yields random batches. They are seeded, so that a comparison can be repeated."""
    generator, shapes = np.random.default_rng(0), ladder.corner(signature, 0, "opt").shapes
    if span := shared_span(signature, other):
        shapes = ladder.with_rows(signature, shapes, max(span[0], min(span[1], _BATCH_ROWS)))
    for _ in range(_GENERATED_BATCHES):
        yield {
            spec.name: _generated(signature, spec, shape, generator)
            for spec, shape in zip(signature.inputs, shapes, strict=True)
            if not spec.optional
        }


@dataclass(slots=True)
class SharedInput(SentInput):
    """Holds rows for both engines. Each gets them in its own type."""

    array: Array
    # They are pixels that each engine is to fit in its own way.
    is_for_fitting: bool = False

    def files(self, name: str, are_expected: bool) -> Sequence[File] | None:
        return list(map(_as_file, self.array)) if are_expected and self.is_for_fitting else None

    def tensor(self, spec: TensorSpec, signature: Signature) -> Array:
        array = self.array
        if (array.dtype.kind in "UO") != (spec.datatype == "BYTES"):
            raise InvalidInput(f"Input '{spec.name}' is {spec.datatype}.", "wrong_type")
        return np.asarray(array, spec.dtype, order="C")


def shared_span(signature: Signature, other: Signature) -> tuple[int, int] | None:
    """Returns the batch sizes that both take or, with none in common, those of the first."""
    ours, theirs = (ladder.batch_span(one, one.profiles[0]) for one in (signature, other))
    if ours is None or not ours[1]:
        return None
    low, high = max(ours[0], (theirs or ours)[0], 1), min(ours[1], (theirs or ours)[1])
    return (low, high) if low <= high else (max(ours[0], 1), ours[1])


def _corners(signature: Signature) -> Iterator[dict[str, Shape]]:
    for profile in signature.stated_profiles():
        ranges = profile.inputs.items()
        yield {name: bounds.opt for name, bounds in ranges}
        yield {name: bounds.min for name, bounds in ranges}
        yield {
            name: tuple(
                max(4 * usual, _UNBOUNDED) if size == FREE and not bounds.values else size
                for usual, size in zip(bounds.opt, bounds.max, strict=True)
            )
            for name, bounds in ranges
        }


def _first_rows(path: Path) -> Arrays:
    """Reads only the sample's first rows.

    A sample may unpack to gigabytes, and this process serves requests. Intake checked it.
    """
    arrays, read = {}, np.lib.format
    with zipfile.ZipFile(path) as archive:
        share = min(1, _SAMPLE_BYTES / sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as file:
                is_old = read.read_magic(file) == (1, 0)
                header = read.read_array_header_1_0 if is_old else read.read_array_header_2_0
                shape, is_fortran, dtype = header(file)
                if shape and not is_fortran:
                    shape = (math.ceil(shape[0] * share), *shape[1:])
                data = file.read(math.prod(shape) * dtype.itemsize)
            array = np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
            arrays[member.filename.removesuffix(".npy")] = array
    return arrays


def _cut(array: Array, spec: TensorSpec, signature: Signature) -> Array:
    bounds = signature.profiles[0].inputs[spec.name]
    is_limited = array.ndim and not bounds.values and bounds.max[0] != FREE
    return array[: bounds.max[0]] if is_limited else array


def _generated(
    signature: Signature, spec: TensorSpec, shape: Shape, generator: np.random.Generator
) -> Array:
    if (bounds := signature.profiles[0].inputs[spec.name]).values:
        return np.reshape(bounds.opt, shape)
    if spec.name in signature.fixed_values:
        return np.full(shape, signature.fixed_values[spec.name])
    if spec.datatype == "BYTES":
        return np.full(shape, "text", object)
    if spec.bounds:
        return generator.integers(max(spec.bounds[0], 0), spec.bounds[1], shape, endpoint=True)
    if spec.datatype == "UINT8":
        return generator.integers(0, 256, shape, np.uint8)
    if is_float(spec.dtype) and "mask" not in spec.name.lower():
        return np.asarray(generator.standard_normal(shape, np.float32))
    return np.ones(shape, spec.dtype)


def _as_file(pixels: Array) -> bytes:
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    picture.save(file := io.BytesIO(), "BMP")
    return file.getvalue()
