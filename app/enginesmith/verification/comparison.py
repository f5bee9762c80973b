"""How far one set of answers is from another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from enginesmith.core.tensors import Array, Arrays, is_float
from enginesmith.verification.detections import HUGE, count_unmatched

# Outputs smaller than this are rounding noise, and are measured against it.
_SMALLEST_SCALE = 1e-4
# Some masks are filled with -10,000 or -1e9, far below any of the real values beside them.
_MASK_FILL, _BESIDE_FILL = -5e3, 100
# With fewer values, a column may lie between 0 and 1 by chance.
_SHORTEST_COLUMN = 16
_MAX_SHARE = 0.25
# The instability is one draw of the rounding errors, and an engine makes another.
_INSTABILITY_MARGIN = 3
# Among millions of values, the worst few of that draw are worse than in the first.
_OUTLIERS = 1e-4
# float32 cannot tell larger logits apart by their probabilities.
_LARGEST_LOGIT = 16.0
# After an output's name, it names the instability of its probabilities.
_PROBABILITIES = ":probabilities"
_NOT_FINITE = "differs in where it is NaN, infinite or out of range"


@dataclass(frozen=True)
class Rule:
    """How an output may differ between two runtimes that are both right.

    close: by rounding. sigmoid, softmax: as probabilities whose logits are close. exact: not at
    all. jumpy: freely in a few places, as it follows a choice that a near tie can turn.
    detections: the same, and in their order and number. indices: by picking among `scores` that
    are close. random: freely.
    """

    kind: Literal[
        "close", "sigmoid", "softmax", "exact", "jumpy", "detections", "indices", "random"
    ] = "close"
    scores: str | None = None
    axis: int = 0
    # Some of its columns are probabilities, as YOLO's scores are, beside its boxes in pixels.
    has_probabilities: bool = False

    @property
    def is_continuous(self) -> bool:
        return self.kind in ("close", "sigmoid", "softmax")


class Pair(NamedTuple):
    expected: Arrays
    actual: Arrays
    instability: Mapping[str, float] = {}


@dataclass(frozen=True)
class Difference:
    # Why the outputs are not the same. None if they are.
    flaw: str | None = None
    # Both None where no number can say it, as for a NaN or another shape.
    max_abs: float | None = None
    # As a share of the output's largest magnitude.
    relative: float | None = None


class _Count(NamedTuple):
    wrong: int
    total: int
    worst: float = 0.0
    # What was allowed where the error is worst.
    limit: float = 0.0


class Comparer:
    def __init__(self, rules: Mapping[str, Rule], tolerance: float, expected: Sequence[Arrays]):
        """Errors count against the largest magnitude that each output has in `expected`."""
        self.rules = rules
        self.tolerance = tolerance
        self.scales = {
            name: max(_SMALLEST_SCALE, *(_magnitude(arrays[name]) for arrays in expected))
            for name in (expected[0] if expected else ())
        }
        # A map that finds nothing is near 0 everywhere, and that says nothing of its range.
        self.scales |= {name: 1.0 for name, rule in rules.items() if rule.kind == "sigmoid"}

    def first_flaw(self, pairs: Sequence[Pair]) -> str | None:
        flaws = (self.compare(name, pairs).flaw for name in self.rules)
        return next(filter(None, flaws), None)

    def compare(self, name: str, pairs: Sequence[Pair]) -> Difference:
        whole = self._compare_whole(name, pairs)
        if whole.flaw or not self.rules[name].has_probabilities:
            return whole
        part = self._for_probabilities(name).compare(name, [_probabilities(name, p) for p in pairs])
        return replace(part, flaw=f"among its probabilities, {part.flaw}") if part.flaw else whole

    def _for_probabilities(self, name: str) -> "Comparer":
        return Comparer({name: Rule("sigmoid")}, self.tolerance, [])

    def _compare_whole(self, name: str, pairs: Sequence[Pair]) -> Difference:
        counts = []
        for pair in pairs:
            if name not in pair.actual:
                return Difference(f"output '{name}' is missing")
            if (count := self._count(name, pair)) is None:
                shapes = f"{list(pair.actual[name].shape)}, not {list(pair.expected[name].shape)}"
                return Difference(f"output '{name}' has the shape {shapes}")
            if _overflows(pair.expected[name], pair.actual[name]):
                return Difference(f"output '{name}' {_NOT_FINITE}")
            counts.append(count)
        wrong, total = sum(c.wrong for c in counts), sum(c.total for c in counts)
        allowed = 0
        if self._may_jump(name, pairs):
            extra = sum(
                p.instability.get(name, 0) * c.total for p, c in zip(pairs, counts, strict=True)
            )
            share = total * min(_MAX_SHARE, 0.01 + 2 * self.tolerance)
            allowed = max(int(share + _INSTABILITY_MARGIN * extra), int(total >= 8))
        *_, worst, limit = max(counts, key=lambda c: (c.wrong > 0, c.worst), default=_Count(0, 0))
        if self.rules[name].kind == "detections" and wrong > allowed:
            return Difference(f"output '{name}' has no match for {wrong} of {total} detections")
        if not np.isfinite(worst):
            return Difference(f"output '{name}' {_NOT_FINITE}" if wrong > allowed else None)
        flaw = (
            f"output '{name}' is off by up to {worst:.3g}, in {wrong} of {total} values, "
            f"where {limit:.3g} is allowed"
        )
        scale = self.scales[self._scores(name, pairs) or name]
        return Difference(flaw if wrong > allowed else None, worst, worst / scale)

    def instability(self, expected: Arrays, rounded: Arrays) -> dict[str, float]:
        """By output: the largest change or, for one that may jump, the share that changed."""
        pair, found = Pair(expected, rounded), {}
        for name, rule in self.rules.items():
            count = self._count(name, pair)
            if count and rule.kind not in ("exact", "random"):
                jumps = self._may_jump(name, [pair])
                found[name] = count.wrong / max(count.total, 1) if jumps else count.worst
            if count and rule.has_probabilities:
                part = self._for_probabilities(name).instability(*_probabilities(name, pair)[:2])
                found[name + _PROBABILITIES] = part.get(name, 0)
        return {name: size for name, size in found.items() if 0 < size < np.inf}

    def is_too_unstable(self, name: str, instability: Mapping[str, float]) -> bool:
        rule = self.rules[name]
        scale = self.scales.get(name if rule.is_continuous else rule.scores or "", 1.0)
        return _INSTABILITY_MARGIN * instability.get(name, 0) > scale / 2

    def _scores(self, name: str, pairs: Sequence[Pair]) -> str | None:
        scores = self.rules[name].scores
        return scores if all(scores in pair.expected for pair in pairs) else None

    def _may_jump(self, name: str, pairs: Sequence[Pair]) -> bool:
        kind = self.rules[name].kind
        by_scores = self._scores(name, pairs)
        return kind in ("jumpy", "detections") or (kind == "indices" and not by_scores)

    def _count(self, name: str, pair: Pair) -> _Count | None:
        """None if the shapes cannot be compared."""
        rule, want, have = self.rules[name], pair.expected[name], pair.actual[name]
        if rule.kind == "random":
            return _Count(0, 0) if want.ndim == have.ndim else None
        in_order = self._count_in_order(name, pair) if want.shape == have.shape else None
        if rule.kind != "detections" or (in_order and not in_order.wrong):
            return in_order
        limits = {
            other: self.tolerance * self.scales[other] * is_float(pair.expected[other].dtype)
            for other, kind in self.rules.items()
            if kind == rule and other in pair.actual
        }
        as_set = count_unmatched(name, pair.expected, pair.actual, limits)
        if as_set and (not in_order or as_set[0] * in_order.total <= in_order.wrong * as_set[1]):
            return _Count(*as_set)
        return in_order

    def _count_in_order(self, name: str, pair: Pair) -> _Count:
        rule, want, have = self.rules[name], pair.expected[name], pair.actual[name]
        scores = self._scores(name, [pair])
        if not scores and np.array_equal(want, have):  # Quick, for a gigabyte of logits.
            return _Count(0, want.size)
        if scores:
            want, have = (_picked(pair.expected[scores], x, rule.axis) for x in (want, have))
        scale = self.scales[scores or name]
        limit = own_limit = 0.0 if rule.kind == "exact" else self.tolerance * scale
        if not self._may_jump(name, [pair]):
            limit = max(limit, _INSTABILITY_MARGIN * pair.instability.get(name, 0))
        # Most answers pass, and this tells so at a fraction of the cost.
        if (worst := _plain_error(want, have, scale)) <= limit:
            return _Count(0, want.size, worst, limit)
        errors = _errors(want, have)
        if own_limit and is_float(want.dtype):
            sizes = np.abs(want.astype(np.float64)).ravel()
            is_fill = np.isfinite(sizes) & (sizes > scale)
            errors[is_fill & (errors <= self.tolerance * sizes)] = 0
        over = errors > limit
        if rule.kind in ("sigmoid", "softmax") and over.any():
            over &= errors > _moved_by_logits(want, self.tolerance)
        if name in pair.instability and over.sum() <= errors.size * _OUTLIERS:
            over &= errors > 2 * limit
        return _Count(int(over.sum()), errors.size, float(errors.max(initial=0)), limit)


def _overflows(want: Array, have: Array) -> bool:
    """No near tie and no random draw explains that, in however few values."""
    if not is_float(want.dtype) or np.isfinite(have).all():
        return False
    return bool((np.abs(want.astype(np.float64)) < HUGE).all())


def _moved_by_logits(probabilities: Array, tolerance: float) -> Array:
    """How far each moves if its logit is off by `tolerance` of the largest logit."""
    values = np.nan_to_num(probabilities.astype(np.float64).ravel()).clip(1e-12, 1 - 1e-12)
    largest = min(np.abs(np.log(values / (1 - values))).max(), _LARGEST_LOGIT)
    return np.asarray(values * (1 - values) * np.expm1(min(tolerance * largest, 1)))


def _magnitude(array: Array) -> float:
    if array.dtype.hasobject:
        return 1.0
    low, high = float(array.min(initial=0)), float(array.max(initial=0))
    if low >= _MASK_FILL and high < HUGE:
        return max(-low, high)
    values = array.astype(np.float64).ravel()
    values = values[np.abs(values) < HUGE]
    fills, rest = values[values < _MASK_FILL], values[values >= _MASK_FILL]
    beside = np.abs(rest).max(initial=0)
    is_masked = fills.size and np.ptp(fills) < 2 * _BESIDE_FILL and 0 < beside < _BESIDE_FILL
    return float(beside if is_masked else np.abs(values).max(initial=0))


def _probabilities(name: str, pair: Pair) -> Pair:
    """Of one output, the columns that lie between 0 and 1, along its second or its last axis."""
    want, have = pair.expected[name], pair.actual[name]
    within, picked = (want >= 0) & (want <= 1), np.zeros(want.shape, bool)
    for axis in {1, want.ndim - 1} if want.ndim > 1 else ():
        if want.size >= _SHORTEST_COLUMN * want.shape[axis]:
            picked |= within.all(tuple({*range(want.ndim)} - {axis}), keepdims=True)
    moved = pair.instability.get(name + _PROBABILITIES)
    return Pair({name: want[picked]}, {name: have[picked]}, {name: moved} if moved else {})


def _plain_error(want: Array, have: Array, scale: float) -> float:
    """Returns the largest error if `want` holds only floats within `scale`, and else NaN."""
    if not (want.dtype.kind == "f" and want.size and -scale <= want.min() and want.max() <= scale):
        return np.nan
    differences = np.subtract(want, have, dtype=np.float64)
    return float(max(differences.max(), -differences.min()))


def _errors(want: Array, have: Array) -> Array:
    if want.dtype.hasobject:
        return np.ravel(want != have).astype(np.float64)
    left, right = want.astype(np.float64).ravel(), have.astype(np.float64).ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        errors: Array = np.abs(left - right)
        if not is_float(want.dtype):
            # Integers past 2**53 can differ and still be the same float.
            return np.asarray(np.maximum(errors, (want != have).ravel()))
        huge = (np.abs(left) >= HUGE) & (np.abs(right) >= HUGE) & (left * right > 0)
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
