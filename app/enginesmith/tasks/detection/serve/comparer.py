"""Compares detections as sets, since near ties change their order and their number."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from enginesmith.core.signature import Signature
from enginesmith.tasks.comparing import Agreement, Item, Leeway, first_difference, match_sets
from enginesmith.tasks.detection.serve.boxes import THRESHOLD
from enginesmith.tasks.pictures.serve.comparer import PictureComparer

# Boxes of one class that overlap this much show the same object.
_SAME_OBJECT = 0.5
# Between two versions, an object may come or go if its score is within this share of the threshold.
_MARGIN = 0.2
# No tolerance excuses an object whose score is further from the threshold.
_MOST_MARGIN = 0.1
# fp16 holds a coordinate to about this share of its value.
_COORDINATE_ROUNDING = 0.002


class DetectionComparer(PictureComparer):
    least_tolerance = 0.02
    # NMS may keep another of two boxes that score almost the same.
    stray_share = 0.1
    has_ordered_tensors = False

    def varied_requests(self, signature: Signature) -> list[dict[str, Any]]:
        """Asks for the best guesses, as these pictures show nothing that a model knows."""
        guesses = {"threshold": 0.01, "top_k": 10}
        return [body | guesses for body in super().varied_requests(signature)]

    def compare_row(self, expected: Any, actual: Any, leeway: Leeway) -> Agreement:
        slack = None if leeway.tolerance is None else 2 * leeway.tolerance
        cut = leeway.parameters.get("threshold", THRESHOLD)
        # With one place, the only object would always be excused.
        if len(actual) == leeway.top_k != 1:
            cut = actual[-1]["score"]
        margin = _MARGIN * cut if slack is None else min(slack, _MOST_MARGIN)

        def is_marginal(one: Item) -> bool:
            return bool(abs(one.get("score", 2) - cut) <= margin)

        return match_sets(expected, actual, _likeness, partial(_difference, slack), is_marginal)


def _likeness(wanted: Item, found: Item) -> float:
    """Returns the overlap of two boxes of one class. Labels name it, where both have them."""
    key = "label" if wanted.get("label") and found["label"] else "index"
    if wanted.get(key, found[key]) != found[key]:
        return 0.0
    ours, theirs = wanted.get("box", found["box"]), found["box"]
    shared = _area([*map(max, ours[:2], theirs[:2]), *map(min, ours[2:], theirs[2:])])
    overlap = shared / (_area(ours) + _area(theirs) - shared) if shared else 0.0
    # A box that is a pixel or two wide loses its overlap to rounding.
    is_near = all(abs(one - other) <= 1 for one, other in zip(ours, theirs, strict=True))
    return max(overlap, _SAME_OBJECT) if overlap >= _SAME_OBJECT or is_near else 0.0


def _difference(slack: float | None, wanted: Item, found: Item) -> str | None:
    if slack is None:
        return None
    left, top, right, bottom = box = found["box"]
    pixels = 1 + slack * max(right - left, bottom - top) + _COORDINATE_ROUNDING * max(box)
    for key, value in wanted.items():
        allowed = pixels if key == "box" else slack
        if difference := first_difference({key: value}, found, allowed):
            return difference
    return None


def _area(box: Sequence[float]) -> float:
    left, top, right, bottom = box
    return max(right - left, 0) * max(bottom - top, 0)
