"""Checks a request against an engine before it is queued, so that it can harm no other."""

import functools
import math
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
from msgspec import Struct

from enginesmith.backends.ladder import batch_span, rows_of, with_rows
from enginesmith.core.defaults import with_defaults
from enginesmith.core.errors import InvalidInput, Unavailable
from enginesmith.core.fixes import advise, joined
from enginesmith.core.names import quoted
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import AxisRule, Signature
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import FREE, Array, Arrays, Shape, TensorSpec, fits
from enginesmith.core.traffic import Shapes

# Each piece is a message and a queued job, so one request may not become a flood of them.
MAX_PIECES = 1024

_CACHED = 1024
_SHAPE = attrgetter("shape")
# Past this, float32 cannot tell neighbouring whole numbers apart.
_FLOAT32_WHOLE = 2.0**24

# The first and past-the-last row of each piece. Empty if the request goes whole.
Pieces = tuple[tuple[int, int], ...]


class ShapePlan(Struct, frozen=True):
    """What follows from the shapes of inputs that an engine takes. It is worked out once."""

    # With any, the rows are more than the engine takes at once.
    pieces: Pieces
    rows: int
    shapes: Shapes


class Part(Struct):
    """Rows that share a tensor."""

    # In the order of the signature's inputs.
    arrays: list[Array]
    plan: ShapePlan

    @property
    def pieces(self) -> Pieces:
        return self.plan.pieces


