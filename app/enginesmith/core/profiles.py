"""Optimization profiles: the shapes that an engine accepts."""

from collections.abc import Mapping
from dataclasses import dataclass

from enginesmith.core.shapes import FREE, Shape

DEFAULT_PROFILE = "default"
# Starts the name of a profile that traffic suggested, and that a build may therefore change.
SUGGESTED_PREFIX = "tuned-"


@dataclass(frozen=True)
class Range:
    """The shapes of one input or, with `values`, the contents of a shape tensor.

    A `max` of -1 leaves that axis unbounded, which only ONNX Runtime allows.
    """

    min: Shape
    opt: Shape
    max: Shape
    values: bool = False

    def holds(self, extent: Shape) -> bool:
        return len(extent) == len(self.min) and all(
            low <= size and (size <= high or (high == FREE and not self.values))
            for low, size, high in zip(self.min, extent, self.max, strict=True)
        )

    def __str__(self) -> str:
        return f"{'values ' if self.values else ''}{list(self.min)} to {list(self.max)}"


@dataclass(frozen=True)
class Profile:
    """A range for every input of an engine, fixed ones included."""

    name: str
    inputs: dict[str, Range]
    # Added by the service for speed. It lies within its parent and carries that one's name.
    added: bool = False

    def holds(self, extents: Mapping[str, Shape]) -> bool:
        """Tells whether the profile takes these inputs.

        `extents` gives each input's shape or, for a range of values, its flat contents.
        """
        return all(bounds.holds(extents[name]) for name, bounds in self.inputs.items())
