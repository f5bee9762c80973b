"""Keeps an engine busy: warm batches on its lanes, all others on a thread of their own."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, Lane, RunError, RunShape
from enginesmith.backends.messages import without_noise
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.runner_messages import Failure, Reply, Request
from enginesmith.runner.batching import Batch, Batcher, Job
from enginesmith.runner.shape_selection import ShapeSelector
from enginesmith.runner.stacking import split, stack
from enginesmith.runner.warmup import WarmLadder

# A shape off the ladder joins it after this many runs, while there is room.
RUNS_BEFORE_WARMING = 3

_COUNTED_SHAPES = 4096


@dataclass
class _Promotion:
    """A shape on its way to the ladder. It borrows one lane at a time."""

    run_shape: RunShape
    lanes_left: list[Lane]
    borrowed: Lane | None = None


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        warm: WarmLadder,
        answer: Callable[[Job, Reply | Failure], None],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called from another thread when `advance` has something new to do."""
        self._engine = engine
        self._signature = signature
        self._warm = warm
        self._answer = answer
        self._wake = wake
        self._selector = ShapeSelector(signature, rounds=bool(warm.lanes))
        for run_shape, seconds in warm.seconds.items():
            self._selector.record_warm(run_shape, seconds)
        self._batcher = Batcher(
            self._selector,
            signature.batchable,
            lambda job: answer(job, Failure(job.request.id, None)),
        )
        ranges = signature.profiles[0].inputs
        self._value_inputs = [spec.name for spec in signature.inputs if ranges[spec.name].values]
        self._free_lanes = list(warm.lanes)
        self._running: dict[Lane, Batch] = {}
        self._side = ThreadPoolExecutor(1, "off-ladder")
        self._side_since: float | None = None
        self._side_batch: tuple[Batch, Future[Arrays]] | None = None
        self._side_warming: Future[float] | None = None
        self._promotion: _Promotion | None = None
        self._cold_runs: Counter[RunShape] = Counter()

    def add(self, request: Request, inputs: Arrays, client: object) -> None:
        values = tuple(tuple(inputs[name].ravel().tolist()) for name in self._value_inputs)
        key = self._selector.key(request.profile, request.shapes, values)
        rows = request.shapes[0][0] if request.shapes and request.shapes[0] else 1
        self._batcher.add(Job(request, inputs, key, rows, client))

    def lane_seconds(self, now: float) -> float:
        """How long the oldest batch on a lane has been running."""
        oldest = next(iter(self._running.values()), None)
        return now - oldest.started if oldest else 0.0

    def side_seconds(self, now: float) -> float:
        return now - self._side_since if self._side_since else 0.0

    def advance(self) -> bool:
        """True if it must be called again without waiting for a request or a wake-up."""
        if not self._warm.lanes:
            if batch := self._batcher.take(time.monotonic(), warm=False):
                self._conclude(batch, partial(self._run, batch))
            return batch is not None and bool(self._batcher)
        for lane in [lane for lane in self._running if lane.done()]:
            self._conclude(self._running.pop(lane), lane.outputs)
            self._free_lanes.append(lane)
        self._advance_side()
        while self._free_lanes and (batch := self._batcher.take(time.monotonic(), warm=True)):
            self._start(batch)
        return bool(self._running)

    def _start(self, batch: Batch) -> None:
        run_shape, parts = batch.choice.run_shape, [job.inputs for job in batch.jobs]
        if self._signature.padding:
            parts = [stack(self._signature, parts, ladder.with_rows(run_shape.shapes, batch.rows))]
        wanted = {name for job in batch.jobs for name in job.request.outputs}
        try:
            self._free_lanes[-1].start(run_shape, parts, wanted)
        except RunError as error:
            self._isolate(batch, str(error))
        else:
            self._running[self._free_lanes.pop()] = batch

    def _run(self, batch: Batch) -> Arrays:
        run_shape, jobs = batch.choice.run_shape, batch.jobs
        shapes = run_shape.shapes
        if self._signature.padding and not self._warm.lanes:
            longest = max(ladder.length_of(self._signature, job.request.shapes) for job in jobs)
            shapes = ladder.with_length(self._signature, shapes, longest)
        inputs = stack(self._signature, [job.inputs for job in jobs], shapes)
        return self._engine.run(inputs, run_shape.profile)

    def _advance_side(self) -> None:
        if self._side_batch and self._side_batch[1].done():
            (batch, running), self._side_batch, self._side_since = self._side_batch, None, None
            if self._conclude(batch, running.result):
                self._count_cold_run(batch.choice.run_shape)
        if self._promotion and self._side_warming and self._side_warming.done():
            warming, self._side_warming, self._side_since = self._side_warming, None, None
            self._end_warming(self._promotion, warming)
        if self._side_since is not None:
            return
        started: Future[Arrays] | Future[float]
        promotion = self._promotion
        if promotion and promotion.lanes_left[-1] in self._free_lanes:
            lane = promotion.borrowed = promotion.lanes_left.pop()
            self._free_lanes.remove(lane)
            started = self._side_warming = self._side.submit(
                self._warm.warm, lane, promotion.run_shape
            )
        elif self._batcher and (cold := self._batcher.take(time.monotonic(), warm=False)):
            started = self._side.submit(self._run, cold)
            self._side_batch = (cold, started)
        else:
            return
        self._side_since = time.monotonic()
        started.add_done_callback(lambda _: self._wake())

    def _count_cold_run(self, run_shape: RunShape) -> None:
        if len(self._cold_runs) >= _COUNTED_SHAPES:
            self._cold_runs.clear()
        self._cold_runs[run_shape] += 1
        is_due = (
            self._cold_runs[run_shape] >= RUNS_BEFORE_WARMING
            and run_shape not in self._warm.seconds
        )
        if is_due and self._promotion is None and self._warm.has_room_for_more():
            self._promotion = _Promotion(run_shape, list(self._warm.lanes))

    def _end_warming(self, promotion: _Promotion, warming: Future[float]) -> None:
        assert promotion.borrowed is not None
        self._free_lanes.append(promotion.borrowed)
        try:
            seconds = warming.result()
        except (RunError, MemoryError):
            self._cold_runs[promotion.run_shape] = -(2**62)  # It stays where it works.
            self._promotion = None
            return
        if not promotion.lanes_left:
            self._warm.seconds[promotion.run_shape] = seconds
            self._selector.record_warm(promotion.run_shape, seconds)
            self._promotion = None

    def _conclude(self, batch: Batch, get_outputs: Callable[[], Arrays]) -> bool:
        try:
            outputs = get_outputs()
        except (RunError, MemoryError) as error:
            self._isolate(batch, str(error) or "there is not enough memory")
            return False
        for job, answer in zip(batch.jobs, split(self._signature, batch, outputs), strict=True):
            self._answer(job, answer)
        return True

    def _isolate(self, batch: Batch, reason: str) -> None:
        """Each request of a failed batch runs again alone, so only the one at fault fails."""
        if len(batch.jobs) == 1:
            self._answer(batch.jobs[0], Failure(batch.jobs[0].request.id, without_noise(reason)))
            return
        for job in batch.jobs:
            job.alone = True
            self._batcher.add(job)
