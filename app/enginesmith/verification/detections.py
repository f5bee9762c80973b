"""Compares detections as sets: near ties change their order, and thresholds their number."""

import math
from collections.abc import Mapping

import numpy as np

from enginesmith.core.tensors import Array, Arrays

# Where an engine keeps only its best candidates, this output has the place of each among all.
ANCHORS = "detection_anchors"
# The scores that they are picked by. Only the reference's answers have them.
ANCHOR_SCORES = "detection_head/anchor_scores"
# [N, prototypes, height, width]: what all the masks of a picture are mixed from.
PROTOTYPES = "detection_mask_prototypes"

_MOST_DETECTIONS = 10_000
# Of each output, for one detection. A mask has far more values than it takes to tell two apart.
_MOST_VALUES = 64
# Masks are filled with the lowest float, which would hide every other error. So values of one
# sign past this count as equal.
HUGE = 1e30


def at_picked_anchors(expected: Arrays, actual: Arrays) -> Arrays:
    """Cuts a reference that holds every anchor down to those that the engine kept."""
    if ANCHOR_SCORES not in expected or ANCHORS not in actual:
        return expected
    pictures, anchors = expected[ANCHOR_SCORES].shape
    if actual[ANCHORS].shape[:-1] != (pictures,):
        return expected
    picked = np.arange(pictures)[:, None], actual[ANCHORS].clip(0, anchors - 1)
    names = expected.keys() - {ANCHORS, ANCHOR_SCORES, PROTOTYPES}
    return expected | {name: expected[name][picked] for name in names}


def count_unmatched(
    name: str, expected: Arrays, actual: Arrays, limits: Mapping[str, float]
) -> tuple[int, int] | None:
    """Counts the detections in output `name` that have no match, and all of them.

    A detection is what the outputs in `limits` hold at one index: a box, its score and its label.
    None if the outputs cannot be read like that.
    """
    pairs = {other: _listed(expected[other], actual[other]) for other in limits}
    want, have = pairs[name]
    for depth in (2, 1):  # With a batch axis in front, or without.
        members = {
            other: (left, right)
            for other, (left, right) in pairs.items()
            if (left.shape[:depth], right.shape[:depth]) == (want.shape[:depth], have.shape[:depth])
            and left.shape[depth:] == right.shape[depth:]
        }
        if name not in members or min(want.ndim, have.ndim) < depth:
            continue
        has_values = depth == 1 or any(left.ndim > depth for left, _ in members.values())
        most = max(want.shape[depth - 1], have.shape[depth - 1])
        same_batch = want.shape[: depth - 1] == have.shape[: depth - 1]
        if has_values and same_batch and depth <= most <= _MOST_DETECTIONS:
            lefts, rights = ([_table(p[side], depth) for p in members.values()] for side in (0, 1))
            widths = [table.shape[-1] for table in lefts]
            limit = np.repeat([limits[other] for other in members], widths)
            pictures = zip(np.concatenate(lefts, -1), np.concatenate(rights, -1), strict=True)
            matched = sum(_count_matches(*picture, limit) for picture in pictures)
            return len(lefts[0]) * most - matched, len(lefts[0]) * most
    return None


def _listed(want: Array, have: Array) -> tuple[Array, Array]:
    """Puts detections on the first axis. NonZero lists its findings along the last axis."""
    is_turned = want.ndim == have.ndim == 2 and len(want) == len(have) > 1
    return (want.T, have.T) if is_turned and want.shape != have.shape else (want, have)


def _table(array: Array, depth: int) -> Array:
    """Reshapes detections as [pictures, detections, values], all finite: NaN matches NaN, and an
    infinity its like."""
    shape, width = array.shape, math.prod(array.shape[depth:])
    table = array.reshape(math.prod(shape[: depth - 1]), shape[depth - 1], width)
    table = table[..., :: -(-width // _MOST_VALUES) or 1].astype(np.float64).clip(-HUGE, HUGE)
    table[np.isnan(table)] = 2 * HUGE
    return table


def _count_matches(want: Array, have: Array, limit: Array) -> int:
    free = np.ones(len(have), bool)
    for detection in want:
        errors = np.abs(have - detection)
        if (near := np.flatnonzero(free & (errors <= limit).all(1))).size:
            free[near[errors[near].sum(1).argmin()]] = False
    return int((~free).sum())
