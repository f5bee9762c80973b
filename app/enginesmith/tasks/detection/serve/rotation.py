"""Handles rotated boxes. Each is an upright box, turned clockwise about its centre by an angle."""

import numpy as np

from enginesmith.core.tensors import Array
from enginesmith.system.threads import give_way
from enginesmith.tasks.pictures.serve.fitting import Placement

_ROWS_AT_ONCE = 128
_TINY = 1e-7


def suppress_rotated(boxes: Array, angles: Array, classes: Array, iou: float) -> Array:
    """Drops each box that overlaps a better one of its class, as YOLO does. Returns those kept.

    The boxes come best first. Their overlap is ProbIoU, with which these models are trained.
    """
    blobs, is_kept = _as_gaussians(boxes, angles), np.ones(len(boxes), bool)
    for one in np.unique(classes):
        members = np.flatnonzero(classes == one)
        for start in range(0, len(members), _ROWS_AT_ONCE):
            give_way()
            end = start + _ROWS_AT_ONCE
            worse, better = members[start:end, None], members[None, :end]
            overlaps = _overlap(blobs[:, worse], blobs[:, better]) > iou
            is_kept[worse[:, 0]] = ~(overlaps & (better < worse)).any(1)
    return np.flatnonzero(is_kept)


def place_rotated(boxes: Array, angles: Array, placement: Placement) -> tuple[Array, Array, Array]:
    """Returns corners and angles in the picture, and whether each box reaches into it.

    The boxes are not cut at the picture's edges, as that would move their centres.
    """
    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2 - placement.offset) / placement.scale
    cos, sin = np.cos(angles), np.sin(angles)
    # A picture that was stretched has its sides point elsewhere.
    along = np.stack([cos, sin], 1) / placement.scale
    across = np.stack([-sin, cos], 1) / placement.scale
    halves = (boxes[:, 2:] - boxes[:, :2]) / 2
    reach = np.abs(along) * halves[:, :1] + np.abs(across) * halves[:, 1:]
    is_shown = ((centres + reach > 0) & (centres - reach < placement.picture) & (halves > 0)).all(1)
    halves = halves * np.stack([np.hypot(*along.T), np.hypot(*across.T)], 1)
    turn = np.arctan2(cos * along[:, 1] - sin * along[:, 0], cos * along[:, 0] + sin * along[:, 1])
    return np.hstack([centres - halves, centres + halves]), angles + turn, is_shown


def _as_gaussians(boxes: Array, angles: Array) -> Array:
    """Returns the mean and covariance of the points in each box, as rows of x, y, xx, yy and xy."""
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
    wide, high = (boxes[:, 2:] - boxes[:, :2]).T ** 2 / 12
    cos, sin = np.cos(angles), np.sin(angles)
    xx, yy = wide * cos**2 + high * sin**2, wide * sin**2 + high * cos**2
    return np.stack([x, y, xx, yy, (wide - high) * cos * sin])


def _overlap(one: Array, other: Array) -> Array:
    """Returns one less the Hellinger distance of two Gaussians."""

    def determinant(covariance: Array) -> Array:
        return np.asarray(np.maximum(covariance[0] * covariance[1] - covariance[2] ** 2, _TINY))

    dx, dy = one[:2] - other[:2]
    xx, yy, xy = mean = (one[2:] + other[2:]) / 2
    spread = determinant(mean)
    apart = np.maximum(yy * dx**2 - 2 * xy * dx * dy + xx * dy**2, 0) / spread
    alike = np.sqrt(np.sqrt(determinant(one[2:]) * determinant(other[2:])) / spread)
    return np.asarray(1 - np.sqrt(np.maximum(1 - alike * np.exp(-apart / 8), 0)))
