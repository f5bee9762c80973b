"""Which queue a request joins, and which profile and shapes a batch runs on."""

import bisect
import functools
import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from enginesmith.backends import ladder
from enginesmith.backends.interface import RunShape
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Arrays, Shape

# Another profile wins over the tightest only if it takes less than this part of its time.
CLEARLY_FASTER = 0.85
# A batch leaves rows for the next one, if each of the others then takes less than this part.
WORTH_CUTTING = 0.95
# A CPU pays for every padded position, so its buckets are narrow.
CPU_BUCKET_STEP = 16

# Input elements. Larger batches run no faster for each row, and take much memory.
LARGEST_BATCH = 2**25

_CACHED = 4096
_UNBOUNDED = 2**31


class Key(NamedTuple):
    """Requests with equal keys may share a run, if the engine batches at all."""

    profile: str | None
    # Of one row, at its bucket's length, if the engine batches; else of the whole request.
    shapes: tuple[Shape, ...]
    # The contents of the inputs whose values a profile bounds.
    values: tuple[Shape, ...] = ()


class Readiness(IntEnum):
    # Its first run may compile for seconds.
    NEW = 0
    # It has run before, off the lanes.
    SEEN = 1
    WARM = 2


class Choice(NamedTuple):
    run_shape: RunShape
    readiness: Readiness


def looseness(profile: Profile) -> tuple[int, int]:
    """How many shapes it holds, then how large they get."""
    count, volume = 1, 0
    for bounds in profile.inputs.values():
        highs = [_UNBOUNDED if high == FREE else high for high in bounds.max]
        count *= math.prod(
            max(high - low, 0) + 1 for low, high in zip(bounds.min, highs, strict=True)
        )
        volume += math.prod(highs)
    return count, volume


