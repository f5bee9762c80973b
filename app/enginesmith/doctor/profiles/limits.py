"""Finds the sizes that one dimension can have, by runs in which the others stay small."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith.core.tensors import is_float
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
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


class DimensionProbe:
    def __init__(self, prober: Prober, small: Sizes, places: list[int], flaws: Flaws) -> None:
        self._prober = prober
        self._small = small
        self._places = places
        self._flaws = flaws
        self._size = small[places[0]]
        self._usual_flaws = flaws(small)

    def step(self) -> int:
        """What its sizes must be a multiple of. 1 too where they lie in one narrow range."""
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
        """From `floor` at the least, to `usual` or a later end of one of `tables`."""
        size = self._size
        low = _edge(self._is_sound, size, floor - step, step)
        high = self._highest(size, max(usual, size), step)
        if high + step > usual:
            for table in (table for table in tables if high < table <= _LONGEST_TABLE):
                if self._is_refused(high + step):
                    break
                if self._is_refused((table // step + 1) * step):
                    return Limits(low, self._highest(high, table, step), is_capped=True)
        return Limits(low, high, self._is_refused(high + step))

    def _highest(self, good: int, target: int, step: int) -> int:
        """Lower than the model's own limit, if a CPU cannot run that in time."""
        while (target := target - target % step) > good:
            if self._prober.space.cost(self._at(target)) <= 2 * COST_CAP:
                if self._works(target):
                    return target
                if self._is_refused(target):
                    # Large sizes fail quickly and run slowly, so the likely edges come first.
                    for near in (target - step, target - 2 * step):
                        if near > good and self._works(near):
                            return near
                    is_last = not self._works(good + step)
                    return good if is_last else _edge(self._works, good, target, step)
            target //= 2
        return good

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
    """The outputs that hold nothing or no numbers, and "" for too large a pooling window."""
    case = prober.case(sizes)
    flaws = {
        name
        for name, array in case.outputs.items()
        if (not array.size and name not in may_be_empty)
        or (is_float(array.dtype) and not np.isfinite(array).all())
    }
    shapes = {name: array.shape for name, array in case.inputs.items()}
    return flaws if outline.pools_fit(shapes) else flaws | {""}


def _edge(accepts: Callable[[int], bool], good: int, bad: int, step: int) -> int:
    """The last size on the way from `good` to `bad` that it accepts."""
    while (steps := abs(bad - good) // step) > 1:
        middle = good + (steps // 2) * (step if bad > good else -step)
        good, bad = (middle, bad) if accepts(middle) else (good, middle)
    return good
