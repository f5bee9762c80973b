"""Inputs that are valid for a model: cut from the sample, or generated."""

import math
import re
from itertools import cycle, islice
from typing import Literal, get_args

import numpy as np

from enginesmith.core.defaults import with_defaults
from enginesmith.core.findings import Finding
from enginesmith.core.tensors import FREE, Array, Arrays, Shape, TensorSpec, fits, is_float
from enginesmith.doctor.graph.sample_file import SAVE_HINT
from enginesmith.doctor.profiles import signals
from enginesmith.doctor.profiles.space import Axis, Sizes, Space
from enginesmith.doctor.refusal import Refusal, listed

# From the most telling to the most likely to be accepted. They differ for inputs whose valid
# values the graph does not show, such as divisors, lengths and the arguments of logarithms.
Style = Literal["wide", "positive", "binary", "ones", "flat"]
STYLES: tuple[Style, ...] = get_args(Style)

_WIDE_INTEGERS = {"UINT8": (0, 255), "INT8": (-128, 127), "INT16": (-20_000, 20_000)}
_SMALLEST_PICTURE = 32
_SHORTEST_SOUND = 256
# Inpainting adds a mask and a masked picture to the 4.
_LATENT_CHANNELS = (4, 8, 9, 16, 32)
# The shapes of a gain, a temperature or a few scales, which are positive.
_SETTINGS = ((), (1,), (2,), (3,))


def generate(space: Space, sizes: Sizes, style: Style, seed: int) -> Arrays:
    generator = np.random.default_rng(seed)
    extents, arrays = space.extents(sizes), {}
    for spec in space.specs:
        shape = extents[spec.name]
        if spec.name in space.valued:
            values: Array | None = np.reshape(shape, spec.shape)
        elif (default := space.defaults.get(spec.name)) is not None and _suits(space, spec, shape):
            values = _near(default, spec, style, generator)
        elif spec.datatype == "BYTES":
            # Digits are for a graph that reads its strings as numbers.
            columns = space.texts[spec.name] if style == "wide" else [list("1234")]
            lists = islice(cycle(columns), math.prod(shape))
            picked = [texts[int(generator.integers(len(texts)))] for texts in lists]
            values = np.array(picked, object).reshape(shape)
        elif (values := _lifelike(space, sizes, spec, style, generator)) is None:
            values = _values(spec, shape, style, generator)
        arrays[spec.name] = np.asarray(values).astype(spec.dtype)
        if spec.name in space.uncounted:
            _fill_first_row(arrays[spec.name], space.uncounted[spec.name])
    return arrays