class ShapeSelector:
    """With `rounds`, each new shape costs a compile, so batches are rounded up to few shapes."""

    def __init__(self, signature: Signature, rounds: bool) -> None:
        self._signature = signature
        self._rounds = rounds
        profiles = signature.profiles
        self._tightest_first = sorted(range(len(profiles)), key=lambda i: looseness(profiles[i]))
        self._value_inputs = [s.name for s in signature.inputs if profiles[0].inputs[s.name].values]
        self._edges = ladder.length_buckets(signature) if rounds else ladder.length_edges(signature)
        self._seconds: dict[RunShape, float] = {}
        # The oldest first.
        self._seen: dict[RunShape, None] = {}
        self.key = functools.lru_cache(_CACHED)(self._key)
        self.choose = functools.lru_cache(_CACHED)(self._choose)
        self.efficient_rows = functools.lru_cache(_CACHED)(self._efficient_rows)
        self.best_fit = functools.lru_cache(_CACHED)(self._best_fit)
        self.row_limit = functools.lru_cache(_CACHED)(self._row_limit)

    def values(self, inputs: Arrays) -> tuple[Shape, ...]:
        """Returns the contents of the inputs whose values a profile bounds, for `key`."""
        values: tuple[Shape, ...] = ()
        for name in self._value_inputs:
            values += (tuple(inputs[name].ravel().tolist()),)
        return values

    def record_warm(self, run_shape: RunShape, seconds: float) -> None:
        self._seconds[run_shape] = seconds
        self._forget_choices()

    def record_seen(self, run_shape: RunShape) -> None:
        """It has run, and is not warm, or no longer."""
        self._seconds.pop(run_shape, None)
        self._seen[run_shape] = None
        if len(self._seen) > _CACHED:
            del self._seen[next(iter(self._seen))]
        self._forget_choices()

    def readiness(self, run_shape: RunShape) -> Readiness:
        if run_shape in self._seconds:
            return Readiness.WARM
        return Readiness.SEEN if run_shape in self._seen else Readiness.NEW

    def _forget_choices(self) -> None:
        self.choose.cache_clear()
        self.efficient_rows.cache_clear()

    def _key(
        self, profile: str | None, shapes: tuple[Shape, ...], values: tuple[Shape, ...]
    ) -> Key:
        if not self._signature.batchable:
            return Key(profile, shapes, values)
        if self._signature.padding:
            bucket = self._bucket(ladder.length_of(self._signature, shapes))
            shapes = ladder.with_length(self._signature, shapes, bucket)
        return Key(profile, ladder.with_rows(self._signature, shapes, 1))

    def _bucket(self, length: int) -> int:
        index = bisect.bisect_left(self._edges, length)
        edge = self._edges[index] if index < len(self._edges) else _UNBOUNDED
        return edge if self._rounds else min(edge, -(-length // CPU_BUCKET_STEP) * CPU_BUCKET_STEP)

    def _row_limit(self, key: Key) -> int:
        """The most rows of this kind that one batch may gather."""
        highs = [
            span[1]
            for index, profile in enumerate(self._signature.profiles)
            if (span := ladder.batch_span(self._signature, profile))
            and self._allows(index, key, self._with_rows(key, span[1]))
        ]
        row = max(sum(map(math.prod, key.shapes)), 1)
        return min(max(highs, default=0), 1 << max(LARGEST_BATCH // row, 1).bit_length() - 1)

    def _choose(self, key: Key, rows: int) -> Choice | None:
        """None if no profile takes that many rows."""
        options = [
            next((shape for shape in shapes if shape in self._seconds), shapes[0])
            for shapes in self._candidates(key, rows)
        ]
        if not options:
            return None
        seconds = {option: self._seconds.get(option, math.inf) for option in options}
        tightest, fastest = max(options, key=self.readiness), min(options, key=seconds.__getitem__)
        best = fastest if seconds[fastest] < CLEARLY_FASTER * seconds[tightest] else tightest
        return Choice(best, self.readiness(best))

    def _efficient_rows(self, key: Key, rows: int) -> int:
        """The warm batch size just below, if to round up would waste much of the run."""
        sizes = {ladder.rows_of(self._signature, warm.shapes) for warm in self._seconds}
        fewer = max((size for size in sizes if size < rows), default=rows)
        cut, whole = (self._seconds_for(key, count) for count in (fewer, rows))
        return fewer if cut / fewer < WORTH_CUTTING * whole / rows < math.inf else rows

    def _seconds_for(self, key: Key, rows: int) -> float:
        choice = self.choose(key, rows)
        return self._seconds.get(choice.run_shape, math.inf) if choice else math.inf

    def _best_fit(self, key: Key, rows: int) -> RunShape | None:
        """What `choose` would start from, if every shape were warm."""
        return next((shapes[0] for shapes in self._candidates(key, rows)), None)

    def _candidates(self, key: Key, rows: int) -> Iterator[list[RunShape]]:
        """For each profile, the tightest first: the shapes that can run those rows, best first."""
        shapes = self._with_rows(key, rows)
        for index in self._tightest_first:
            if self._allows(index, key, shapes):
                sizes = [rows]
                if self._rounds and self._signature.batchable:
                    steps = ladder.batch_sizes(self._signature, self._signature.profiles[index])
                    sizes = [size for size in steps if size >= rows] or sizes
                    if RunShape(index, shapes) in self._seconds:
                        sizes.insert(0, rows)
                yield [RunShape(index, self._with_rows(key, size)) for size in sizes]

    def _with_rows(self, key: Key, rows: int) -> tuple[Shape, ...]:
        signature = self._signature
        return ladder.with_rows(signature, key.shapes, rows) if signature.batchable else key.shapes

    def _allows(self, index: int, key: Key, shapes: tuple[Shape, ...]) -> bool:
        profile = self._signature.profiles[index]
        values = iter(key.values)
        extents = {
            spec.name: next(values) if profile.inputs[spec.name].values else shape
            for spec, shape in zip(self._signature.inputs, shapes, strict=True)
        }
        return key.profile in (None, profile.name) and profile.holds(extents)
