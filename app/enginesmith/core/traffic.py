"""A bounded histogram of the shapes that a model is asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from enginesmith.core.tensors import Shape

MAX_SHAPES = 512

# Each input's name and shape.
Shapes = tuple[tuple[str, Shape], ...]


@dataclass(slots=True)
class Seen:
    shapes: Shapes
    requests: int = 0
    # Of those, the ones that no profile took.
    refused: int = 0
    # Of the others, how many shared a run of each size.
    batch_sizes: dict[int, int] = field(default_factory=dict)


def merge(*histograms: Iterable[Seen]) -> list[Seen]:
    """Commonest first. Past the limit, the rarest shapes are dropped."""
    merged: dict[Shapes, Seen] = {}
    for histogram in histograms:
        for seen in histogram:
            total = merged.setdefault(seen.shapes, Seen(seen.shapes))
            total.requests += seen.requests
            total.refused += seen.refused
            for size, count in seen.batch_sizes.items():
                total.batch_sizes[size] = total.batch_sizes.get(size, 0) + count
    return sorted(merged.values(), key=lambda seen: -seen.requests)[:MAX_SHAPES]
