"""How fast an engine runs, with no HTTP and no queue in front of it."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

from enginesmith.core.tensors import Shape

Precision = Literal["model", "fp16", "int8"]


@dataclass(frozen=True)
class BatchTiming:
    """One run at one set of shapes, copies included."""

    batch_size: int
    profile: str
    shapes: dict[str, Shape]
    latency_ms: float
    rows_per_second: float


@dataclass(frozen=True)
class Speed:
    # The smallest batch first.
    timings: list[BatchTiming] = field(default_factory=list)
    # What the engine held on its device when it was first loaded.
    memory_bytes: int | None = None


@dataclass(frozen=True)
class PrecisionCandidate:
    """One row of the table that precision=auto chooses from."""

    precision: Precision
    chosen: bool = False
    # Why it could not be chosen.
    reason: str | None = None
    # Over the model's own precision.
    speedup: float | None = None
    max_abs_error: float | None = None
    engine_bytes: int | None = None
    timings: list[BatchTiming] = field(default_factory=list)


def speedup(timings: list[BatchTiming], baseline: list[BatchTiming]) -> float | None:
    """The geometric mean over the shapes that both were timed at. Above 1 is faster."""
    ours, theirs = _best_latencies(timings), _best_latencies(baseline)
    ratios = [theirs[shapes] / ours[shapes] for shapes in ours.keys() & theirs.keys()]
    return round(statistics.geometric_mean(ratios), 3) if ratios else None


def _best_latencies(timings: list[BatchTiming]) -> dict[tuple[tuple[str, Shape], ...], float]:
    """Several profiles may take a shape, and requests go to the fastest."""
    slowest_first = sorted(timings, key=lambda timing: -timing.latency_ms)
    return {tuple(sorted(one.shapes.items())): one.latency_ms for one in slowest_first}