class Validator:
    def __init__(self, signature: Signature, backend: Backend | None = None) -> None:
        self._signature = signature
        self._profiles = signature.stated_profiles()
        ranges = self._profiles[0].inputs
        self._value_inputs = [spec.name for spec in signature.inputs if ranges[spec.name].values]
        self._bounded = [(spec.name, spec.bounds) for spec in signature.inputs if spec.bounds]
        doubles = [spec.name for spec in signature.inputs if spec.datatype == "FP64"]
        self._narrowed = doubles if backend == "tensorrt" else []
        self._limits_values = bool(self._bounded or signature.fixed_values or self._narrowed)
        self._input_names = tuple(spec.name for spec in signature.inputs)
        self._output_names = tuple(spec.name for spec in signature.outputs)
        self._defaults = {name: stored.array() for name, stored in signature.defaults.items()}
        self._plan = functools.lru_cache(_CACHED)(self._make_plan)

    def outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if not names or names == self._output_names:
            return self._output_names
        for name in names:
            if name not in self._output_names:
                message = f"There is no output '{name[:80]}'. Use {quoted(self._output_names)}."
                raise InvalidInput(message, "unknown_output")
        return tuple(dict.fromkeys(names))

    def completed(self, inputs: Arrays) -> Arrays:
        return with_defaults(self._signature.inputs, inputs, self._defaults)

    def part(self, inputs: Arrays, profile: str | None) -> Part:
        """Completes and checks the inputs of one batch, which have the signature's types."""
        if len(inputs) != len(self._input_names):
            inputs = self.completed(inputs)
        arrays = list(map(inputs.__getitem__, self._input_names))
        values: tuple[Shape, ...] = ()
        for name in self._value_inputs:
            values += (tuple(inputs[name].ravel()[:1024].tolist()),)
        plan = self._plan(tuple(map(_SHAPE, arrays)), values, profile)
        if self._limits_values:
            self._check_values(inputs)
        return Part(arrays, plan)

    def _check_values(self, inputs: Arrays) -> None:
        for name, (low, high) in self._bounded:
            array = inputs[name]
            if array.size and (array.min() < low or array.max() > high):
                wrong = array[(array < low) | (array > high)].flat[0]
                raise InvalidInput(
                    f"Input '{name}' holds {wrong}, but the model looks it up in a table, which "
                    f"takes {low} to {high}. Check that the tokenizer matches the model.",
                    "value_out_of_range",
                    input=name,
                )
        for name, value in self._signature.fixed_values.items():
            if (inputs[name] != value).any():
                raise InvalidInput(
                    f"Input '{name}' is {inputs[name].flat[0]}, but this engine takes only "
                    f"{value}. The build's finding switch_fixed says why, and what to do.",
                    "value_out_of_range",
                    input=name,
                )
        for name in self._narrowed:
            _check_narrowing(name, inputs[name])

    def check_extents(self, extents: Mapping[str, Shape]) -> None:
        """Refuses sizes that no profile takes.

        `extents` gives each input's shape or, where a profile bounds its values, those.
        """
        values = tuple(extents[name] for name in self._value_inputs)
        specs = self._signature.inputs
        shapes = tuple(s.shape if s.name in self._value_inputs else extents[s.name] for s in specs)
        self._plan(shapes, values, None)

    def _make_plan(
        self, shapes: tuple[Shape, ...], values: tuple[Shape, ...], name: str | None
    ) -> ShapePlan:
        profiles = [profile for profile in self._profiles if name in (None, profile.name)]
        if not profiles:
            known = quoted([profile.name for profile in self._profiles])
            raise InvalidInput(
                f"There is no profile '{str(name)[:80]}'. Use {known}.", "unknown_profile"
            )
        for spec, shape in zip(self._signature.inputs, shapes, strict=True):
            _check_shape(spec, shape)
        self._check_agreement(shapes)
        extents = self._extents(shapes) | dict(zip(self._value_inputs, values, strict=True))
        pieces: Pieces = ()
        if not any(profile.holds(extents) for profile in profiles):
            pieces = self._split(shapes, profiles) if self._signature.batchable else ()
            if not pieces:
                raise _outside(extents, profiles)
            if self._signature.awaits_proof:
                raise Unavailable(
                    "This request has to be split, and a worker has yet to check that the build's "
                    f"rows are independent. Try again soon, or send at most {pieces[0][1]} rows."
                )
        for rule in self._signature.axis_rules:
            _check_rule(rule, extents)
        rows = rows_of(self._signature, shapes) if self._signature.batchable else 1
        return ShapePlan(pieces, rows, tuple(zip(self._input_names, shapes, strict=True)))

    def _split(self, shapes: tuple[Shape, ...], profiles: list[Profile]) -> Pieces:
        signature = self._signature
        spans = [
            span
            for profile in profiles
            if (span := batch_span(signature, profile))
            and profile.holds(self._extents(with_rows(signature, shapes, span[1])))
        ]
        rows, size = rows_of(signature, shapes), max((high for _, high in spans), default=0)
        if not 0 < size < rows:
            return ()
        if rows > size * MAX_PIECES:
            message = f"A request may have at most {size * MAX_PIECES} rows. Send several."
            raise InvalidInput(message, "too_many_rows")
        pieces = [(start, min(start + size, rows)) for start in range(0, rows, size)]
        if not any(low <= rows - pieces[-1][0] <= high for low, high in spans):
            pieces[-1] = (rows - size, rows)  # Too few are left for any profile, so it overlaps.
        return tuple(pieces)

    def _check_agreement(self, shapes: tuple[Shape, ...]) -> None:
        padded = self._signature.padding.input_axes if self._signature.padding else {}
        loose = {(rule.input, rule.axis) for rule in self._signature.axis_rules if rule.broadcasts}
        first: dict[str, tuple[str, int]] = {}
        for spec, shape in zip(self._signature.inputs, shapes, strict=True):
            axes = [(f"dimension '{n}'", axis) for axis, n in enumerate(spec.dim_names) if n]
            axes = [
                pair for pair in axes if shape[pair[1]] != 1 or (spec.name, pair[1]) not in loose
            ]
            if self._signature.batchable and spec.batch_axis is not None:
                axes.append(("batch size", spec.batch_axis))
            axes += [("length", padded[spec.name])] if spec.name in padded else []
            for label, axis in axes:
                other, size = first.setdefault(label, (spec.name, shape[axis]))
                if size != shape[axis]:
                    raise InvalidInput(
                        f"The {label} is {size} in '{other}' but {shape[axis]} in '{spec.name}'. "
                        "The model expects them to be equal.",
                        "shape_mismatch",
                        input=spec.name,
                    )

    def _extents(self, shapes: tuple[Shape, ...]) -> dict[str, Shape]:
        return {
            spec.name: shape for spec, shape in zip(self._signature.inputs, shapes, strict=True)
        }


