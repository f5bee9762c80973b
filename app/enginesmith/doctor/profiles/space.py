"""The sizes that a model's inputs leave open, and what each of them seems to count."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from enginesmith.core.profiles import Profile, Range
from enginesmith.core.tensors import FREE, Arrays, Shape, TensorSpec

Role = Literal["batch", "length", "spatial", "channel", "past", "required", "value"]
# One number, or one min, opt and max, for each axis of a Space.
Sizes = tuple[int, ...]
Span = tuple[int, int, int]
Spans = tuple[Span, ...]

CORNERS = ("min", "opt", "max")
# A token id stands for a row of a table and all the work done on it.
_TOKEN_COST = 2048
_SHRINK_STEP = 64


@dataclass(frozen=True)
class Axis:
    """A free axis of an input or, with the role "value", an element of a shape tensor."""

    input: str
    index: int
    name: str | None
    role: Role
    # The one size that the graph's weights allow.
    required: int | None = None

    def __str__(self) -> str:
        return self.name or f"{self.input}[{self.index}]"


class Space:
    def __init__(
        self,
        specs: Sequence[TensorSpec],
        valued: Collection[str],
        required: Mapping[str, Mapping[int, int]],
    ) -> None:
        """Profiles give the inputs in `valued` a range of values, not of shapes."""
        self.specs = list(specs)
        self.valued = set(valued)
        self.axes: list[Axis] = []
        for spec in specs:
            if spec.name in valued:
                count = math.prod(spec.shape)
                self.axes += (Axis(spec.name, index, None, "value") for index in range(count))
                continue
            for index in (index for index, size in enumerate(spec.shape) if size == FREE):
                name = spec.dim_names[index] if spec.dim_names else None
                size = required.get(spec.name, {}).get(index)
                role = "required" if size else _role(spec, index, (name or "").lower())
                self.axes.append(Axis(spec.name, index, name, role, size))
        self.batch = self.of_role("batch")

    def of_role(self, *roles: Role) -> list[int]:
        return [place for place, axis in enumerate(self.axes) if axis.role in roles]

    def batched_inputs(self) -> list[str]:
        """The inputs whose first axis is a free batch."""
        return [axis.input for axis in self.axes if axis.role == "batch" and axis.index == 0]

    def has_leading_batch(self) -> bool:
        """There is a free batch, and it is axis 0 of each input that has it."""
        return bool(self.batch) and all(self.axes[place].index == 0 for place in self.batch)

    def extents(self, sizes: Sizes) -> dict[str, Shape]:
        extents = {
            spec.name: [0] * math.prod(spec.shape) if spec.name in self.valued else list(spec.shape)
            for spec in self.specs
        }
        for axis, size in zip(self.axes, sizes, strict=True):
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
        """Roughly the work of one run, in input elements."""
        counts = {name: abs(math.prod(extent)) for name, extent in self.extents(sizes).items()}
        tokens = (counts[spec.name] * _TOKEN_COST for spec in self.specs if spec.bounds)
        return max(sum(counts.values()), max(tokens, default=0), 1)

    def shrink(self, sizes: Sizes, floor: Sizes, cap: int, only_batch: bool = False) -> Sizes:
        """Halve the batch, then the other axes, until the cost is within `cap` or at `floor`."""
        others = [place for place in range(len(sizes)) if place not in self.batch]
        for places in (self.batch,) if only_batch else (self.batch, others):
            while self.cost(sizes) > cap:
                smaller = list(sizes)
                for place in places:
                    half = sizes[place] // 2
                    if half >= _SHRINK_STEP:
                        half -= half % _SHRINK_STEP  # Networks that pool need round sizes.
                    if half and self.axes[place].role != "required":
                        smaller[place] = min(sizes[place], max(half, floor[place]))
                if tuple(smaller) == sizes:
                    break
                sizes = tuple(smaller)
        return sizes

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


def _role(spec: TensorSpec, index: int, name: str) -> Role:
    if spec.is_shape_tensor:
        return "length"
    if "batch" in name:
        return "batch"
    if re.fullmatch(r"past\w*", name):
        return "past"
    if re.search("seq|length|time", name):
        return "length"
    if index == 0:
        return "batch"
    if len(spec.shape) < 4:
        return "spatial" if name in ("h", "w", "height", "width") else "length"
    return "channel" if "chan" in name or (index == 1 and spec.shape[-1] == FREE) else "spatial"
