"""Fills the lanes of an engine with warm shapes, and times and checks each."""

import logging
from collections.abc import Callable
from pathlib import Path

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, Lane, OutOfMemory, RunError, RunShape
from enginesmith.core.signature import Signature
from enginesmith.core.speed import BatchTiming
from enginesmith.core.tensors import Arrays
from enginesmith.verification.lanes import LaneCheck
from enginesmith.verification.timing import as_timings, warm_and_time

log = logging.getLogger(__name__)

# However little of the GPU a context takes, it takes host memory too.
_LEAST_SHAPE_BYTES = 32 * 2**20
# A run this quick gains nothing from a smaller batch or a second lane, which cost a context each.
QUICK_SECONDS = 200e-6


class WarmLadder:
    """An engine's warm shapes, and the lanes that run them. Some engines can use no lane."""

    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        cap: int,
        reference: Path | None = None,
        measure: Callable[[], int | None] = lambda: None,
    ) -> None:
        """`measure` gives the GPU memory of this process, if that can be known."""
        self._measure = measure
        self._shape_bytes = ladder.ladder_bytes(0, 1)
        self._engine = engine
        self._signature = signature
        self._cap = cap
        self._room = 0
        self.check = LaneCheck(engine, signature, reference)
        self.lanes: list[Lane] = []
        self.seconds: dict[RunShape, float] = {}
        self._wanted = ladder.wanted_shapes(signature)

    def fill(self) -> None:
        """Warms the shapes that fit, on one lane if two do not. Raises LaneMismatch."""
        try:
            self._fill(ladder.LANES)
        except (OutOfMemory, MemoryError) as error:
            log.warning("The engine gets one lane, which is slower under load: %s", error)
        else:
            return
        # Not in the handler, where the error's frames keep a context alive.
        while self.lanes:
            self.lanes.pop().close()
        self.seconds.clear()
        self._fill(1)

    def quick_cover(self, run_shape: RunShape) -> RunShape | None:
        """A warm shape with more rows, whose run is as good as its own."""
        signature, profiles = self._signature, self._signature.profiles
        rows = ladder.rows_of(signature, run_shape.shapes)
        for warm, seconds in list(self.seconds.items()) if signature.batchable else ():
            if (
                seconds < QUICK_SECONDS
                and profiles[warm.profile].name == profiles[run_shape.profile].name
                and (more := ladder.rows_of(signature, warm.shapes)) > rows
                and ladder.with_rows(signature, warm.shapes, rows) == run_shape.shapes
                and more in ladder.batch_sizes(signature, profiles[warm.profile])
            ):
                return warm
        return None

    def has_room_for_more(self) -> bool:
        contexts = (len(self.seconds) + 1) * self._shape_bytes
        return ladder.ladder_bytes(self._room, 0) + contexts <= self._cap

    def warm(self, lane: Lane, run_shape: RunShape, inputs: Arrays) -> float:
        """Warms the shape, and returns the seconds that a run takes, copies included."""
        return warm_and_time(lane, run_shape, inputs)

    def timings(self) -> list[BatchTiming]:
        covers = {shape: cover for shape in self._wanted if (cover := self.quick_cover(shape))}
        padded_up = {shape: self.seconds[cover] for shape, cover in covers.items()}
        return as_timings(self._signature, padded_up | self.seconds)

    def _fill(self, most_lanes: int) -> None:
        run_shapes = ladder.fit_ladder(self._wanted, self._lane_bytes, self._cap)
        if not run_shapes:
            return
        # Leave room for each profile's largest shapes, so that any shape can join later.
        corners = [
            ladder.corner(self._signature, i, "max") for i in range(len(self._signature.profiles))
        ]
        sizes = {run_shape: self._lane_bytes(run_shape) for run_shape in (*run_shapes, *corners)}
        covered = {
            run_shape: size
            for run_shape, size in sizes.items()
            if size is not None
            if run_shape in run_shapes
            or ladder.ladder_bytes(size, len(run_shapes)) <= self._cap // 2
        }
        self._room = max(covered.values())
        self.lanes = [self._engine.open_lane(list(covered))]
        costs: list[int] = []
        for run_shape in run_shapes:
            if self.seconds and not self.has_room_for_more():
                break
            if self.quick_cover(run_shape):
                continue
            try:
                before, lanes = self._measure(), len(self.lanes)
                self._add(run_shape, list(covered), most_lanes)
                if before and (after := self._measure()):
                    costs.append(after - before - (len(self.lanes) - lanes) * self._room)
                    self._shape_bytes = max(sum(costs) // len(costs), _LEAST_SHAPE_BYTES)
            except (OutOfMemory, MemoryError) as error:
                if most_lanes > 1 or not self.seconds:
                    raise
                log.warning("Only %d shapes are warm: %s", len(self.seconds), error)
                break
            except RunError as error:
                # A model may take only some of its profile's shapes, such as even ones.
                log.warning("Shapes %s stay off the ladder: %s", run_shape.shapes, error)
        if costs:
            log.info("Warmed %d shapes, of %d MiB each", len(costs), self._shape_bytes // 2**20)
        # Only now, as the shapes share their buffers and working memory.
        for run_shape in self.seconds:
            self.check.compare(self.lanes, run_shape, self.check.expect(run_shape))
        if len(self.lanes) < ladder.LANES:
            self._engine.drop_plain_contexts()

    def _add(self, run_shape: RunShape, room_for: list[RunShape], most_lanes: int) -> None:
        inputs = self.check.inputs(run_shape)
        seconds = self.warm(self.lanes[0], run_shape, inputs)
        while seconds >= QUICK_SECONDS and len(self.lanes) < most_lanes:
            self.lanes.append(lane := self._engine.open_lane(room_for))
            # Until they are warm on this lane too, which may fail.
            earlier, self.seconds = self.seconds, {}
            for shape, taken in earlier.items():
                lane.warm(shape, self.check.inputs(shape))
                self.seconds[shape] = taken
        for lane in self.lanes[1:]:
            lane.warm(run_shape, inputs)
        self.seconds[run_shape] = seconds

    def _lane_bytes(self, run_shape: RunShape) -> int | None:
        try:
            return self._engine.lane_bytes(run_shape)
        except OutOfMemory:
            raise
        except RunError:
            return None
