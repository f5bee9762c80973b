"""Finds the sizes that one dimension can have, by runs in which the others stay small."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginesmith.core.tensors import is_float
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes

# Steps to try between a size and its double. Rounding lets sizes near a multiple pass too.
_OFFSETS = (1, 2, 3, 5, 11, 19)
_LONGEST_TABLE = 2**15


# What is wrong with a run that ended, at these sizes.
Flaws = Callable[[Sizes], set[str]]


@dataclass(frozen=True)
class Limits:
    """The model ran at both ends."""

    low: int
    high: int
    # It refused the next size up.
    is_capped: bool
    # Larger sizes were too much work to try.
    is_cut_short: bool = False


class DimensionProbe:
    def __init__(self, prober: Prober, small: Sizes, places: list[int], flaws: Flaws) -> None:
        self._prober = prober
        self._small = small
        self._places = places
        self._flaws = flaws
        self._size = small[places[0]]
        self._usual_flaws = flaws(small)

    def step(self) -> int:
        """Finds what its sizes must be a multiple of, which is 1 too where they lie in one narrow
        range."""
        low = self._size // 2
        if not (low > 1 and self._size % 2 == 0 and self._works(low)):
            low = self._size
            if not (low and self._works(2 * low)):
                return 1
        for step in (step for step in range(1, low) if low % step == 0):
            if all(self._works(low + k * step) for k in _OFFSETS if k * step < low):
                return step
        return low if low > 2 or not self._works(1) else 1

    def limits(self, step: int, floor: int, usual: int, tables: Sequence[int]) -> Limits:
        """Finds the sizes that work, from `floor` at the least, to `usual` or a later end of one of
        `tables`."""
        size = self._size
        low = _edge(self._is_sound, size, floor - step, step)
        limits = self._highest(low, size, max(usual, size), step)
        if limits.high + step > usual:
            for table in (table for table in tables if limits.high < table <= _LONGEST_TABLE):
                if limits.is_capped or self._is_refused(limits.high + step):
                    return replace(limits, is_capped=True)
                past_end = (table // step + 1) * step
                if not self._prober.can_afford(self._at(past_end)):
                    return self._highest(low, limits.high, table, step)
                if self._is_refused(past_end):
                    return replace(self._highest(low, limits.high, table, step), is_capped=True)
        # One more large run pays only where a model's own limit is likely to be just this size.
        is_likely_end = limits.high in (size, *tables) or limits.high.bit_count() == 1
        is_open = not (limits.is_capped or limits.is_cut_short)
        if is_open and is_likely_end and self._is_refused(limits.high + step):
            return replace(limits, is_capped=True)
        return limits

    def _highest(self, low: int, good: int, target: int, step: int) -> Limits:
        """Ends lower than the model's own limit, if that is too much work to try."""
        is_cut_short = False
        while (target := target - target % step) > good:
            if self._prober.is_modest(self._at(target)):
                if self._works(target):
                    return Limits(low, target, False, is_cut_short)
                if self._is_refused(target):
                    high = self._last_before(good, target, step)
                    return Limits(low, high, self._is_refused(high + step))
                is_cut_short = True
            target //= 2
        return Limits(low, good, False, is_cut_short)

    def _last_before(self, good: int, refused: int, step: int) -> int:
        # Large sizes fail quickly and run slowly, so the likely edges come first.
        for near in (refused - step, refused - 2 * step):
            if near > good and self._works(near):
                return near
        return _edge(self._works, good, refused, step) if self._works(good + step) else good

    def _at(self, size: int) -> Sizes:
        return self._prober.space.moved(self._small, self._places, size)

    def _works(self, size: int) -> bool:
        return self._prober.works(self._at(size))

    def _is_refused(self, size: int) -> bool:
        return self._prober.is_refused(self._at(size))

    def _is_sound(self, size: int) -> bool:
        return self._works(size) and self._flaws(self._at(size)) <= self._usual_flaws


def flaws_at(
    prober: Prober, outline: Outline, may_be_empty: Collection[str], sizes: Sizes
) -> set[str]:
    """Names the outputs that hold nothing or no numbers, and the layers that get too little."""
    case = prober.case(sizes)
    flaws = {
        name
        for name, array in case.outputs.items()
        if (not array.size and name not in may_be_empty)
        or (is_float(array.dtype) and not np.isfinite(array).all())
    }
    shapes = {name: array.shape for name, array in case.inputs.items()}
    fits = {"a pooling window": outline.pools_fit, "an instance norm": outline.norms_fit}
    return flaws | {layer for layer, fit in fits.items() if not fit(shapes)}


def _edge(accepts: Callable[[int], bool], good: int, bad: int, step: int) -> int:
    """Finds the last size on the way from `good` to `bad` that it accepts."""
    while (steps := abs(bad - good) // step) > 1:
        middle = good + (steps // 2) * (step if bad > good else -step)
        good, bad = (middle, bad) if accepts(middle) else (good, middle)
    return good
