"""Times an engine's runs, for builds and runners alike."""

import statistics
import time
from collections.abc import Mapping

from enginesmith.backends import ladder
from enginesmith.backends.interface import Lane, RunShape
from enginesmith.core.signature import Signature
from enginesmith.core.speed import Timing
from enginesmith.core.tensors import Arrays

TIMED_RUNS = 5


def warm_and_time(lane: Lane, run_shape: RunShape, inputs: Arrays) -> float:
    """The seconds that a run takes, copies included."""
    lane.warm(run_shape, inputs)
    timings = []
    for _ in range(TIMED_RUNS):
        lane.start(run_shape, [inputs])
        started = time.perf_counter()
        while not lane.done():
            pass
        timings.append(time.perf_counter() - started)
    return statistics.median(timings)


def as_timings(signature: Signature, seconds: Mapping[RunShape, float]) -> list[Timing]:
    timings = []
    for run_shape in sorted(seconds, key=lambda one: (one.shapes, one.profile)):
        rows, taken = ladder.rows_of(signature, run_shape.shapes), seconds[run_shape]
        pairs = zip(signature.inputs, run_shape.shapes, strict=True)
        timings.append(
            Timing(
                batch_size=rows,
                profile=signature.profiles[run_shape.profile].name,
                shapes={spec.name: shape for spec, shape in pairs},
                latency_ms=float(f"{taken * 1000:.4g}"),
                rows_per_second=float(f"{rows / taken:.4g}"),
            )
        )
    return sorted(timings, key=lambda timing: timing.batch_size)