def with_other_branch(space: Space, inputs: Arrays) -> Arrays:
    """Returns the inputs with values that fail the graph's tests, as a rate of 8,000 does where it
    asks for 16,000."""
    others = {name: value // 2 if value else 1 for name, value in space.switches.items()}
    return inputs | {name: np.full_like(inputs[name], value) for name, value in others.items()}


def at_integer_extremes(space: Space, inputs: Arrays) -> list[Arrays]:
    """Returns `inputs` with integers of unknown meaning all 0, then all at the top of the wide
    style."""
    specs = [
        spec
        for spec in space.specs
        if spec.dtype.kind in "iu"
        and not (spec.bounds or spec.is_shape_tensor or spec.name in space.valued)
        and not (is_mask(spec) or is_position(spec) or spec.name in space.switches)
        and not (_is_lengths(space, spec) or spec.optional)
    ]
    zeros = {spec.name: np.zeros_like(inputs[spec.name]) for spec in specs}
    tops = {spec.name: np.full_like(inputs[spec.name], _wide_range(spec)[1]) for spec in specs}
    return [inputs | zeros, inputs | tops] if specs else []


def cut_from(sample: Arrays, space: Space, sizes: Sizes, seed: int) -> Arrays:
    """Returns the sample, cropped or repeated to `sizes`. Each seed takes the next rows."""
    arrays = {}
    for spec, extent in zip(space.specs, space.extents(sizes).values(), strict=True):
        array = sample[spec.name]
        if spec.name in space.valued:
            array = np.array(extent, spec.dtype).reshape(spec.shape)
        elif not array.size:
            array = np.zeros(extent, spec.dtype)
        else:
            for axis, size in enumerate(extent):
                start = seed * size if axis == space.batch_axes().get(spec.name, 0) else 0
                # NumPy's mode="wrap" subtracts in a loop, which takes minutes on a long sound.
                array = array.take(np.arange(start, start + size) % array.shape[axis], axis)
        if spec.name in space.uncounted and array.shape[-1] > sample[spec.name].shape[-1]:
            _fill_first_row(array, space.uncounted[spec.name])
        if _is_lengths(space, spec):
            size = sizes[padded_place(space, spec.name)]
            array = np.minimum(array, size).astype(spec.dtype)
            if spec.name in space.row_lengths and array.size:
                array.flat[array.argmax()] = size
        arrays[spec.name] = array
    return arrays


def fit_sample(sample: Arrays, space: Space) -> Arrays:
    """Returns the sample under the inputs' names and types. It may have any number of rows."""
    specs, names = space.specs, [spec.name for spec in space.specs]
    sample = with_defaults(specs, sample, space.defaults)
    if missing := [name for name in names if name not in sample]:
        message = f"The sample lacks {listed(missing)}. It has {listed(sample)}."
        raise Refusal(Finding("error", "sample_mismatch", message, SAVE_HINT, input=missing[0]))
    errors = [
        Finding(
            "error",
            "sample_mismatch",
            f"The sample's '{spec.name}' {flaw}.",
            f"Save it as {_type_name(spec)} with the shape {list(spec.shape)}, where -1 is any "
            "size and the first axis may hold any number of rows.",
            input=spec.name,
        )
        for spec in specs
        if (flaw := _flaw(sample[spec.name], spec))
    ]
    if errors:
        raise Refusal(*errors)
    return {spec.name: sample[spec.name].astype(spec.dtype, copy=False) for spec in specs}


def is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower() and len(spec.shape) > 1


def is_sound_wave(spec: TensorSpec) -> bool:
    """Tells whether an input holds one number for each step of a free length."""
    is_plain = len(spec.shape) in (1, 2) or spec.shape[1:2] == (1,) == spec.shape[-2:-1]
    return is_float(spec.dtype) and is_plain and spec.shape[-1] == FREE and not is_mask(spec)


def is_latent(space: Space, axis: Axis) -> bool:
    """Tells whether an axis is a side of a diffusion model's latent, which stands for 8 pixels."""
    spec = next(spec for spec in space.specs if spec.name == axis.input)
    if axis.role != "spatial" or not re.search("latent|sample", f"{spec.name} {axis}".lower()):
        return False
    required = (one.required for one in space.axes if (one.input, one.index) == (spec.name, 1))
    return len(spec.shape) == 4 and next(required, spec.shape[1]) in _LATENT_CHANNELS


def is_position(spec: TensorSpec) -> bool:
    return "position" in spec.name.lower() and bool(spec.shape)


def padded_place(space: Space, name: str) -> int:
    """Returns the axis whose rows an input of lengths measures: "text" for "text_lengths"."""
    places = space.of_role("length")
    words = set(name.split("_"))
    return max(places, key=lambda p: len(words.intersection(space.axes[p].input.split("_"))))


def _fill_first_row(rows: Array, padding: int) -> None:
    """Replaces the first row's padding, with which a length past the model's limit would run."""
    first = rows[:1]
    first[first == padding] = padding - 1 if padding > 0 else 1


def _is_lengths(space: Space, spec: TensorSpec) -> bool:
    """Tells whether an input says how much of each row of another is filled."""
    is_counts = spec.dtype.kind in "iu" and len(spec.shape) == 1 and not spec.is_shape_tensor
    is_named = re.search(r"(\b|_)len(gth)?s?(\b|_)", spec.name.lower()) is not None
    is_lengths = (is_counts and is_named) or spec.name in space.row_lengths - space.valued
    return is_lengths and not spec.bounds and bool(space.of_role("length"))


def _type_name(spec: TensorSpec) -> str:
    return "str" if spec.datatype == "BYTES" else str(spec.dtype)


def _suits(space: Space, spec: TensorSpec, shape: Shape) -> bool:
    """Tells whether its default is the best guide to what an input may hold."""
    is_known = spec.bounds or spec.name in space.switches
    is_setting = FREE not in spec.shape or spec.is_shape_tensor
    return is_setting and not is_known and space.defaults[spec.name].shape == shape


def _near(default: Array, spec: TensorSpec, style: Style, generator: np.random.Generator) -> Array:
    """Returns a value near the default.

    Floats are moved a little: a default of 0 or 1 would hide an engine that ignores it.
    """
    if style != "wide" or spec.is_shape_tensor or not is_float(spec.dtype):
        return default
    share = generator.uniform(0.1, 0.3, default.shape)
    return np.where(default == 0, share, default * (1 - share))


def _wide_range(spec: TensorSpec) -> tuple[int, int]:
    return _WIDE_INTEGERS.get(spec.datatype, (0, 99))


def _flaw(array: Array, spec: TensorSpec) -> str | None:
    if array.ndim != len(spec.shape) or not fits(array.shape[1:], spec.shape[1:]):
        return f"has the shape {list(array.shape)}, and the model takes {list(spec.shape)}"
    if not array.size:
        # A cache of earlier steps starts with a length of 0.
        return None if len(array) or spec.shape[0] == 0 else "has no rows"
    if (array.dtype.kind in "UO") != (spec.datatype == "BYTES"):
        return f"holds {array.dtype}, and the model takes {_type_name(spec)}"
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(spec.dtype, copy=False)
    if is_float(spec.dtype):
        return "holds NaN" if np.isnan(converted).any() else None
    if (converted != array).any():
        return f"holds {array.dtype} values that are not {spec.dtype} values"
    if spec.bounds and (array.min() < spec.bounds[0] or array.max() > spec.bounds[1]):
        rows = spec.bounds[1] + 1
        return f"runs from {array.min()} to {array.max()}, but indexes a table of {rows} rows"
    return None


def _lifelike(
    space: Space, sizes: Sizes, spec: TensorSpec, style: Style, generator: np.random.Generator
) -> Array | None:
    """Makes values for an input whose name, shape or use shows what it holds."""
    shape = space.extents(sizes)[spec.name]
    if style != "wide":
        return None
    if spec.name in space.switches:
        return np.full(shape, space.switches[spec.name])
    past = max((sizes[place] for place in space.of_role("past")), default=0)
    if is_position(spec) and len(shape) > 1 and (spec.shape[-1] == FREE or past):
        return np.broadcast_to(past + np.arange(shape[-1]), shape)
    if _is_lengths(space, spec):
        return np.full(shape, sizes[padded_place(space, spec.name)])
    if spec.bounds or is_mask(spec) or not (is_float(spec.dtype) or spec.datatype == "UINT8"):
        return None
    if len(shape) == 4:
        order = (0, 2, 3, 1) if shape[1] in (1, 3) else (0, 1, 2, 3)
        turned = tuple(shape[axis] for axis in order)
        if turned[3] in (1, 3) and min(turned[1:3]) >= _SMALLEST_PICTURE:
            pixels = signals.pictures(turned, generator).transpose(np.argsort(order))
            return np.ascontiguousarray(pixels / 127.5 - 1 if is_float(spec.dtype) else pixels)
    if is_float(spec.dtype) and is_sound_wave(spec) and shape[-1] >= _SHORTEST_SOUND:
        return signals.tones(shape, generator)
    if spec.name in space.length_setters and spec.shape in _SETTINGS:
        # A rate or a scale. Far from 1, it may make an output endless. At 1, it would be hidden.
        return np.asarray(generator.uniform(1, 1.1, shape))
    if spec.name in space.length_setters and len(shape) <= 2 and FREE not in spec.shape[1:]:
        # A voice, say. Trained models predict absurd lengths from loud noise.
        return np.asarray(generator.uniform(0, 0.1, shape))
    if is_float(spec.dtype) and len(space.specs) > 1 and spec.shape in _SETTINGS:
        return np.asarray(generator.uniform(0.5, 1, shape))
    return None


def _values(spec: TensorSpec, shape: Shape, style: Style, generator: np.random.Generator) -> Array:
    if spec.bounds:
        return signals.tokens(shape, spec.bounds[1], generator)
    if style == "ones":
        return np.ones(shape)
    if is_mask(spec) and (not is_float(spec.dtype) or len(shape) == 2):
        return _mask(shape, generator)
    if is_float(spec.dtype):
        return generator.normal(size=shape) if style == "wide" else generator.uniform(0.1, 1, shape)
    if spec.is_shape_tensor:
        if style == "flat":
            return np.where(np.arange(np.prod(shape)) == 0, -1, 1).reshape(shape)
        return np.full(shape, {"wide": 8, "positive": 2, "binary": 0}[style])
    if style == "flat":
        return np.zeros(shape)
    if spec.datatype == "BOOL" or style == "binary":
        return generator.integers(0, 1, shape, endpoint=True)
    if is_position(spec):
        return np.broadcast_to(np.arange(shape[-1]), shape)
    low, high = _wide_range(spec) if style == "wide" else (1, 4)
    return generator.integers(low, high, shape, endpoint=True)


def _mask(shape: Shape, generator: np.random.Generator) -> Array:
    """Makes a mask in which each row attends to a prefix of at least half its length, and the first
    to all of it."""
    length = shape[-1]
    kept = generator.integers((length + 1) // 2, length, shape[0], endpoint=True)
    kept[:1] = length
    return np.broadcast_to(np.arange(length) < kept.reshape(-1, *[1] * (len(shape) - 1)), shape)
