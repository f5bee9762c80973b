"""Keeps an engine on a GPU busy: warm shapes on its lanes, and the others on two threads.

One thread takes only shapes that have run before, so that none of them waits for a compile.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, Lane, RunError
from enginesmith.backends.shape_selection import Readiness
from enginesmith.backends.stacking import stack
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.journal import SEVERAL
from enginesmith.runner.batching import Batch
from enginesmith.runner.scheduler import Answers, Scheduler
from enginesmith.runner.shape_use import ShapeUse, WarmingShape
from enginesmith.runner.stacking import Outlet
from enginesmith.runner.threads import WorkThread
from enginesmith.runner.warmup import WarmLadder

# Beside a batch, one that takes less than this part of its time is small.
_SMALL_SHARE = 0.9
# A small one gathers rows for this part of that time. The rest is for its own copies and launch.
_GATHERING_SHARE = 0.75


class GpuScheduler(Scheduler):
    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        outlet: Outlet,
        note: Callable[[int], None],
        wake: Callable[[], None],
        warm: WarmLadder,
    ) -> None:
        """Schedules an engine's batches on its lanes.

        `wake` is called from another thread when `advance` has something new to do.
        """
        super().__init__(engine, signature, outlet, note)
        self._warm = warm
        for run_shape, seconds in warm.seconds.items():
            self._selector.record_warm(run_shape, seconds)
        self._lanes_can_stack = signature.batches_first_axis or not signature.batchable
        self._free_lanes = list(warm.lanes)
        self._on_lanes: dict[Lane, Batch] = {}
        # Batches whose lanes have been started again, with copies of their outputs.
        self._ended: list[tuple[Batch, Arrays]] = []
        # Answers wait here until their lane has written their outputs to shared memory.
        self._copying: dict[Lane, tuple[Batch, Answers]] = {}
        self._for_seen = WorkThread("seen-shapes", wake)
        self._for_new = WorkThread("new-shapes", wake)
        self._use = ShapeUse(signature, warm)
        self._warming: WarmingShape | None = None

    def advance(self) -> bool:
        """Starts batches, or answers those that ended in the last call.

        Doing both at once would keep the runner's other engines waiting twice as long.
        """
        if self._ended:
            while self._ended:
                ended, outputs = self._ended.pop(0)
                self._follow(ended, outputs.copy)
            return True
        for lane in list(self._on_lanes):
            if lane.done():
                self._collect(lane, self._on_lanes.pop(lane))
        for lane in [lane for lane in self._copying if lane.done()] if self._copying else ():
            self._hand_out(self._copying.pop(lane)[1])
            self._note_running()
            self._free_lanes.append(lane)
        if self._batcher or self._warming or self._for_seen.since or self._for_new.since:
            self._start_batches()
        return bool(self._on_lanes or self._copying or self._ended)

    def is_idle(self) -> bool:
        return super().is_idle() and self._warming is None and not self._copying

    def finish_copies(self) -> None:
        while not all(lane.done() for lane in self._copying):
            pass

    def busy_seconds(self, now: float) -> float:
        starts = [batch.started for batch, _ in self._copying.values()]
        return max(super().busy_seconds(now), now - min([self._for_new.since or now, *starts]))

    def lane_seconds(self, now: float) -> float:
        oldest = next(iter(self._on_lanes.values()), None)
        return now - oldest.started if oldest else 0.0

    def _note_running(self) -> None:
        if self._warming or self._copying:  # Both work for earlier requests.
            self._note(SEVERAL)
        else:
            super()._note_running()

    def _collect(self, lane: Lane, batch: Batch) -> None:
        """Takes the outputs of a batch that has ended, and frees its lane as early as it can."""
        if lane.copies_on_device(len(batch.jobs)):
            answers = self._conclude(batch, lane.outputs, lane.copy)
            self._copying[lane] = batch, answers
            self._note_running()
            if answers:
                self._learn_from(batch)
            else:  # Before its failure is sent, which frees the memory.
                self.finish_copies()
            return
        self._free_lanes.append(lane)
        if self._batcher:
            # Cutting a batch into answers takes long enough for the GPU to run dry.
            with suppress(MemoryError):
                copies = {name: output.copy() for name, output in lane.outputs().items()}
                self._ended.append((batch, copies))
                return
        self._follow(batch, lane.outputs)

    def _start(self, lane: Lane, batch: Batch) -> None:
        signature, run_shape = self._signature, batch.choice.run_shape
        parts = [job.inputs for job in batch.jobs]
        wanted = {name for job in batch.jobs for name in job.request.outputs}
        try:
            if not self._lanes_can_stack:
                parts = [stack(signature, parts, run_shape.shapes)]
            elif signature.padding:
                filled = ladder.with_rows(signature, run_shape.shapes, batch.rows)
                parts = [stack(signature, parts, filled)]
            # So a model with little traffic does not wait behind one that fills the GPU.
            is_urgent = len(self._running) == 1 and not self._batcher
            lane.start(run_shape, parts, wanted, is_urgent)
        except (RunError, MemoryError) as error:
            self._fail(batch, error)
        else:
            self._free_lanes.remove(lane)
            self._on_lanes[lane] = batch

    def _start_batches(self) -> None:
        seen_is_free = self._for_seen.is_free()
        # A warming shape goes first, or it might never get a lane.
        new_is_free = self._for_new.is_free() and not self._advance_warming()
        self._start_lanes()
        if self._batcher:
            if seen_is_free:
                self._start_on(self._for_seen, Readiness.SEEN, self._warm.check.plain.run)
            if new_is_free:
                self._start_on(self._for_new, Readiness.NEW, self._warm.check.plain.run_new)
            if seen_is_free or new_is_free:
                self._start_lanes()  # For requests that were queued behind those.

    def _start_lanes(self) -> None:
        # The first lane goes first, as only it has the largest shapes.
        for lane in self._warm.lanes:
            while lane in self._free_lanes and self._batcher and not self._is_gathering():
                if not (batch := self._take(Readiness.WARM, lane.run_shapes)):
                    break
                self._start(lane, batch)

    def _is_gathering(self) -> bool:
        """Tells whether the next batch should grow while a larger one keeps the GPU busy.

        Their kernels would take turns, so the small one would end hardly any sooner, and would keep
        its lane from the requests that come next. Batches would then be huge and tiny in turn.
        """
        if len(self._on_lanes) != 1:
            return False
        (running,) = self._on_lanes.values()
        seconds = self._warm.seconds.get(running.choice.run_shape, 0.0)
        if time.monotonic() - running.started >= _GATHERING_SHARE * seconds:
            return False
        rows = self._batcher.rows_behind(running)
        choice = self._selector.choose(running.jobs[0].key, rows) if rows else None
        waiting = self._warm.seconds.get(choice.run_shape, math.inf) if choice else math.inf
        return waiting < _SMALL_SHARE * seconds

    def _start_on(
        self, thread: WorkThread, readiness: Readiness, run: Callable[[Arrays, int], Arrays]
    ) -> None:
        if batch := self._take(readiness):
            thread.start(partial(self._run, run, batch), partial(self._follow, batch))

    def _advance_warming(self) -> bool:
        """Starts the warming shape's next step if its lane is free, and says whether it did."""
        warming = self._warming
        if warming is None:
            return False
        lane = None
        if warming.expected:
            if (lane := warming.lanes_left[-1]) not in self._free_lanes:
                return False
            self._free_lanes.remove(lane)
        self._note_running()
        self._for_new.start(warming.step, partial(self._follow_warming, warming, lane))
        return True

    def _follow_warming(
        self, warming: WarmingShape, lane: Lane | None, get_result: Callable[[], None]
    ) -> None:
        get_result()
        self._free_lanes += [lane] if lane else []
        if lane is None and warming.is_sound:
            for run_shape in filter(None, (warming.run_shape, warming.evicted)):
                self._selector.record_seen(run_shape)
        if warming.lanes_left:
            return
        self._warming = None
        self._note_running()
        if not warming.is_sound:
            self._use.record_failure(warming)
        elif lane:
            self._selector.record_warm(warming.run_shape, self._warm.seconds[warming.run_shape])

    def _follow(self, batch: Batch, get_outputs: Callable[[], Arrays]) -> None:
        if answers := self._conclude(batch, get_outputs):
            self._learn_from(batch)
            self._hand_out(answers)

    def _learn_from(self, batch: Batch) -> None:
        """Counts the batch's shape. Its answers must not be sent yet, as that frees its inputs."""
        ran, first = batch.choice.run_shape, batch.jobs[0]
        if batch.choice.readiness == Readiness.NEW and ran not in self._warm.seconds:
            self._selector.record_seen(ran)
        wanted = self._selector.best_fit(first.key, batch.waiting_rows) or ran
        self._use.count(ran, wanted)
        if self._warming is None and wanted not in self._warm.seconds:
            is_new = self._selector.readiness(wanted) == Readiness.NEW
            self._warming = self._use.begin_warming(wanted, first.inputs, is_new)
