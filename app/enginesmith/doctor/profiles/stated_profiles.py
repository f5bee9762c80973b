"""Checks the profiles that a user stated against the inputs that the graph declares."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from enginesmith.core.findings import Finding
from enginesmith.core.profiles import DEFAULT_PROFILE, Profile, Range
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import FREE, Shape, TensorSpec
from enginesmith.doctor.profiles.space import CORNERS, Space, Span
from enginesmith.doctor.refusal import Refusal, listed
from enginesmith.options.build import BuildOptions

# For each axis of a Space, its range if the user gave one.
Stated = tuple[Span | None, ...]

_EXAMPLE_MAX = 512


def valued_inputs(options: BuildOptions, specs: Sequence[TensorSpec]) -> set[str]:
    """The inputs whose stated range is one of values. trtexec does not mark those."""
    return {
        spec.name
        for spec in specs
        for ranges in options.profiles.values()
        if spec.name in ranges and _states_values(ranges[spec.name], spec)
    }


def read_profiles(options: BuildOptions, space: Space, backend: Backend) -> dict[str, Stated]:
    """With none stated, one profile that leaves everything open."""
    if not options.profiles:
        return {DEFAULT_PROFILE: _from_dims(options.dims, space)}
    errors = [
        error
        for profile, ranges in options.profiles.items()
        for error in _errors(profile, ranges, space, backend)
    ]
    if errors:
        raise Refusal(*errors)
    return {
        profile: tuple(
            (bounds.min[axis.index], bounds.opt[axis.index], bounds.max[axis.index])
            if (bounds := ranges.get(axis.input))
            else None
            for axis in space.axes
        )
        for profile, ranges in options.profiles.items()
    }


def as_option(profile: Profile) -> str:
    """The profile, as text to paste into an upload."""
    ranges = {
        name: {corner: list(getattr(bounds, corner)) for corner in CORNERS}
        | ({"values": True} if bounds.values else {})
        for name, bounds in profile.inputs.items()
    }
    return f"profiles={json.dumps({profile.name: ranges}, ensure_ascii=False)}"


def values_needed(spec: TensorSpec) -> Finding:
    count = max(math.prod(spec.shape), 1)
    example = Range((1,) * count, (16,) * count, (64,) * count, values=True)
    option = as_option(Profile(DEFAULT_PROFILE, {spec.name: example}))
    return Finding(
        "error",
        "shape_tensor_needs_values",
        f"The values of input '{spec.name}' set the shape of other tensors, so its profile needs "
        "the range of those values.",
        f"State it with your own numbers: {option}",
        input=spec.name,
    )


def _states_values(bounds: Range, spec: TensorSpec) -> bool:
    if spec.dtype.kind not in "iu" or FREE in spec.shape or len(spec.shape) > 1:
        return False
    is_own_shape = bounds.min == bounds.max == spec.shape
    return bounds.values or (spec.is_shape_tensor and not is_own_shape)


def _from_dims(dims: Mapping[str, Span], space: Space) -> Stated:
    names = dict.fromkeys(axis.name for axis in space.axes if axis.name)
    if unknown := [name for name in dims if name not in names]:
        if names:
            fix = f"Use those names: dims={','.join(f'{name}=MIN:OPT:MAX' for name in names)}"
        elif space.axes:
            fix = "Its free dimensions have no names, so use min_shapes, opt_shapes and max_shapes."
        else:
            fix = "All its sizes are fixed. Drop dims, or free the batch with dynamic_batch=true."
        message = (
            f"The option dims names {listed(unknown)}, which the inputs do not have. "
            f"Their free dimensions are: {listed(names)}."
        )
        raise Refusal(Finding("error", "unknown_dimension", message, fix))
    return tuple(dims.get(axis.name or "") for axis in space.axes)


def _errors(
    profile: str, ranges: dict[str, Range], space: Space, backend: Backend
) -> list[Finding]:
    specs = {spec.name: spec for spec in space.specs}
    fixed = {n: _corrected(ranges[n], s, space, backend) for n, s in specs.items() if n in ranges}
    paste = f"Use {as_option(Profile(profile, fixed))}"
    errors = [values_needed(specs[name]) for name in sorted(space.valued - set(ranges))]
    for name, bounds in ranges.items():
        if name not in specs:
            message = (
                f"Profile '{profile}' names '{name}', which is not an input. "
                f"The inputs are {listed(specs)}."
            )
            fix = "Use the model's own input names."
            errors.append(Finding("error", "unknown_input", message, fix, input=name))
        elif flaw := _flaw(bounds, specs[name], name in space.valued, backend):
            message = f"Profile '{profile}' gives input '{name}' {bounds}, but {flaw}."
            other = ""
            if specs[name].shape[:1] not in ((), (FREE,), bounds.max[:1]) and not bounds.values:
                other = " Or free the batch size with dynamic_batch=true."
            errors.append(Finding("error", "profile_mismatch", message, paste + other, input=name))
    return errors


def _flaw(bounds: Range, spec: TensorSpec, valued: bool, backend: Backend) -> str | None:
    if valued:
        count = math.prod(spec.shape)
        return None if len(bounds.min) == count else f"it holds {count} values"
    if bounds.values:
        return "only an integer scalar or vector of fixed length can have a range of values"
    if len(bounds.min) != len(spec.shape):
        return f"it has {len(spec.shape)} dimensions: {list(spec.shape)}"
    for axis, size in enumerate(spec.shape):
        if size != FREE and not size == bounds.min[axis] == bounds.max[axis]:
            return f"the model fixes axis {axis} at {size}: its shape is {list(spec.shape)}"
    if backend == "tensorrt" and FREE in bounds.max:
        return "TensorRT needs a largest size for every axis, and -1 leaves one unbounded"
    return None


def _corrected(bounds: Range, spec: TensorSpec, space: Space, backend: Backend) -> Range:
    if spec.name in space.valued:
        count = math.prod(spec.shape)
        low, best, high = ((c + (1,) * count)[:count] for c in (bounds.min, bounds.opt, bounds.max))
        return Range(low, best, high, values=True)

    def fit(corner: Shape) -> Shape:
        # People leave out the batch axis more often than any other.
        padded = (*(1,) * len(spec.shape), *corner)[len(corner) :]
        return tuple(b if a == FREE else a for a, b in zip(spec.shape, padded, strict=True))

    fitted = Range(fit(bounds.min), fit(bounds.opt), fit(bounds.max))
    if backend == "onnxruntime":
        return fitted
    pairs = zip(fitted.opt, fitted.max, strict=True)
    return replace(fitted, max=tuple(max(a, _EXAMPLE_MAX) if b == FREE else b for a, b in pairs))