def _check_narrowing(name: str, array: Array) -> None:
    """Refuses large float64 values that float32 would change, such as timestamps and ids."""
    large = array[np.abs(array) > _FLOAT32_WHOLE]
    with np.errstate(over="ignore"):
        changed = large[large.astype(np.float32) != large]
    if changed.size:
        raise InvalidInput(
            joined(
                f"Input '{name}' holds {changed[0]}, but TensorRT computes float64 as float32, "
                "which keeps about 7 digits of it.",
                advise("Build the model with {}.", backend="onnxruntime"),
                "If those digits are enough, round the values to float32 before you send them.",
            ),
            "value_out_of_range",
            input=name,
        )


def _check_shape(spec: TensorSpec, shape: Shape) -> None:
    """Refuses a wrong rank.

    A wrong size of a fixed axis is reported as outside the profiles, like any other.
    """
    if fits(shape, spec.shape) if spec.is_shape_tensor else len(shape) == len(spec.shape):
        return
    hint = " (-1 is free)" if FREE in spec.shape else ""
    if len(shape) + 1 == len(spec.shape):
        hint += ". Is the batch dimension missing? Wrap the value in one more list"
    raise InvalidInput(
        f"Input '{spec.name}' has shape {list(shape)}, of rank {len(shape)}. "
        f"The model expects rank {len(spec.shape)}: {list(spec.shape)}{hint}.",
        "wrong_rank",
        input=spec.name,
    )


def _check_rule(rule: AxisRule, extents: dict[str, Shape]) -> None:
    shape, step = extents[rule.input], rule.multiple_of
    size = shape[rule.axis]
    parts = [extents[name][axis] for name, axis in rule.sum_of or rule.product_of]
    combined = math.prod(parts) if rule.product_of else sum(parts)
    total = (rule.times * combined + rule.offset) // rule.divisor
    if size % step:
        below = size - size % step
        near = f"{below} or {below + step}" if below else step
        need = f"a multiple of {step}. Resize or pad it to {near}"
    elif parts and size != total:
        need = f"{total}: {_formula(rule)}"
    else:
        return
    raise InvalidInput(
        f"Input '{rule.input}' has shape {list(shape)}, but the model needs its axis {rule.axis} "
        f"to be {need}.",
        "shape_mismatch",
        input=rule.input,
    )


def _formula(rule: AxisRule) -> str:
    parts = (f"axis {axis} of '{name}'" for name, axis in rule.sum_of or rule.product_of)
    text = (" plus " if rule.sum_of else " times ").join(parts)
    if rule.times != 1:
        text = f"{rule.times} times {f'({text})' if len(rule.sum_of) > 1 else text}"
    if rule.offset:
        text += f" {'plus' if rule.offset > 0 else 'minus'} {abs(rule.offset)}"
    return text if rule.divisor == 1 else f"{text}, divided by {rule.divisor} and rounded down"


def _outside(extents: dict[str, Shape], profiles: list[Profile]) -> InvalidInput:
    misses = {
        name: sum(not p.inputs[name].holds(extents[name]) for p in profiles) for name in extents
    }
    name = max(misses, key=misses.__getitem__)
    what = "values" if profiles[0].inputs[name].values else "shape"
    ranges = "; ".join(f"'{profile.name}' takes {profile.inputs[name]}" for profile in profiles)
    where = "its profile" if len(profiles) == 1 else "every profile"
    if misses[name] < len(profiles):
        where = "every profile that takes the other inputs"
    return InvalidInput(
        f"Input '{name}' has {what} {list(extents[name])}, which is outside {where}: {ranges}. "
        "Send a shape in range, or build the model with a wider profile.",
        "shape_outside_profile",
        input=name,
        shape=extents[name],
        profiles={profile.name: profile.inputs[name] for profile in profiles},
    )
