"""Which queue a request joins, and which profile and shapes a batch runs on."""

import bisect
import functools
import math
from typing import NamedTuple

from enginesmith.backends import ladder
from enginesmith.backends.interface import RunShape
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Shape

# Another profile wins over the tightest only if it takes less than this part of its time.
CLEARLY_FASTER = 0.85
# A CPU pays for every padded position, so its buckets are narrow.
CPU_BUCKET_STEP = 16

_CACHED = 4096
_UNBOUNDED = 2**31


class Key(NamedTuple):
    """Requests with equal keys may share a run, if the engine batches at all."""

    profile: str | None
    # Of one row, at its bucket's length, if the engine batches; else of the whole request.
    shapes: tuple[Shape, ...]
    # The contents of the inputs whose values a profile bounds.
    values: tuple[Shape, ...] = ()


class Choice(NamedTuple):
    run_shape: RunShape
    warm: bool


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
        self._edges = ladder.length_buckets(signature) if rounds else ladder.length_edges(signature)
        self._seconds: dict[RunShape, float] = {}
        self.key = functools.lru_cache(_CACHED)(self._key)
        self.choose = functools.lru_cache(_CACHED)(self._choose)
        self.row_limit = functools.lru_cache(_CACHED)(self._row_limit)

    def record_warm(self, run_shape: RunShape, seconds: float) -> None:
        self._seconds[run_shape] = seconds
        self.choose.cache_clear()

    def _key(
        self, profile: str | None, shapes: tuple[Shape, ...], values: tuple[Shape, ...]
    ) -> Key:
        if not self._signature.batchable:
            return Key(profile, shapes, values)
        if self._signature.padding:
            bucket = self._bucket(ladder.length_of(self._signature, shapes))
            shapes = ladder.with_length(self._signature, shapes, bucket)
        return Key(profile, ladder.with_rows(shapes, 1))

    def _bucket(self, length: int) -> int:
        index = bisect.bisect_left(self._edges, length)
        edge = self._edges[index] if index < len(self._edges) else _UNBOUNDED
        return edge if self._rounds else min(edge, -(-length // CPU_BUCKET_STEP) * CPU_BUCKET_STEP)

    def _row_limit(self, key: Key) -> int:
        """The most rows that any profile takes of this kind."""
        highs = [
            span[1]
            for index, profile in enumerate(self._signature.profiles)
            if (span := ladder.batch_span(profile))
            and self._allows(index, key, ladder.with_rows(key.shapes, span[1]))
        ]
        return max(highs, default=0)

    def _choose(self, key: Key, rows: int) -> Choice | None:
        """None if no profile takes that many rows."""
        shapes = ladder.with_rows(key.shapes, rows) if self._signature.batchable else key.shapes
        run_shapes = [
            self._rounded(RunShape(index, shapes))
            for index in self._tightest_first
            if self._allows(index, key, shapes)
        ]
        if not run_shapes:
            return None
        seconds = {run_shape: self._seconds.get(run_shape, math.inf) for run_shape in run_shapes}
        tightest, fastest = run_shapes[0], min(run_shapes, key=seconds.__getitem__)
        run_shape = fastest if seconds[fastest] < CLEARLY_FASTER * seconds[tightest] else tightest
        return Choice(run_shape, run_shape in self._seconds)

    def _rounded(self, exact: RunShape) -> RunShape:
        if not (self._rounds and self._signature.batchable) or exact in self._seconds:
            return exact
        rows, profile = exact.shapes[0][0], self._signature.profiles[exact.profile]
        larger = [
            RunShape(exact.profile, ladder.with_rows(exact.shapes, size))
            for size in ladder.batch_sizes(self._signature, profile)
            if size >= rows
        ]
        return next(
            (run_shape for run_shape in larger if run_shape in self._seconds),
            larger[0] if larger else exact,
        )

    def _allows(self, index: int, key: Key, shapes: tuple[Shape, ...]) -> bool:
        profile = self._signature.profiles[index]
        values = iter(key.values)
        extents = {
            spec.name: next(values) if profile.inputs[spec.name].values else shape
            for spec, shape in zip(self._signature.inputs, shapes, strict=True)
        }
        return key.profile in (None, profile.name) and profile.holds(extents)
