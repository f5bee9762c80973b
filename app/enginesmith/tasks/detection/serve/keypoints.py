"""Puts each object's key points in its picture's own pixels."""

import numpy as np

from enginesmith.core.tensors import Array
from enginesmith.tasks.pictures.serve.fitting import Placement


def place_keypoints(
    points: Array, scores: Array | None, placement: Placement
) -> list[list[list[float]]]:
    """Returns [x, y] or [x, y, score] for each. A point outside the picture moves to its edge."""
    placed = (np.nan_to_num(points).astype(np.float64) - placement.offset) / placement.scale
    parts = [placed.clip(0, placement.picture).round(2)]
    if scores is not None:
        parts.append(np.nan_to_num(scores).astype(np.float64).round(4)[..., None])
    return list(np.concatenate(parts, -1).tolist())
