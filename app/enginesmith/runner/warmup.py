"""Fills the lanes of an engine with warm shapes, and times and checks each."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from enginesmith.backends import ladder
from enginesmith.backends.interface import (
    CONTEXT_BYTES,
    Engine,
    Lane,
    Occupancy,
    OutOfMemory,
    RunError,
    RunShape,
)
from enginesmith.core.signature import Signature
from enginesmith.core.speed import BatchTiming
from enginesmith.core.tensors import Arrays
from enginesmith.verification.lanes import Expected, LaneCheck, LaneMismatch
from enginesmith.verification.timing import as_timings, warm_and_time

log = logging.getLogger(__name__)

# However little of the GPU a context takes, it takes host memory too.
_LEAST_SHAPE_BYTES = 32 * 2**20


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
        """Plans an engine's warm shapes.

        `measure` gives the GPU memory of this process, if that can be known.
        """
        self._measure = measure
        # What a shape with contexts of its own takes, on all lanes.
        self._shape_bytes = ladder.LANES * CONTEXT_BYTES
        self._engine = engine
        self._signature = signature
        self._cap = cap
        self._room = 0
        self.check = LaneCheck(engine, signature, reference)
        self.lanes: list[Lane] = []
        self.seconds: dict[RunShape, float] = {}
        self._wanted = ladder.wanted_shapes(signature)
        self._tiny: set[RunShape] = set()
        # The shapes that share a context for each lane and profile. One that joins later gets
        # its own, as a change to a shared context would void the checks of the others.
        self._sharing: set[RunShape] = set()

    def fill(self) -> None:
        """Warms the shapes that fit, on one lane if two do not. Raises LaneMismatch."""
        most_lanes, shares_contexts = ladder.LANES, self._engine.shares_contexts
        while True:
            try:
                return self._fill(most_lanes, shares_contexts)
            except (OutOfMemory, MemoryError) as error:
                if most_lanes == 1:
                    raise
                log.warning("The engine gets one lane, which is slower under load: %s", error)
                most_lanes = 1
            except LaneMismatch as error:
                if not shares_contexts:
                    raise
                log.warning("Each shape gets a context of its own, which takes memory: %s", error)
                shares_contexts = False
            # Not in a handler, where the error's frames keep a context alive.
            while self.lanes:
                self.lanes.pop().close()
            self.seconds.clear()
            self._sharing.clear()

    def tiny_cover(self, run_shape: RunShape) -> RunShape | None:
        """Returns a warm shape with more rows, whose run is as quick as that of `run_shape`."""
        return self._tiny_cover(run_shape, list(self.seconds))

    def has_room_for_more(self) -> bool:
        """Tells whether one more shape with contexts of its own fits under the cap."""
        held = ladder.ladder_bytes(self._room, self._sharing, shares_contexts=True)
        return held + (len(self.evictable()) + 1) * self._shape_bytes <= self._cap

    def evictable(self) -> list[RunShape]:
        """Returns the warm shapes that would free their contexts if they left."""
        return [run_shape for run_shape in list(self.seconds) if run_shape not in self._sharing]

    def warm(
        self, lane: Lane, run_shape: RunShape, inputs: Arrays, shares_context: bool = False
    ) -> float:
        """Warms the shape, and returns the seconds that a run takes, copies included."""
        return warm_and_time(lane, run_shape, inputs, shares_context)

    def timings(self) -> list[BatchTiming]:
        covers = {shape: cover for shape in self._wanted if (cover := self.tiny_cover(shape))}
        padded_up = {shape: self.seconds[cover] for shape, cover in covers.items()}
        return as_timings(self._signature, padded_up | self.seconds)

    def _fill(self, most_lanes: int, shares_contexts: bool) -> None:
        run_shapes = ladder.fit_ladder(self._wanted, self._lane_bytes, self._cap, shares_contexts)
        if not run_shapes:
            return
        sizes = self._sizes_to_hold(run_shapes, shares_contexts)
        self._room = max(sizes.values())
        occupancies = {run_shape: self._engine.occupancy(run_shape) for run_shape in sizes}
        self._tiny = {shape for shape in run_shapes if occupancies[shape] == Occupancy.TINY}
        # Plain runs come first, so that the lanes can have the memory that those took.
        expected = self._expect(run_shapes)
        self._engine.free_plain_runs()

        room_for = [list(sizes)]
        if any(occupancies[run_shape] == Occupancy.PARTIAL for run_shape in expected):
            overlapping = [shape for shape in sizes if occupancies[shape] != Occupancy.FULL]
            room_for += [overlapping] * (most_lanes - 1)
        for shapes in room_for:
            self.lanes.append(self._engine.open_lane(shapes))
        lanes_for = {
            run_shape: self.lanes[:1] if occupancies[run_shape] == Occupancy.FULL else self.lanes
            for run_shape in expected
        }
        self._warm_all(lanes_for, shares_contexts, may_stop_short=most_lanes == 1)
        # Only now, as the shapes share their buffers and working memory, and perhaps contexts.
        for run_shape in self.seconds:
            self.check.compare(lanes_for[run_shape], run_shape, expected[run_shape])

    def _sizes_to_hold(
        self, run_shapes: list[RunShape], shares_contexts: bool
    ) -> dict[RunShape, int]:
        """Adds each profile's largest shapes where they fit, so that any shape can join later."""
        corners = [
            ladder.corner(self._signature, i, "max") for i in range(len(self._signature.profiles))
        ]
        sizes = {run_shape: self._lane_bytes(run_shape) for run_shape in (*run_shapes, *corners)}
        return {
            run_shape: size
            for run_shape, size in sizes.items()
            if size is not None
            if run_shape in run_shapes
            or ladder.ladder_bytes(size, run_shapes, shares_contexts) <= self._cap // 2
        }

    def _expect(self, run_shapes: list[RunShape]) -> dict[RunShape, Expected]:
        """Returns the shapes that are worth warming, with the answers that they must give."""
        expected: dict[RunShape, Expected] = {}
        for run_shape in run_shapes:
            if not self._tiny_cover(run_shape, expected):
                with _left_off_if_refused(run_shape):
                    expected[run_shape] = self.check.expect(run_shape)
        return expected

    def _warm_all(
        self, lanes_for: dict[RunShape, list[Lane]], shares_contexts: bool, may_stop_short: bool
    ) -> None:
        costs: list[int] = []
        for run_shape, lanes in lanes_for.items():
            if self.evictable() and not self.has_room_for_more():
                break
            before = None if shares_contexts else self._measure()
            try:
                with _left_off_if_refused(run_shape):
                    self._add(run_shape, lanes, shares_contexts)
            except (OutOfMemory, MemoryError) as error:
                if not (may_stop_short and self.seconds):
                    raise
                log.warning("Only %d shapes are warm: %s", len(self.seconds), error)
                break
            if before and run_shape in self.seconds and (after := self._measure()):
                costs.append(after - before)
                self._shape_bytes = max(sum(costs) // len(costs), _LEAST_SHAPE_BYTES)
        log.info("Warmed %d shapes on %d lanes", len(self.seconds), len(self.lanes))

    def _add(self, run_shape: RunShape, lanes: list[Lane], shares_context: bool) -> None:
        inputs = self.check.inputs(run_shape)
        seconds = self.warm(lanes[0], run_shape, inputs, shares_context)
        for lane in lanes[1:]:
            lane.warm(run_shape, inputs, shares_context)
        self.seconds[run_shape] = seconds
        if shares_context and all(lane.has_graph(run_shape) for lane in lanes):
            self._sharing.add(run_shape)

    def _tiny_cover(self, run_shape: RunShape, among: Iterable[RunShape]) -> RunShape | None:
        signature, profiles = self._signature, self._signature.profiles
        rows = ladder.rows_of(signature, run_shape.shapes)
        for other in among if signature.batchable else ():
            if (
                other in self._tiny
                and profiles[other.profile].name == profiles[run_shape.profile].name
                and (more := ladder.rows_of(signature, other.shapes)) > rows
                and ladder.with_rows(signature, other.shapes, rows) == run_shape.shapes
                and more in ladder.batch_sizes(signature, profiles[other.profile])
            ):
                return other
        return None

    def _lane_bytes(self, run_shape: RunShape) -> int | None:
        try:
            return self._engine.lane_bytes(run_shape)
        except OutOfMemory:
            raise
        except RunError:
            return None


@contextmanager
def _left_off_if_refused(run_shape: RunShape) -> Iterator[None]:
    """Skips a shape that the model refuses. It may take only some, such as even ones."""
    try:
        yield
    except OutOfMemory:
        raise
    except RunError as error:
        log.warning("Shapes %s stay off the ladder: %s", run_shape.shapes, error)
