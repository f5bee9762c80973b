"""Compares detections as sets, since near ties change their order and their number."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from enginesmith.core.signature import Signature
from enginesmith.tasks.comparing import Agreement, Item, Leeway, first_difference, match_sets, shown
from enginesmith.tasks.detection.run_lengths import area_between, mask_area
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
# Between two versions: a share of an object's size, or an angle in radians.
_PLAINLY_ANOTHER = 0.25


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
    """Says how two detections differ, if they do.

    With no `slack`, only a mask, a pose or an angle that is plainly another one differs.
    """
    left, top, right, bottom = box = found["box"]
    share = _PLAINLY_ANOTHER if slack is None else slack
    pixels = 1 + share * max(right - left, bottom - top) + _COORDINATE_ROUNDING * max(box)
    for key, value in wanted.items():
        if key in _EXTRAS and key in found:
            try:
                difference = _EXTRAS[key](value, found[key], share, pixels)
            except (ValueError, TypeError, LookupError, OverflowError):  # An example is any JSON.
                difference = f"'{key}' has another form than {shown(value)}"
        elif slack is not None or key in _EXTRAS:
            difference = first_difference({key: value}, found, pixels if key == "box" else share)
        else:
            continue
        if difference:
            return difference
    return None


def _other_mask(wanted: Any, found: Any, share: float, pixels: float) -> str | None:
    if list(wanted["size"]) != list(found["size"]):
        return f"'mask' has the size {shown(found['size'])}, not {shown(wanted['size'])}"
    apart, area = area_between(wanted, found), max(mask_area(wanted), mask_area(found))
    # Rounding moves the outline, which is much of a small mask.
    is_same = apart <= 2 * share * area + 2 * math.sqrt(area) + pixels
    return None if is_same else f"'mask' differs in {apart} pixels, and covers {area}"


def _other_keypoints(wanted: Any, found: Any, share: float, pixels: float) -> str | None:
    if len(wanted) != len(found):
        return f"there are {len(found)} key points, not {len(wanted)}"
    for number, (ours, theirs) in enumerate(zip(wanted, found, strict=True)):
        limits = zip(ours, theirs, (pixels, pixels, share), strict=False)
        if len(ours) > len(theirs) or any(abs(one - other) > most for one, other, most in limits):
            return f"key point {number} is {shown(theirs)}, not {shown(ours)}"
    return None


def _other_angle(wanted: Any, found: Any, share: float, pixels: float) -> str | None:
    # Half a turn gives the same box.
    is_same = abs(math.remainder(wanted - found, math.pi)) <= share
    return None if is_same else f"'angle' is {shown(found)}, not {shown(wanted)}"


_EXTRAS = {"mask": _other_mask, "keypoints": _other_keypoints, "angle": _other_angle}


def _area(box: Sequence[float]) -> float:
    left, top, right, bottom = box
    return max(right - left, 0) * max(bottom - top, 0)
