"""Keeps an engine busy: warm shapes on its lanes, and the others on two threads.

One thread takes only shapes that have run before, so that none of them waits for a compile.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, Lane, OutOfMemory, RunError, run_error
from enginesmith.backends.messages import without_noise
from enginesmith.core.signature import Signature
from enginesmith.core.tensor_bytes import to_bytes
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.runner_messages import Failure, Reply, Request
from enginesmith.runner.batching import Batch, Batcher, Job
from enginesmith.runner.promotion import Promotion, ShapeUse
from enginesmith.runner.shape_selection import Readiness, ShapeSelector
from enginesmith.runner.stacking import split, stack
from enginesmith.runner.warmup import WarmLadder

T = TypeVar("T")


class _Thread:
    """Does one piece of work at a time. What follows it runs on the scheduler's own thread."""

    def __init__(self, name: str, wake: Callable[[], None]) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._wake = wake
        self._work: tuple[Future[Any], Callable[[Callable[[], Any]], None]] | None = None
        self.since: float | None = None

    def start(self, work: Callable[[], T], follow: Callable[[Callable[[], T]], None]) -> None:
        """`follow` gets a function that returns the result, or raises what the work did."""
        self.since, future = time.monotonic(), self._executor.submit(work)
        self._work = future, follow
        future.add_done_callback(lambda _: self._wake())

    def is_free(self) -> bool:
        if self._work and self._work[0].done():
            (future, follow), self._work, self.since = self._work, None, None
            follow(future.result)
        return self._work is None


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
        self._selector = ShapeSelector(signature, rounds=engine.is_on_gpu)
        for run_shape, seconds in warm.seconds.items():
            self._selector.record_warm(run_shape, seconds)
        self._batcher = Batcher(
            self._selector,
            signature.batchable,
            lambda job: answer(job, Failure(job.request.id, "deadline")),
        )
        ranges = signature.profiles[0].inputs
        self._value_inputs = [spec.name for spec in signature.inputs if ranges[spec.name].values]
        self._shared_inputs = [
            spec.name
            for spec in signature.inputs
            if signature.batchable and spec.batch_axis is None
        ]
        self._lanes_can_stack = signature.batches_first_axis or not signature.batchable
        self._free_lanes = list(warm.lanes)
        self._running: dict[Lane, Batch] = {}
        self._for_seen, self._for_new = _Thread("seen-shapes", wake), _Thread("new-shapes", wake)
        self._use = ShapeUse(signature, warm)
        self._promotion: Promotion | None = None

    def add(self, request: Request, inputs: Arrays, client: object) -> None:
        values = tuple(tuple(inputs[name].ravel().tolist()) for name in self._value_inputs)
        shared = tuple(to_bytes(inputs[name]) for name in self._shared_inputs)
        key = self._selector.key(request.profile, request.shapes, values)
        rows = ladder.rows_of(self._signature, request.shapes)
        self._batcher.add(Job(request, inputs, key, rows, client, shared))

    def lane_seconds(self, now: float) -> float:
        """How long the oldest batch on a lane has been running."""
        oldest = next(iter(self._running.values()), None)
        return now - oldest.started if oldest else 0.0

    def thread_seconds(self, now: float) -> float:
        return now - min(self._for_seen.since or now, self._for_new.since or now)

    def advance(self) -> bool:
        """True if it must be called again without waiting for a request or a wake-up."""
        if not self._engine.is_on_gpu:
            if batch := self._batcher.take(time.monotonic(), Readiness.NEW):
                self._conclude(batch, partial(self._run, self._engine.run, batch))
            return batch is not None and bool(self._batcher)
        for lane in [lane for lane in self._running if lane.done()]:
            self._conclude(self._running.pop(lane), lane.outputs)
            self._free_lanes.append(lane)
        self._advance_threads()
        while self._free_lanes and (batch := self._batcher.take(time.monotonic(), Readiness.WARM)):
            self._start(batch)
        return bool(self._running)

    def _start(self, batch: Batch) -> None:
        signature, run_shape = self._signature, batch.choice.run_shape
        parts = [job.inputs for job in batch.jobs]
        wanted = {name for job in batch.jobs for name in job.request.outputs}
        try:
            if not self._lanes_can_stack:
                parts = [stack(signature, parts, run_shape.shapes)]
            elif signature.padding:
                filled = ladder.with_rows(signature, run_shape.shapes, batch.rows)
                parts = [stack(signature, parts, filled)]
            self._free_lanes[-1].start(run_shape, parts, wanted)
        except (RunError, MemoryError) as error:
            self._isolate(batch, error)
        else:
            self._running[self._free_lanes.pop()] = batch

    def _run(self, run: Callable[[Arrays, int], Arrays], batch: Batch) -> Arrays:
        run_shape, jobs = batch.choice.run_shape, batch.jobs
        shapes = run_shape.shapes
        if self._signature.padding and not self._engine.is_on_gpu:
            longest = max(ladder.length_of(self._signature, job.request.shapes) for job in jobs)
            shapes = ladder.with_length(self._signature, shapes, longest)
        return run(stack(self._signature, [job.inputs for job in jobs], shapes), run_shape.profile)

    def _advance_threads(self) -> None:
        new_is_free, seen_is_free = self._for_new.is_free(), self._for_seen.is_free()
        if seen_is_free and self._batcher:
            self._start_on(self._for_seen, Readiness.SEEN, self._engine.run)
        if new_is_free and not self._advance_promotion() and self._batcher:
            self._start_on(self._for_new, Readiness.NEW, self._engine.run_new)

    def _start_on(
        self, thread: _Thread, readiness: Readiness, run: Callable[[Arrays, int], Arrays]
    ) -> None:
        if batch := self._batcher.take(time.monotonic(), readiness):
            thread.start(partial(self._run, run, batch), partial(self._conclude, batch))

    def _advance_promotion(self) -> bool:
        """True if its next step has started. Once compiled, it borrows each lane in turn."""
        promotion = self._promotion
        if promotion is None:
            return False
        lane = None
        if promotion.expected:
            if (lane := promotion.lanes_left[-1]) not in self._free_lanes:
                return False
            self._free_lanes.remove(lane)
        self._for_new.start(promotion.step, partial(self._follow_promotion, promotion, lane))
        return True

    def _follow_promotion(
        self, promotion: Promotion, lane: Lane | None, get_result: Callable[[], None]
    ) -> None:
        get_result()
        self._free_lanes += [lane] if lane else []
        if lane is None and promotion.is_sound:
            for run_shape in filter(None, (promotion.run_shape, promotion.evicted)):
                self._selector.record_seen(run_shape)
        if promotion.lanes_left:
            return
        self._promotion = None
        if not promotion.is_sound:
            self._use.give_up(promotion.run_shape)
        elif lane:
            self._selector.record_warm(promotion.run_shape, self._warm.seconds[promotion.run_shape])

    def _conclude(self, batch: Batch, get_outputs: Callable[[], Arrays]) -> None:
        try:
            answers = split(self._signature, batch, get_outputs())
        except (RunError, MemoryError) as error:
            self._isolate(batch, error)
            return
        if self._engine.is_on_gpu:
            self._note_use(batch)
        for job, answer in zip(batch.jobs, answers, strict=True):
            self._answer(job, answer)

    def _note_use(self, batch: Batch) -> None:
        ran, first = batch.choice.run_shape, batch.jobs[0]
        if batch.choice.readiness == Readiness.NEW and ran not in self._warm.seconds:
            self._selector.record_seen(ran)
        wanted = self._selector.best_fit(first.key, batch.waiting_rows) or ran
        self._use.count(ran, wanted)
        if self._promotion is None:
            is_new = self._selector.readiness(wanted) == Readiness.NEW
            self._promotion = self._use.promotion(wanted, first.inputs, is_new)

    def _isolate(self, batch: Batch, error: Exception) -> None:
        """Each request of a failed batch runs again alone, so only the one at fault fails."""
        if len(batch.jobs) > 1:
            for job in batch.jobs:
                job.alone = True
                self._batcher.add(job)
            return
        error = error if isinstance(error, RunError) else run_error(error)
        job, reason = batch.jobs[0], without_noise(str(error))
        is_memory = isinstance(error, OutOfMemory)
        self._answer(job, Failure(job.request.id, "memory" if is_memory else "inputs", reason))
