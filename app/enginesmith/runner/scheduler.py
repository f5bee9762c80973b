"""What every engine's scheduler does: it queues requests, answers them, and gives up runs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from functools import lru_cache, partial

import numpy as np

from enginesmith.backends import ladder
from enginesmith.backends.interface import (
    Engine,
    OutOfMemory,
    RunError,
    RunShape,
    Stopped,
    run_error,
)
from enginesmith.backends.messages import without_noise
from enginesmith.backends.shape_selection import Readiness, ShapeSelector
from enginesmith.backends.stacking import stack
from enginesmith.core.signature import Signature
from enginesmith.core.tensor_bytes import to_bytes
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.journal import IDLE, SEVERAL
from enginesmith.ipc.runner_messages import Failure, Reply, Request
from enginesmith.runner.batching import Batch, Batcher, Job
from enginesmith.runner.stacking import Copy, Outlet, Splitter

Answers = list[tuple[Job, Reply | Failure]]

# Times the longest run that the engine has finished.
_OVERLONG_FACTOR = 4
_SECONDS_TO_EXIT = 10.0
_CACHED_SHAPES = 4096


class Scheduler(ABC):
    def __init__(
        self, engine: Engine, signature: Signature, outlet: Outlet, note: Callable[[int], None]
    ) -> None:
        """Starts with empty queues. `note` writes the engine's entry in the journal."""
        self._engine = engine
        self._signature = signature
        self._splitter = Splitter(signature, outlet)
        self._note = note
        self._selector = ShapeSelector(signature, rounds=engine.is_on_gpu)
        self._batcher = Batcher(self._selector, signature.batchable)
        self._rows_of = lru_cache(_CACHED_SHAPES)(partial(ladder.rows_of, signature))
        self._shared_inputs = [
            spec.name
            for spec in signature.inputs
            if signature.batchable and spec.batch_axis is None
        ]
        # The oldest first.
        self._running: list[Batch] = []
        self._longest_seconds = 0.0

    def add(
        self, request: Request, inputs: Arrays, answer: Callable[[Reply | Failure], None]
    ) -> None:
        """Queues a request. To cancel it, move its deadline to the past."""
        shared: tuple[bytes, ...] = ()
        for name in self._shared_inputs:
            shared += (to_bytes(inputs[name]),)
        key = self._selector.key(request.profile, request.shapes, self._selector.values(inputs))
        self._batcher.add(Job(request, inputs, key, self._rows_of(request.shapes), answer, shared))

    @abstractmethod
    def advance(self) -> bool:
        """Moves the work on, and returns True if it must be called again without waiting for a
        request or a wake-up."""

    def is_idle(self) -> bool:
        return not (self._running or self._batcher)

    def busy_seconds(self, now: float) -> float:
        """Returns how long its oldest work has lasted."""
        return now - self._running[0].started if self._running else 0.0

    def lane_seconds(self, now: float) -> float:
        """Returns how long the oldest batch on a GPU's lane has been running."""
        return 0.0

    def finish_copies(self) -> None:  # noqa: B027
        """Returns once nothing more is being written to the shared memory of past requests."""

    def is_stuck(self, now: float) -> bool:
        """Tells whether requests wait behind a run that nobody wants, and that does not stop."""
        return bool(self._batcher) and any(
            self._is_overlong(batch, now, _SECONDS_TO_EXIT) and all(batch.abandoned(now))
            for batch in self._running
            if batch.choice.readiness > Readiness.NEW or not self._engine.is_on_gpu  # It compiles.
        )

    def _is_overlong(self, batch: Batch, now: float, seconds: float) -> bool:
        return now - batch.started > max(seconds, _OVERLONG_FACTOR * self._longest_seconds)

    def _take(self, readiness: Readiness, among: Container[RunShape] | None = None) -> Batch | None:
        """Takes the next batch, which counts as running until `_conclude`."""
        if batch := self._batcher.take(time.monotonic(), readiness, among):
            self._running.append(batch)
            self._note_running()
        return batch

    def _note_running(self) -> None:
        running = self._running
        is_single = len(running) == 1 and len(running[0].jobs) == 1
        self._note(running[0].jobs[0].request.id if is_single else SEVERAL if running else IDLE)

    def _run(self, run: Callable[[Arrays, int], Arrays], batch: Batch) -> Arrays:
        run_shape, jobs = batch.choice.run_shape, batch.jobs
        shapes = run_shape.shapes
        if self._signature.padding and not self._engine.is_on_gpu:
            longest = max(ladder.length_of(self._signature, job.request.shapes) for job in jobs)
            shapes = ladder.with_length(self._signature, shapes, longest)
        return run(stack(self._signature, [job.inputs for job in jobs], shapes), run_shape.profile)

    def _conclude(
        self, batch: Batch, get_outputs: Callable[[], Arrays], copy: Copy = np.copyto
    ) -> Answers:
        """Ends a batch, and returns the answers to hand out. A batch that has failed has none."""
        try:
            answers = self._splitter.split(batch, get_outputs(), copy)
        except (RunError, MemoryError) as error:
            self._fail(batch, error)
            return []
        self._end(batch)
        self._longest_seconds = max(self._longest_seconds, time.monotonic() - batch.started)
        return list(zip(batch.jobs, answers, strict=True))

    def _hand_out(self, answers: Answers) -> None:
        for job, answer in answers:
            job.answer(answer)

    def _fail(self, batch: Batch, error: Exception) -> None:
        """Runs each request of a failed batch again alone, so that only the one at fault fails."""
        self._end(batch)
        if len(batch.jobs) > 1 or isinstance(error, Stopped):
            for job in batch.jobs:
                job.request.alone = True
                self._batcher.add(job)
            return
        error = error if isinstance(error, RunError) else run_error(error)
        job, reason = batch.jobs[0], without_noise(str(error))
        is_memory = isinstance(error, OutOfMemory)
        job.answer(Failure(job.request.id, "memory" if is_memory else "inputs", reason))

    def _end(self, batch: Batch) -> None:
        self._running.remove(batch)
        self._note_running()
