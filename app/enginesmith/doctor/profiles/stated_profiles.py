"""Checks the profiles that a user stated against the inputs that the graph declares."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, advise, joined, offer
from enginesmith.core.profiles import DEFAULT_PROFILE, Range
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import FREE, Shape, TensorSpec
from enginesmith.doctor.diagnosis.causes import FALLBACK
from enginesmith.doctor.profiles.fixed_batch import BATCH, with_free_batch
from enginesmith.doctor.profiles.space import CORNERS, Space, Span
from enginesmith.doctor.refusal import Refusal, listed
from enginesmith.options.build import BuildOptions

# For each axis of a Space, its range if the user gave one.
Stated = tuple[Span | None, ...]

# By profile, and then by input.
Ranges = Mapping[str, Mapping[str, Range]]

_EXAMPLE_MAX = 512


def valued_inputs(options: BuildOptions, specs: Sequence[TensorSpec]) -> set[str]:
    """Returns the inputs whose stated range is one of values. trtexec does not mark those."""
    return {
        spec.name
        for spec in specs
        for ranges in options.profiles.values()
        if spec.name in ranges and _states_values(ranges[spec.name], spec)
    }


def read_profiles(options: BuildOptions, space: Space, backend: Backend) -> dict[str, Stated]:
    """Returns each stated profile or, with none, one that leaves open all but `dims`."""
    if not options.profiles:
        return {DEFAULT_PROFILE: _from_dims(options.dims, space)}
    lacking = [
        spec
        for spec in space.specs
        if spec.name in space.valued and any(spec.name not in p for p in options.profiles.values())
    ]
    errors = values_needed(lacking, options) + _errors(options.profiles, space, backend)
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


def as_option(profiles: Ranges) -> dict[str, object]:
    """Returns a value for the option `profiles`. That replaces them all, so pass them all."""
    return {
        profile: {
            name: {corner: getattr(bounds, corner) for corner in CORNERS}
            | ({"values": True} if bounds.values else {})
            for name, bounds in ranges.items()
        }
        for profile, ranges in profiles.items()
    }


def can_range_values(spec: TensorSpec) -> bool:
    return spec.dtype.kind in "iu" and FREE not in spec.shape and len(spec.shape) <= 1


def values_needed(specs: Sequence[TensorSpec], options: BuildOptions) -> list[Finding]:
    """Returns an error for each input that lacks a range of values. One fix mends them all."""
    profiles = {name: dict(ranges) for name, ranges in options.profiles.items()}
    profiles = profiles or {DEFAULT_PROFILE: {}}
    for ranges, spec in itertools.product(profiles.values(), filter(can_range_values, specs)):
        if not (spec.name in ranges and _states_values(ranges[spec.name], spec)):
            count = max(math.prod(spec.shape), 1)
            ranges[spec.name] = Range((1,) * count, (16,) * count, (64,) * count, values=True)
    fix = offer("State it with your own numbers: {}", profiles=as_option(profiles))
    if options.dims:  # A rebuild with this profile alone would lose those sizes.
        words = "In place of dims, state this with your own numbers and the other inputs: {}"
        fix = advise(words, profiles=as_option(profiles))
    export = joined("Export it as an integer scalar, or a vector of fixed length.", FALLBACK)
    return [
        Finding(
            "error",
            "shape_tensor_needs_values",
            f"The values of input '{spec.name}' set the shape of other tensors, so its profile "
            "needs the range of those values.",
            fix if can_range_values(spec) else export,
            input=spec.name,
        )
        for spec in specs
    ]


def _states_values(bounds: Range, spec: TensorSpec) -> bool:
    if not can_range_values(spec):
        return False
    is_own_shape = bounds.min == bounds.max == spec.shape
    return bounds.values or (spec.is_shape_tensor and not is_own_shape)


def _from_dims(dims: Mapping[str, Span], space: Space) -> Stated:
    names = list(dict.fromkeys(axis.name for axis in space.axes if axis.name))
    if unknown := [name for name in dims if name not in names]:
        message = (
            f"The option dims names {listed(unknown)}, which the inputs do not have. "
            f"Their free dimensions are: {listed(names)}."
        )
        raise Refusal(Finding("error", "unknown_dimension", message, _dims_fix(dims, names, space)))
    return tuple(dims.get(axis.name or "") for axis in space.axes)


def _dims_fix(dims: Mapping[str, Span], names: Sequence[str], space: Space) -> Fix | str:
    if names:
        return advise("Use those names: {}", dims=",".join(f"{name}=MIN:OPT:MAX" for name in names))
    if space.axes:
        return "Its free dimensions have no names, so use min_shapes, opt_shapes and max_shapes."
    fix = "All its sizes are fixed, so drop dims."
    if len(dims) > 1 or not with_free_batch(space.specs):
        return fix
    (span,) = dims.values()
    batch = f"{BATCH}={':'.join(map(str, span))}"
    return joined(fix, offer("Or free the batch with {} and {}.", dynamic_batch=True, dims=batch))


def _errors(profiles: Ranges, space: Space, backend: Backend) -> list[Finding]:
    specs = {spec.name: spec for spec in space.specs}
    corrected = {
        profile: {
            name: _corrected(bounds, specs[name], space, backend) if name in specs else bounds
            for name, bounds in ranges.items()
        }
        for profile, ranges in profiles.items()
    }
    freed = [spec.name for spec in with_free_batch(space.specs) or () if spec.shape[:1] == (FREE,)]
    errors = []
    for profile, ranges in profiles.items():
        for name, bounds in ranges.items():
            if name not in specs:
                message = (
                    f"Profile '{profile}' names '{name}', which is not an input. "
                    f"The inputs are {listed(specs)}."
                )
                advice = "Use the model's own input names."
                errors.append(Finding("error", "unknown_input", message, advice, input=name))
            elif flaw := _flaw(bounds, specs[name], name in space.valued, backend):
                message = f"Profile '{profile}' gives input '{name}' {bounds}, but {flaw}."
                fix = offer("Use {}", profiles=as_option(corrected))
                if name in freed and bounds.max[:1] != specs[name].shape[:1] and not bounds.values:
                    fix = joined(fix, offer("Or free the batch size with {}.", dynamic_batch=True))
                errors.append(Finding("error", "profile_mismatch", message, fix, input=name))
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
