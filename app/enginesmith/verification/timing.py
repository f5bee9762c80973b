"""Times an engine's runs, for builds and runners alike."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, Lane, RunError, RunShape
from enginesmith.core.signature import Signature
from enginesmith.core.speed import BatchTiming
from enginesmith.core.tensors import Arrays, Shape
from enginesmith.verification.cases import Case, case_for, taken_rows

TIMED_RUNS = 5

_BATCH_SIZES = [2**power for power in range(7)]
# A quick run is repeated for this long or this often, and a slow one stops after the longer time.
_LEAST_SECONDS, _ENOUGH_RUNS, _MOST_SECONDS = 0.02, 30, 0.5
_LANE_SECONDS = 0.01
_BUILD_SECONDS = 5.0
_LANE_BYTES = 2**30


def warm_and_time(
    lane: Lane, run_shape: RunShape, inputs: Arrays, shares_context: bool = False
) -> float:
    """Returns the seconds of the quickest run, copies included. Others may wait for a busy GPU."""
    pinned, timings = lane.warm(run_shape, inputs, shares_context), list[float]()
    while len(timings) < TIMED_RUNS or sum(timings) < _LANE_SECONDS:
        started = time.perf_counter()
        lane.start(run_shape, [pinned])
        while not lane.done():
            pass
        timings.append(time.perf_counter() - started)
    return min(timings)


def time_engine(
    engine: Engine, signature: Signature, cases: Sequence[Case], times_lanes: bool
) -> list[BatchTiming]:
    """Times an engine in a build, as it will serve.

    The smallest batches come first, while time lasts.
    """
    seconds, deadline = {}, time.monotonic() + _BUILD_SECONDS
    runs = sorted(_runs(signature, cases), key=lambda run: run[0])
    sizes = {}
    for _, run_shape, _ in runs:
        with suppress(RunError):
            sizes[run_shape] = engine.lane_bytes(run_shape)
    warm = [s for s, size in sizes.items() if times_lanes and size and size <= _LANE_BYTES]
    lane = engine.open_lane(warm) if warm else None
    for rows, run_shape, case in runs:
        is_plain = run_shape in sizes and sizes[run_shape] is None and time.monotonic() < deadline
        if not (is_plain or run_shape in warm):
            continue
        inputs = (
            taken_rows(signature.inputs, case.inputs, rows) if signature.batchable else case.inputs
        )
        with suppress(RunError, MemoryError):  # A model may take only some sizes of its profile.
            if lane and run_shape in warm:
                seconds[run_shape] = warm_and_time(lane, run_shape, inputs, engine.shares_contexts)
                lane.forget(run_shape)
            else:
                seconds[run_shape] = _time_runs(engine, run_shape.profile, inputs)
    return as_timings(signature, seconds)


def _runs(signature: Signature, cases: Sequence[Case]) -> Iterator[tuple[int, RunShape, Case]]:
    """Yields each profile's opt sizes by batch size or, where rows cannot be repeated, each
    case."""
    for number, profile in enumerate(signature.profiles):
        own = [case for case in cases if number in case.profiles]
        span = ladder.batch_span(signature, profile) if signature.batchable else None
        if own and span:
            row = ladder.with_rows(signature, ladder.corner(signature, number, "opt").shapes, 1)
            middle = sorted(own, key=lambda case: case.nbytes)[len(own) // 2]
            own = [case_for(signature, own, RunShape(number, row)) or middle]
        for shapes, case in {_shapes(signature, case): case for case in own}.items():
            if span is None:
                yield ladder.rows_of(signature, shapes), RunShape(number, shapes), case
                continue
            sizes = {min(max(size, span[0]), span[1]) for size in _BATCH_SIZES}
            for rows in sizes:
                run_shape = RunShape(number, ladder.with_rows(signature, shapes, rows))
                if case_for(signature, [case], run_shape):  # Or it would be too large.
                    yield rows, run_shape, case


def _shapes(signature: Signature, case: Case) -> tuple[Shape, ...]:
    return tuple(case.inputs[spec.name].shape for spec in signature.inputs)


def _time_runs(engine: Engine, profile: int, inputs: Arrays) -> float:
    """Returns the median time of a run.

    The first run at a shape is slower, so it counts only if there is no time for another.
    """
    timings: list[float] = []
    first = time.perf_counter()
    while (spent := (started := time.perf_counter()) - first) < _MOST_SECONDS or not timings:
        if len(timings) > (TIMED_RUNS if spent > _LEAST_SECONDS else _ENOUGH_RUNS):
            break
        engine.run(inputs, profile)
        timings.append(time.perf_counter() - started)
    return statistics.median(timings[1:] or timings)


def as_timings(signature: Signature, seconds: Mapping[RunShape, float]) -> list[BatchTiming]:
    timings = []
    for run_shape in sorted(seconds, key=lambda one: (one.shapes, one.profile)):
        rows, taken = ladder.rows_of(signature, run_shape.shapes), seconds[run_shape]
        pairs = zip(signature.inputs, run_shape.shapes, strict=True)
        timings.append(
            BatchTiming(
                batch_size=rows,
                profile=signature.profiles[run_shape.profile].name,
                shapes={spec.name: shape for spec, shape in pairs},
                latency_ms=float(f"{taken * 1000:.4g}"),
                rows_per_second=float(f"{rows / taken:.4g}"),
            )
        )
    return sorted(timings, key=lambda timing: timing.batch_size)
