"""Runs an engine on the CPU, one batch at a time, and keeps the runner's loop free meanwhile."""

import time
from collections.abc import Callable
from functools import partial

from enginesmith.backends.interface import Engine, RunShape
from enginesmith.backends.shape_selection import Readiness
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.runner.batching import Batch
from enginesmith.runner.scheduler import Scheduler
from enginesmith.runner.stacking import Outlet
from enginesmith.runner.threads import Interrupter, WorkThread

# A shape that ran this fast runs on the loop's own thread, as the hop would cost it much.
QUICK_SECONDS = 0.002
# Past this, such a run is stopped, and starts again on the engine's thread.
INTERRUPT_SECONDS = 0.05

_SECONDS_TO_STOP = 1.0
_WARY_SECONDS = 30.0
_MOST_QUICK_SHAPES = 4096


class CpuScheduler(Scheduler):
    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        outlet: Outlet,
        note: Callable[[int], None],
        wake: Callable[[], None],
        interrupter: Interrupter,
    ) -> None:
        super().__init__(engine, signature, outlet, note)
        self._thread = WorkThread("runs", wake)
        self._interrupter = interrupter
        self._quick: set[RunShape] = set()
        # Its time has been seen to depend on more than shapes.
        self._wary_until = 0.0
        self._seconds = 0.0

    def advance(self) -> bool:
        if not self._thread.is_free():
            self._stop_if_unwanted(self._running[0], time.monotonic())
            return False
        if (batch := self._take(Readiness.NEW)) is None:
            return False
        self._engine.resume()
        if batch.choice.run_shape not in self._quick:
            self._thread.start(partial(self._timed_run, batch), partial(self._follow, batch))
            return False
        self._interrupter.begin(self._engine.stop)
        self._hand_out(self._conclude(batch, partial(self._timed_run, batch)))
        self._interrupter.end()
        if self._seconds > QUICK_SECONDS:
            self._quick.discard(batch.choice.run_shape)
        if self._seconds > INTERRUPT_SECONDS:
            self._quick.clear()
            self._wary_until = time.monotonic() + _WARY_SECONDS
        return bool(self._batcher)

    def _stop_if_unwanted(self, batch: Batch, now: float) -> None:
        """One request may be what makes a batch endless. The others then run again."""
        abandoned = batch.abandoned(now)
        if all(abandoned) or (any(abandoned) and self._is_overlong(batch, now, _SECONDS_TO_STOP)):
            self._engine.stop()

    def _timed_run(self, batch: Batch) -> Arrays:
        started = time.monotonic()
        try:
            return self._run(self._engine.run, batch)
        finally:
            self._seconds = time.monotonic() - started

    def _follow(self, batch: Batch, get_outputs: Callable[[], Arrays]) -> None:
        self._hand_out(answers := self._conclude(batch, get_outputs))
        if answers and self._seconds <= QUICK_SECONDS and batch.started > self._wary_until:
            if len(self._quick) == _MOST_QUICK_SHAPES:
                self._quick.clear()
            self._quick.add(batch.choice.run_shape)
