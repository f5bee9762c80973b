"""Fills the lanes of an engine with warm shapes, and times and checks each."""

import logging
from collections.abc import Callable
from pathlib import Path

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, Lane, RunError, RunShape
from enginesmith.core.signature import Signature
from enginesmith.core.speed import BatchTiming
from enginesmith.core.tensors import Arrays
from enginesmith.verification.lanes import LaneCheck
from enginesmith.verification.timing import as_timings, warm_and_time

log = logging.getLogger(__name__)

# However little of the GPU a context takes, it takes host memory too.
_LEAST_SHAPE_BYTES = 32 * 2**20


class WarmLadder:
    """Has no lanes where the engine gains nothing from them."""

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

    def fill(self) -> None:
        """Raises LaneMismatch."""
        run_shapes = ladder.fit_ladder(
            ladder.wanted_shapes(self._signature), self._lane_bytes, self._cap
        )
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
        self.lanes = [self._engine.open_lane(list(covered)) for _ in range(ladder.LANES)]
        costs: list[int] = []
        for run_shape in run_shapes:
            if self.seconds and not self.has_room_for_more():
                break
            try:
                inputs, before = self.check.inputs(run_shape), self._measure()
                for lane in self.lanes:
                    seconds = self.warm(lane, run_shape, inputs)
                self.seconds[run_shape] = seconds
                if before and (after := self._measure()):
                    costs.append(after - before)
                    self._shape_bytes = max(sum(costs) // len(costs), _LEAST_SHAPE_BYTES)
            except RunError as error:
                # A model may take only some of its profile's shapes, such as even ones.
                log.warning("Shapes %s stay off the ladder: %s", run_shape.shapes, error)
        if costs:
            log.info("Warmed %d shapes, of %d MiB each", len(costs), self._shape_bytes // 2**20)
        # Only now, as the shapes share their buffers and working memory.
        for run_shape in self.seconds:
            self.check.compare(self.lanes, run_shape, self.check.expect(run_shape))

    def has_room_for_more(self) -> bool:
        contexts = (len(self.seconds) + 1) * self._shape_bytes
        return ladder.ladder_bytes(self._room, 0) + contexts <= self._cap

    def warm(self, lane: Lane, run_shape: RunShape, inputs: Arrays) -> float:
        """The seconds that a run takes, copies included."""
        return warm_and_time(lane, run_shape, inputs)

    def timings(self) -> list[BatchTiming]:
        return as_timings(self._signature, self.seconds)

    def _lane_bytes(self, run_shape: RunShape) -> int | None:
        try:
            return self._engine.lane_bytes(run_shape)
        except RunError:
            return None
