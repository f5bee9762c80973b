"""What a request's axes must agree on, once the profiles have had their say."""

from collections.abc import Sequence
from dataclasses import replace

from enginesmith.core.findings import Finding
from enginesmith.core.signature import AxisRule
from enginesmith.core.tensors import TensorSpec
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, Space, Structure, corners


def unsatisfiable(prober: Prober, planned: PlannedProfile) -> Finding | None:
    """Corners can run, by broadcasting or with no rows, in a profile that takes no request."""
    space, spans = prober.space, planned.spans
    for places in space.dimensions("batch", "length", "spatial", "channel"):
        first, last = max(places, key=lambda p: spans[p][0]), min(places, key=lambda p: spans[p][2])
        low, high, step = spans[first][0], spans[last][2], space.structure.steps[first]
        ours, theirs = (
            f"axis {a.index} of '{a.input}'" for a in (space.axes[first], space.axes[last])
        )
        if high == 0:
            flaw, fix = f"{theirs} is always 0", "Give it a max of 1 or more."
        elif first not in space.batch and prober.works(corners(spans)[0]):
            continue
        elif low > high:
            flaw = f"{ours} is at least {low} and {theirs} at most {high}, but they must be equal"
            fix = "Give both the same range."
        elif high // step * step < low:
            flaw = f"{ours} must be a multiple of {step}, and there is none from {low} to {high}"
            fix = f"Use multiples of {step}."
        else:
            continue
        message = f"No request can satisfy profile '{planned.name}': {flaw}."
        return Finding("error", "profile_unrunnable", message, fix, input=space.axes[last].input)
    return None


def loosened(space: Space, profiles: Sequence[PlannedProfile]) -> Structure:
    """Returns the structure without what a stated profile contradicts, as the model ran at its
    corners."""
    structure = space.structure
    dimensions, steps = list(structure.dimensions), list(structure.steps)
    for places in space.dimensions():
        differ = any(len({one.spans[place] for place in places}) > 1 for one in profiles)
        for place in places:
            if differ and place not in space.batch:
                dimensions[place] = place
            if any(size % steps[place] for one in profiles for size in one.spans[place]):
                steps[place] = 1
    shapes = (sizes for one in profiles for sizes in corners(one.spans))
    total = structure.total if all(_has_total(space, sizes) for sizes in shapes) else None
    return replace(structure, dimensions=tuple(dimensions), steps=tuple(steps), total=total)


def _has_total(space: Space, sizes: Sizes) -> bool:
    return space.summed(sizes) == space.with_derived(sizes)


def misleading_axes(space: Space) -> list[tuple[str, int]]:
    """Returns the input axes that share a name with others, yet need not have their size."""
    pairs = list(zip(space.axes, space.structure.dimensions, strict=True))
    return [
        (axis.input, axis.index)
        for axis, number in pairs
        if axis.name and any(other.name == axis.name and n != number for other, n in pairs)
    ]


def described_inputs(space: Space, misleading: Sequence[tuple[str, int]]) -> list[TensorSpec]:
    """Returns the inputs with their batch axes, and one name for each dimension, so that the API
    checks it."""
    names = {
        (axis.input, axis.index): None if (axis.input, axis.index) in misleading else axis.name
        for axis in space.axes
    }
    for places in space.dimensions("batch", "length", "spatial", "channel", "past"):
        keys = [(space.axes[place].input, space.axes[place].index) for place in places]
        if len(keys) > 1 and (len({names[key] for key in keys}) > 1 or not names[keys[0]]):
            name: str = space.axes[places[0]].role
            while name in (other for key, other in names.items() if key not in keys):
                name += "_"
            names |= dict.fromkeys(keys, name)
    return [
        replace(
            spec,
            dim_names=tuple(names.get((spec.name, i), old) for i, old in enumerate(spec.dim_names)),
            batch_axis=space.batch_axes().get(spec.name),
        )
        for spec in space.specs
    ]


def axis_rules(space: Space) -> list[AxisRule]:
    structure, rules = space.structure, []
    for place, axis in enumerate(space.axes):
        plain = AxisRule(axis.input, axis.index)
        rule = replace(
            plain, multiple_of=structure.steps[place], broadcasts=place in structure.broadcasting
        )
        if structure.total and place in structure.total.places:
            parts = tuple((space.axes[p].input, space.axes[p].index) for p in structure.total.parts)
            rule = replace(rule, sum_of=parts, offset=structure.total.offset)
        for derived in (one for one in structure.derived if one.place == place):
            parts = tuple((space.axes[p].input, space.axes[p].index) for p in derived.parts)
            rule = replace(
                rule,
                sum_of=() if derived.is_product else parts,
                product_of=parts if derived.is_product else (),
                times=derived.times,
                offset=derived.offset,
                divisor=derived.divisor,
            )
        rules += [rule] if rule != plain else []
    return rules
