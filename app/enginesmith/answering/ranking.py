"""The order of classes, for `top_k` and for the classification extension."""

import numpy as np

from enginesmith.core.tensors import Array, is_float


def best_indices(scores: Array, count: int) -> Array:
    """Returns the indices of the best scores along the last axis: largest first, equals by index,
    and NaN last."""
    # `~` reverses integers with no overflow.
    keys = -scores if is_float(scores.dtype) else ~scores
    return np.argsort(keys, kind="stable")[..., :count]
