"""How far one set of answers is from another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from enginesmith.core.tensors import Array, Arrays, is_float

# Outputs smaller than this are rounding noise, and are measured against it.
_SMALLEST_SCALE = 1e-4
# Masks are filled with the lowest float, which would hide every other error.
_HUGE = 1e30
_MAX_SHARE = 0.25


@dataclass(frozen=True)
class Rule:
    """How an output may differ between two runtimes that are both right.

    close: by rounding. exact: not at all. jumpy: freely in a few places, as it follows a choice
    that a near tie can turn. indices: by picking among `scores` that are close. random: freely.
    """

    kind: Literal["close", "exact", "jumpy", "indices", "random"] = "close"
    scores: str | None = None
    axis: int = 0


@dataclass(frozen=True)
class Difference:
    # Why the outputs are not the same. None if they are.
    flaw: str | None = None
    max_abs: float | None = None
    # As a share of the output's largest magnitude.
    relative: float | None = None


class Comparer:
    def __init__(self, rules: Mapping[str, Rule], tolerance: float, expected: Sequence[Arrays]):
        """Errors count against the largest magnitude that each output has in `expected`."""
        self.rules = rules
        self._tolerance = tolerance
        self._scales = {
            name: max(_SMALLEST_SCALE, *(_magnitude(arrays[name]) for arrays in expected))
            for name in (expected[0] if expected else ())
        }

    def first_flaw(self, pairs: Sequence[tuple[Arrays, Arrays]]) -> str | None:
        flaws = (self.compare(name, pairs).flaw for name in self.rules)
        return next(filter(None, flaws), None)

    def compare(self, name: str, pairs: Sequence[tuple[Arrays, Arrays]]) -> Difference:
        """`pairs` are expected and actual outputs."""
        rule = self.rules[name]
        by_scores = rule.scores in self._scales
        jumpy = rule.kind == "jumpy" or (rule.kind == "indices" and not by_scores)
        scale = self._scales[rule.scores if rule.scores and by_scores else name]
        limit = 0.0 if rule.kind == "exact" else self._tolerance * scale
        worst, wrong, total = 0.0, 0, 0
        for expected, actual in pairs:
            if name not in actual:
                return Difference(f"output '{name}' is missing")
            want, have = expected[name], actual[name]
            if want.shape != have.shape:
                shapes = f"{list(have.shape)}, not {list(want.shape)}"
                return Difference(f"output '{name}' has the shape {shapes}")
            if rule.kind == "random":
                continue
            if rule.scores and by_scores:
                want, have = (_picked(expected[rule.scores], x, rule.axis) for x in (want, have))
            errors = _errors(want, have)
            worst = max(worst, float(errors.max(initial=0)))
            wrong += int((errors > limit).sum())
            total += errors.size
        share = min(_MAX_SHARE, 0.01 + 2 * self._tolerance)
        allowed = max(int(total * share), int(total >= 8)) if jumpy else 0
        if not np.isfinite(worst / scale):
            flaw = f"output '{name}' differs in where it is NaN, infinite or out of range"
            return Difference(flaw if wrong > allowed else None)
        flaw = (
            f"output '{name}' is off by up to {worst:.3g}, in {wrong} of {total} values, "
            f"where {limit:.3g} is allowed"
        )
        return Difference(flaw if wrong > allowed else None, worst, worst / scale)


def _magnitude(array: Array) -> float:
    sizes = np.abs(array.astype(np.float64))
    return float(np.max(sizes, initial=0, where=sizes < _HUGE))


def _errors(want: Array, have: Array) -> Array:
    left, right = want.astype(np.float64).ravel(), have.astype(np.float64).ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        errors: Array = np.abs(left - right)
        if not is_float(want.dtype):
            # Integers past 2**53 can differ and still be the same float.
            return np.asarray(np.maximum(errors, (want != have).ravel()))
        huge = (np.abs(left) >= _HUGE) & (np.abs(right) >= _HUGE) & (left * right > 0)
    errors[np.isnan(errors)] = np.inf
    errors[huge | (np.isnan(left) & np.isnan(right))] = 0
    return errors


def _picked(scores: Array, indices: Array, axis: int) -> Array:
    shape = list(scores.shape)
    shape[axis] = -1
    places = indices.astype(np.int64).reshape(shape) if indices.size else indices.astype(np.int64)
    if not places.size:
        return places
    valid = (places >= 0) & (places < scores.shape[axis])
    picked = np.take_along_axis(scores.astype(np.float64), np.where(valid, places, 0), axis)
    return np.where(valid, picked, np.nan)
