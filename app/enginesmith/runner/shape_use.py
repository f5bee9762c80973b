"""Keeps the shapes that are used most on the ladder."""

import logging
from collections import Counter
from dataclasses import dataclass

from enginesmith.backends.interface import Lane, NoRoom, OutOfMemory, RunError, RunShape
from enginesmith.backends.stacking import stack
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.runner.warmup import WarmLadder
from enginesmith.verification.lanes import Expected, LaneMismatch

log = logging.getLogger(__name__)

RUNS_BEFORE_WARMING = 3
# Counts halve after this many runs, so that they follow the traffic.
HALF_LIFE = 2048


@dataclass
class WarmingShape:
    """A shape that is becoming warm: by a plain run, which compiles, then on each lane in turn."""

    warm: WarmLadder
    run_shape: RunShape
    inputs: Arrays
    lanes_left: list[Lane]
    evicted: RunShape | None = None
    expected: Expected | None = None
    is_sound: bool = True
    lacked_memory: bool = False

    def step(self) -> None:
        """Takes the next step, and blocks. All but the first need the last of `lanes_left` idle."""
        try:
            if self.expected is None:
                self.expected = self.warm.check.expect(self.run_shape, self.inputs)
                return
            lane = self.lanes_left.pop()
            if self.evicted:
                self.warm.seconds.pop(self.evicted, None)
                lane.forget(self.evicted)
            if self.is_sound:
                seconds = self.warm.warm(lane, self.run_shape, self.inputs)
                self.warm.check.compare([lane], self.run_shape, self.expected)
                if not self.lanes_left:
                    self.warm.seconds[self.run_shape] = seconds
        except (RunError, LaneMismatch, MemoryError) as error:
            if isinstance(error, NoRoom) and self.lanes_left:
                return  # The first lane, which comes last, has the most room.
            log.warning("Shapes %s stay off the ladder: %s", self.run_shape.shapes, error)
            self.is_sound = False
            self.lacked_memory = isinstance(error, OutOfMemory | MemoryError)
            if self.expected is None:
                self.lanes_left.clear()


class ShapeUse:
    def __init__(self, signature: Signature, warm: WarmLadder) -> None:
        self._signature = signature
        self._warm = warm
        self._counts: Counter[RunShape] = Counter()
        self._runs = 0
        self._given_up: set[RunShape] = set()
        # Those that lacked memory, which may be free by the time that the counts halve.
        self._put_off: set[RunShape] = set()

    def count(self, ran: RunShape, wanted: RunShape) -> None:
        """Counts a run, and the shape `wanted`, which would have suited its batch best."""
        self._counts[ran] += 1
        self._counts[wanted] += wanted != ran
        self._runs += 1
        if self._runs % HALF_LIFE == 0:
            self._counts = Counter({shape: n // 2 for shape, n in self._counts.items() if n > 1})
            self._given_up &= self._counts.keys()
            self._put_off.clear()

    def record_failure(self, warming: WarmingShape) -> None:
        (self._put_off if warming.lacked_memory else self._given_up).add(warming.run_shape)

    def begin_warming(
        self, run_shape: RunShape, inputs: Arrays, is_new: bool
    ) -> WarmingShape | None:
        """Returns the steps that make the shape warm, if it has earned that.

        On a full ladder it takes the place of the shape used least, if it is used far more.
        One that `is_new` is at least compiled, so that batches can grow to it.
        """
        warm, uses = self._warm, self._counts[run_shape]
        if run_shape in warm.seconds or run_shape in self._given_up or run_shape in self._put_off:
            return None
        if warm.tiny_cover(run_shape):
            self._given_up.add(run_shape)
            return None
        lanes, evicted = list(warm.lanes) if uses >= RUNS_BEFORE_WARMING else [], None
        if lanes and not warm.has_room_for_more():
            evicted = min(warm.evictable(), key=self._counts.__getitem__, default=None)
            if evicted is None or uses < 2 * self._counts[evicted] + RUNS_BEFORE_WARMING:
                lanes, evicted = [], None
        if not (lanes or is_new):
            return None
        stacked = stack(self._signature, [inputs], run_shape.shapes)
        # The request's own memory is used again once it is answered.
        copies = {name: array.copy() for name, array in stacked.items()}
        return WarmingShape(warm, run_shape, copies, lanes, evicted)
