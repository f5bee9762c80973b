"""The sizes that a model's inputs leave open, and what each of them seems to count."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from enginesmith.core.profiles import Profile, Range
from enginesmith.core.tensors import FREE, Array, Arrays, Shape, TensorSpec

Role = Literal[
    "batch", "length", "spatial", "channel", "past", "total", "derived", "required", "value"
]
# One number, or one min, opt and max, for each axis of a Space.
Sizes = tuple[int, ...]
Span = tuple[int, int, int]
Spans = tuple[Span, ...]

CORNERS = ("min", "opt", "max")
# A token id stands for a row of a table and all the work done on it.
_TOKEN_COST = 2048
_SHRINK_STEP = 64
# What exporters and people write for "any size".
_PLACEHOLDERS = {"", "?", "*", "-1", "none", "null", "unk", "unknown", "dyn", "dynamic"}


@dataclass(frozen=True)
class Axis:
    """A free axis of an input or, with the role "value", an element of a shape tensor."""

    input: str
    index: int
    name: str | None
    role: Role
    # The one size that the graph's weights allow.
    required: int | None = None

    @property
    def telling_name(self) -> str | None:
        return None if (self.name or "").strip().lower() in _PLACEHOLDERS else self.name

    def __str__(self) -> str:
        return self.telling_name or f"{self.input}[{self.index}]"


@dataclass(frozen=True)
class Total:
    """The past and the new tokens together. All are places in a Space."""

    # The axes that are as long as both. A decoder with no mask has none.
    places: tuple[int, ...]
    parts: tuple[int, ...]
    # Stands for the new tokens where their number is fixed.
    offset: int = 0


@dataclass(frozen=True)
class Derived:
    """An axis whose size is (times * the sum or product of `parts` + offset) // divisor."""

    place: int
    parts: tuple[int, ...]
    times: int
    offset: int
    divisor: int
    # The role that it has without this rule.
    own_role: Role
    is_product: bool = False

    def size(self, sizes: Sizes) -> int:
        parts = [sizes[part] for part in self.parts]
        if FREE in parts:
            return FREE
        combined = math.prod(parts) if self.is_product else sum(parts)
        return max((self.times * combined + self.offset) // self.divisor, 0)

    def root_size(self, size: int) -> int:
        """Returns the smallest sum of its parts that gives at least `size`."""
        return FREE if size == FREE else -((self.offset - size * self.divisor) // self.times)


@dataclass(frozen=True)
class Structure:
    """What runs of the model showed of a Space's axes. The first three are by place."""

    roles: tuple[Role, ...]
    # Axes with the same number here are one dimension: they have one size in a request.
    dimensions: tuple[int, ...]
    # Its sizes are multiples of this.
    steps: tuple[int, ...]
    total: Total | None = None
    # These may also have size 1.
    broadcasting: tuple[int, ...] = ()
    derived: tuple[Derived, ...] = ()


@dataclass(frozen=True)
class Clues:
    """What the graph shows of one input, with no run."""

    # By axis: the one size that the weights allow.
    required: Mapping[int, int] = field(default_factory=dict)
    cache_axis: int | None = None
    # For an input of one element: the value that a branch tests it for.
    compared: int | None = None
    # For an input of strings: some to try, for each column or for all.
    texts: Sequence[Sequence[str]] = ()
    default: Array | None = None
    # For an input of floats: its values help to decide a length, as a speaking rate does.
    sets_length: bool = False
    # For an input of integers: its largest value is a size, so it holds the lengths of rows.
    holds_lengths: bool = False
    # For token ids or a mask: the value that takes no position, as RoBERTa's pad id does.
    uncounted: int | None = None


class Space:
    def __init__(
        self, specs: Sequence[TensorSpec], valued: Collection[str], clues: Mapping[str, Clues]
    ) -> None:
        """Profiles give the inputs in `valued` a range of values, not of shapes."""
        self.specs = list(specs)
        self.valued = set(valued)
        self.switches = {n: one.compared for n, one in clues.items() if one.compared is not None}
        self.texts = {name: one.texts for name, one in clues.items()}
        self.defaults = {n: one.default for n, one in clues.items() if one.default is not None}
        self.length_setters = {name for name, one in clues.items() if one.sets_length}
        self.row_lengths = {name for name, one in clues.items() if one.holds_lengths}
        self.uncounted = {n: one.uncounted for n, one in clues.items() if one.uncounted is not None}
        self.axes: list[Axis] = []
        sides = _names_of_sides(specs)
        for spec in specs:
            if spec.name in valued:
                count = math.prod(spec.shape)
                self.axes += (Axis(spec.name, index, None, "value") for index in range(count))
                continue
            for index in (index for index, size in enumerate(spec.shape) if size == FREE):
                name = spec.dim_names[index] if spec.dim_names else None
                size, role = clues[spec.name].required.get(index), _role(spec, index, sides)
                role = "past" if index == clues[spec.name].cache_axis else role
                self.axes.append(Axis(spec.name, index, name, "required" if size else role, size))
        # An encoder's cache may be named as a past, but unlike the decoder's it does not grow.
        if grown := {a.name for a in self.axes if a.index == clues[a.input].cache_axis}:
            self.axes = [
                replace(axis, role="length")
                if axis.role == "past" and axis.name not in grown
                else axis
                for axis in self.axes
            ]
        self.axes = _with_one_role_by_name(self.axes)
        # Until runs show more, names are believed.
        keys = [
            axis.role if axis.role in ("batch", "past") else axis.telling_name or place
            for place, axis in enumerate(self.axes)
        ]
        roles = tuple(axis.role for axis in self.axes)
        self.adopt(Structure(roles, tuple(map(keys.index, keys)), (1,) * len(keys)))

    def adopt(self, structure: Structure) -> None:
        self.structure = structure
        pairs = zip(self.axes, structure.roles, strict=True)
        self.axes = [replace(axis, role=role) for axis, role in pairs]
        self.batch = self.of_role("batch")

    def give_role(self, places: Collection[int], role: Role) -> None:
        roles = (role if place in places else axis.role for place, axis in enumerate(self.axes))
        self.adopt(replace(self.structure, roles=tuple(roles)))

    def derive(self, rules: Sequence[Derived]) -> None:
        """Makes these the only axes whose sizes follow from a formula."""
        roles = list(self.structure.roles)
        for rule in self.structure.derived:
            roles[rule.place] = rule.own_role
        for rule in rules:
            roles[rule.place] = "derived"
        self.adopt(replace(self.structure, roles=tuple(roles), derived=tuple(rules)))

    def of_role(self, *roles: Role) -> list[int]:
        return [place for place, axis in enumerate(self.axes) if axis.role in roles]

    def dimensions(self, *roles: Role) -> list[list[int]]:
        """Returns the places of each dimension with one of these roles or, by default, of every
        one."""
        groups: dict[int, list[int]] = {}
        for place in self.of_role(*roles) if roles else range(len(self.axes)):
            groups.setdefault(self.structure.dimensions[place], []).append(place)
        return list(groups.values())

    def batch_axes(self) -> dict[str, int]:
        """Returns the batch's axis for each input that has a free batch."""
        return {self.axes[place].input: self.axes[place].index for place in self.batch}

    def has_leading_batch(self) -> bool:
        """Tells whether there is a free batch, and it is axis 0 of each input that has it."""
        return bool(self.batch) and all(self.axes[place].index == 0 for place in self.batch)

    def moved(self, sizes: Sizes, places: Collection[int], size: int) -> Sizes:
        return self.summed(resized(sizes, places, size))

    def summed(self, sizes: Sizes) -> Sizes:
        """Works out the totals and the derived sizes."""
        if (total := self.structure.total) is not None:
            sizes = resized(sizes, total.places, total.offset + sum(sizes[p] for p in total.parts))
        return self.with_derived(sizes)

    def with_derived(self, sizes: Sizes) -> Sizes:
        for rule in self.structure.derived:
            sizes = resized(sizes, [rule.place], rule.size(sizes))
        return sizes

    def extents(self, sizes: Sizes) -> dict[str, Shape]:
        extents = {
            spec.name: [0] * math.prod(spec.shape) if spec.name in self.valued else list(spec.shape)
            for spec in self.specs
        }
        for axis, size in zip(self.axes, self.with_derived(sizes), strict=True):
            extents[axis.input][axis.index] = size
        return {name: tuple(extent) for name, extent in extents.items()}

    def sizes_of(self, arrays: Arrays) -> Sizes:
        return tuple(
            int(arrays[axis.input].flat[axis.index])
            if axis.role == "value"
            else arrays[axis.input].shape[axis.index]
            for axis in self.axes
        )

    def profile(self, name: str, spans: Spans, added: bool = False) -> Profile:
        low, best, high = (self.extents(sizes) for sizes in corners(spans))
        ranges = {key: Range(low[key], best[key], high[key], key in self.valued) for key in low}
        return Profile(name, ranges, added)

    def cost(self, sizes: Sizes) -> int:
        """Measures how large a run's inputs are, in elements."""
        counts = {name: abs(math.prod(extent)) for name, extent in self.extents(sizes).items()}
        tokens = (counts[spec.name] * _TOKEN_COST for spec in self.specs if spec.bounds)
        return max(sum(counts.values()), max(tokens, default=0), 1)

    def shrink(self, sizes: Sizes, floor: Sizes, cap: int, only_batch: bool = False) -> Sizes:
        """Halves the batch, then the other axes, until the cost is within `cap` or at `floor`."""
        others = [place for place in range(len(sizes)) if place not in self.batch]
        for places in (self.batch,) if only_batch else (self.batch, others):
            while self.cost(sizes) > cap:
                smaller = list(sizes)
                for place in places:
                    smaller[place] = self.halved(sizes, place, floor[place])
                if self.summed(tuple(smaller)) == self.summed(sizes):
                    break
                sizes = self.summed(tuple(smaller))
        return sizes

    def halved(self, sizes: Sizes, place: int, floor: int) -> int:
        half, step = sizes[place] // 2, self.structure.steps[place]
        if half >= _SHRINK_STEP and _SHRINK_STEP % step == 0 and self.axes[place].role != "past":
            step = _SHRINK_STEP  # Networks that pool need round sizes.
        half -= half % step
        is_free = half and self.axes[place].role != "required"
        return min(sizes[place], max(half, floor)) if is_free else sizes[place]

    def describe(self, sizes: Sizes) -> str:
        return ", ".join(
            f"'{name}' {'= ' if name in self.valued else ''}{list(extent)}"
            for name, extent in list(self.extents(sizes).items())[:8]
        )


def corners(spans: Spans) -> tuple[Sizes, Sizes, Sizes]:
    low, best, high = (tuple(span[corner] for span in spans) for corner in range(3))
    return low, best, high


def resized(sizes: Sizes, places: Collection[int], size: int) -> Sizes:
    return tuple(size if place in places else old for place, old in enumerate(sizes))


def _with_one_role_by_name(axes: list[Axis]) -> list[Axis]:
    """Settles the names that are a length in one input and, by its rank, a side in another.

    An input with two such lengths is a picture's mask. With one, both inputs count something,
    as SAM's points [batch, 1, points, 2] and their labels do.
    """
    sides = {axis.telling_name for axis in axes if axis.role in ("spatial", "channel")} - {None}
    lengths: dict[str, set[str | None]] = {}
    for axis in axes:
        if axis.role == "length" and axis.telling_name in sides:
            lengths.setdefault(axis.input, set()).add(axis.name)
    roles: dict[str | None, Role] = {
        name: "spatial" if len(names) > 1 else "length"
        for names in sorted(lengths.values(), key=len, reverse=True)
        for name in names
    }
    return [
        replace(axis, role=roles.get(axis.name, axis.role))
        if axis.role in ("length", "spatial", "channel")
        else axis
        for axis in axes
    ]


def _names_of_sides(specs: Sequence[TensorSpec]) -> set[str]:
    """Returns the names that mean a picture's side. Alone, `h` is as likely a hidden size."""
    names = {(name or "").lower() for spec in specs for name in spec.dim_names or ()}
    return {"height", "width"} | ({"h", "w"} if names >= {"h", "w"} else set())


def _role(spec: TensorSpec, index: int, sides: Collection[str]) -> Role:
    names = [(name or "").lower() for name in spec.dim_names or [None] * len(spec.shape)]
    name = names[index]
    if spec.is_shape_tensor:
        return "length"
    if "batch" in name:
        return "batch"
    if re.fullmatch(r"past\w*", name):
        return "past"
    if re.search("seq|length|time", name):
        return "length"
    if index == 0 and not any("batch" in other for other in names):
        return "batch"
    if len(spec.shape) < 4:
        return "spatial" if name in sides else "length"
    return "channel" if "chan" in name or (index == 1 and spec.shape[-1] == FREE) else "spatial"
