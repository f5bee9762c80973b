"""Gives a part of a graph the inputs and profiles that it has inside the whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.backends.interface import RunError
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.tensors import FREE, Array, Arrays, Shape, is_float
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Type
from enginesmith.doctor.proofs.reference import Exhausted, Reference
from enginesmith.doctor.reduction.parts import Part, Parts

# A corner is run only to learn the shapes inside the graph, so a costly one is left out.
_CORNER_ELEMENTS = 2**23
_CORNER_SECONDS = 10.0
_MOST_ELEMENTS = 2**28


@dataclass(frozen=True)
class Cut:
    part: Part
    model: Path
    profiles: list[Profile]
    inputs: Arrays


class Cutter:
    """Every cut is written to one file, so only the last is valid."""

    def __init__(
        self,
        parts: Parts,
        profiles: Sequence[Profile],
        inputs: Arrays | None,
        reference: Reference,
        folder: Path,
        seconds_left: Callable[[], float],
    ) -> None:
        """With no `inputs`, some are made up at the first profile's min."""
        self._parts = parts
        self._profiles = list(profiles) or [Profile("default", {})]
        self._reference = reference
        self._folder = folder
        self._seconds_left = seconds_left
        self._inputs = inputs or self._at_corner(self._profiles[0], "min", {}, _MOST_ELEMENTS)
        self._too_slow: set[tuple[Shape, ...]] = set()

    def cut(self, part: Part) -> Cut:
        """Raises RunError if ONNX Runtime cannot compute its inputs."""
        inner = [value for value in part.inputs if value.producer() is not None]
        names = [str(value.name) for value in part.inputs]
        values, ranges = self._measure(inner) if inner else ({}, [{} for _ in self._profiles])
        model = self._parts.to_model(part)
        for value in model.graph.inputs:
            if (name := str(value.name)) in values:
                value.dtype = Type.from_numpy(values[name].dtype)
                value.shape = _declared([own[name] for own in ranges])
        profiles: list[Profile] = []
        for profile, own in zip(self._profiles, ranges, strict=True):
            known = profile.inputs | own
            bounds = {name: known[name] for name in names if name in known}
            if bounds not in [one.inputs for one in profiles]:
                profiles.append(Profile(f"profile{len(profiles) + 1}", bounds))
        given = self._inputs | values
        path = graph_files.save(model, self._folder / "model.onnx")
        return Cut(part, path, profiles, {name: given[name] for name in names if name in given})

    def _measure(self, values: list[ir.Value]) -> tuple[Arrays, list[dict[str, Range]]]:
        """What `values` hold for the inputs, and their shapes within each profile."""
        model = self._parts.to_model(self._parts.before(values))
        if not self._inputs:
            raise RunError("the inputs are too large")
        path = graph_files.save(model, self._folder / "before.onnx")
        held = self._reference.run(path, self._inputs, seconds=self._seconds_left())
        shapes = {_shapes(self._inputs): _shapes(held)}
        ranges = []
        for profile in self._profiles:
            seen = [_shapes(held)] if holds(profile, self._inputs) else []
            for corner in ("min", "opt", "max"):
                inputs = self._at_corner(profile, corner, self._inputs, _CORNER_ELEMENTS)
                key = _shapes(inputs)
                if inputs and key not in shapes and (found := self._run_corner(path, inputs)):
                    shapes[key] = found
                seen += [shapes[key]] if key in shapes else []
            columns = zip(*(seen or [_shapes(held)]), strict=True)
            ranges.append(dict(zip(held, map(_spanning, columns), strict=True)))
        return held, ranges

    def _run_corner(self, model: Path, inputs: Arrays) -> tuple[Shape, ...] | None:
        if _shapes(inputs) in self._too_slow:
            return None
        try:
            seconds = min(_CORNER_SECONDS, self._seconds_left())
            return _shapes(self._reference.run(model, inputs, seconds=seconds))
        except Exhausted:
            self._too_slow.add(_shapes(inputs))
        except RunError:
            pass
        return None

    def _at_corner(self, profile: Profile, corner: str, like: Arrays, most: int) -> Arrays:
        """Empty if they would have over `most` elements."""
        arrays = {}
        for value in self._parts.model.graph.inputs:
            name, dtype = str(value.name), (value.dtype or Type.FLOAT).numpy()
            shape = tuple(size if isinstance(size, int) else 1 for size in value.shape or ())
            if (bounds := profile.inputs.get(name)) and bounds.values:
                arrays[name] = np.array(getattr(bounds, corner), dtype).reshape(shape)
                continue
            shape = getattr(bounds, corner) if bounds else shape
            if FREE in shape or prod(shape) > most:
                return {}
            arrays[name] = np.resize(like.get(name, _made_up(dtype)), shape).astype(dtype)
        return arrays


def holds(profile: Profile, inputs: Arrays) -> bool:
    return profile.holds(
        {
            name: tuple(inputs[name].flat) if bounds.values else inputs[name].shape
            for name, bounds in profile.inputs.items()
        }
    )


def _made_up(dtype: np.dtype[np.generic]) -> Array:
    """1 is a valid token, mask, length and divisor."""
    return np.random.default_rng(0).random(1021) if is_float(dtype) else np.ones(1)


def _shapes(arrays: Arrays) -> tuple[Shape, ...]:
    return tuple(array.shape for array in arrays.values())


def _spanning(shapes: Sequence[Shape]) -> Range:
    if len({len(shape) for shape in shapes}) > 1:
        raise RunError("a tensor's rank changes within the profile")
    axes = [sorted(sizes) for sizes in zip(*shapes, strict=True)]
    low, middle, high = (tuple(sizes[at] for sizes in axes) for at in (0, len(shapes) // 2, -1))
    return Range(low, middle, high)


def _declared(ranges: Sequence[Range]) -> ir.Shape:
    whole = _spanning([shape for bounds in ranges for shape in (bounds.min, bounds.max)])
    sides = zip(whole.min, whole.max, strict=True)
    return ir.Shape([low if low == high else None for low, high in sides])
