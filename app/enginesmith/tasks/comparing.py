"""How two answers of a task compare. Each family's server names its own way, as `comparer`.

Examples hold a build to its library's answers. `compare` and shadows ask only whether two versions
say the same thing, so they ignore how sure each is.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from enginesmith.core.compatibility import Change
from enginesmith.core.signature import Signature

# One thing that a model found, such as a detection, as JSON.
Item = Mapping[str, Any]


@dataclass(frozen=True)
class Leeway:
    """How far apart two answers to one request may be."""

    # The share by which numbers may differ. With None, they need not be close.
    tolerance: float | None
    # What the request stated.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    top_k: int | None = None


@dataclass
class Agreement:
    """Counts the things that two answers share, and describes the others."""

    agreed: int = 0
    differences: list[str] = field(default_factory=list)

    @property
    def judged(self) -> int:
        return self.agreed + len(self.differences)


class TaskComparer:
    """Compares plain tensors and JSON values. A family overrides what differs."""

    # Its preparation differs from a library's by this much, however exact the engine is.
    least_tolerance = 0.0
    # The outputs whose rows are compared as whole vectors.
    vectors: tuple[str, ...] = ()
    # The fields that tell how a request was prepared, and not what the model found.
    preparation_fields: tuple[str, ...] = ()
    # False where its tensors come in no set order, so that only its fields can be compared.
    has_ordered_tensors = True
    # The share of a row's items that near ties may change, in a build that is right.
    stray_share = 0.0

    def compare_row(self, expected: Any, actual: Any, leeway: Leeway) -> Agreement:
        """Compares what a field of two answers holds for one text or picture."""
        slack = math.inf if leeway.tolerance is None else leeway.tolerance
        difference = first_difference(expected, actual, slack)
        return Agreement(differences=[difference]) if difference else Agreement(1)

    def varied_requests(self, signature: Signature) -> list[dict[str, Any]]:
        """Returns some bodies of /infer that a difference in preparation would show in."""
        return []

    def changes(self, old: Signature, new: Signature) -> Iterable[Change]:
        """Names the changes that clients would meet, though the tensors do not show them."""
        return ()


def match_sets(
    expected: Sequence[Item],
    actual: Sequence[Item],
    likeness: Callable[[Item, Item], float],
    difference: Callable[[Item, Item], str | None],
    is_marginal: Callable[[Item], bool],
) -> Agreement:
    """Pairs each item with the most alike of the other answer, whatever their order.

    Items with a `likeness` of 0 never pair. One with no partner is excused if it `is_marginal`.
    """
    result, free = Agreement(), dict(enumerate(actual))
    for wanted in expected:
        alike = {place: share for place, one in free.items() if (share := likeness(wanted, one))}
        # Overlapping items may be equally alike, and differ only in their scores.
        ranked = sorted(alike, key=alike.__getitem__, reverse=True)
        same = next((place for place in ranked if not difference(wanted, free[place])), None)
        if same is not None:
            del free[same]
            result.agreed += 1
        elif ranked:
            found = difference(wanted, free.pop(ranked[0]))
            result.differences.append(f"in {shown(wanted)}, {found}")
        elif not is_marginal(wanted):
            result.differences.append(f"{shown(wanted)} is missing")
    extra = (one for one in free.values() if not is_marginal(one))
    result.differences += (f"{shown(one)} is not expected" for one in extra)
    return result


def first_difference(expected: Any, actual: Any, slack: float, name: str = "it") -> str | None:
    """Compares JSON values. Fractions may differ by `slack`, and objects may have more fields."""
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        if missing := [key for key in expected if key not in actual]:
            return f"{name} has no field '{missing[0]}'"
        found = (first_difference(expected[k], actual[k], slack, f"'{k}'") for k in expected)
        return next(filter(None, found), None)
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        if len(expected) != len(actual):
            return f"{name} is {shown(actual)}, not {shown(expected)}"
        pairs = zip(expected, actual, strict=True)
        return next(filter(None, (first_difference(*pair, slack, name) for pair in pairs)), None)
    if is_fraction(actual) and (is_fraction(expected) or type(expected) is int):
        is_same = abs(actual - expected) <= slack
    else:
        is_same = expected == actual
    return None if is_same else f"{name} is {shown(actual)}, not {shown(expected)}"


def is_fraction(value: object) -> bool:
    """Tells whether a value is a float, of Python or of NumPy."""
    return isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", "") == "f"


def shown(value: object, most: int = 120) -> str:
    """Writes the start of a JSON value, with short numbers."""
    text = json.dumps(_rounded(value), ensure_ascii=False, default=str)
    return text if len(text) <= most else f"{text[:most]}..."


def _rounded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _rounded(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(one) for one in value[:64]]
    return float(f"{value:.5g}") if is_fraction(value) else value
