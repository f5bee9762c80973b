"""`top_k`: the highest-scoring classes of an output, with their labels."""

import math
from typing import Any, Literal, TypedDict

import numpy as np

from enginesmith.answering.ranking import best_indices
from enginesmith.answering.tensor_output import json_values
from enginesmith.core.errors import InvalidInput
from enginesmith.core.labels import class_axis
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays, is_float

Score = Literal["raw", "softmax"]

# Each is a Python object, made on the event loop.
MAX_CLASSES = 100_000


class RankedClass(TypedDict):
    index: int
    label: str | None
    score: float | Literal["NaN", "Infinity", "-Infinity"]


def ranked_outputs(signature: Signature, outputs: Arrays) -> list[str]:
    """Names the outputs that have labels or, failing that, those that hold scores."""
    ranked = [name for name in outputs if name in signature.labels]
    ranked = ranked or [name for name, one in outputs.items() if one.ndim and is_float(one.dtype)]
    if not ranked:
        message = "top_k needs an output that has labels, or float scores. Drop it."
        raise InvalidInput(message, "invalid_request")
    return ranked


def top_classes(array: Array, count: int, score: Score, labels: list[str]) -> Any:
    """Returns the best classes, nested like the axes before the classes."""
    scores: Array = array.reshape(array.shape[: (class_axis(array.shape) or 0) + 1])
    if math.prod(scores.shape[:-1]) * min(count, scores.shape[-1]) > MAX_CLASSES:
        message = f"A reply may list {MAX_CLASSES} classes. Lower top_k, or send fewer rows."
        raise InvalidInput(message, "too_many_classes")
    scores = scores.astype(np.float32 if scores.itemsize <= 4 else np.float64)
    indices = best_indices(scores, count)
    if score == "softmax" and scores.size:
        with np.errstate(invalid="ignore"):
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
    return _entries(indices, np.take_along_axis(scores, indices, -1), labels)


def _entries(indices: Array, scores: Array, labels: list[str]) -> list[RankedClass | list[Any]]:
    if indices.ndim > 1:
        return [_entries(*rows, labels) for rows in zip(indices, scores, strict=True)]
    return [
        {"index": index, "label": labels[index] if index < len(labels) else None, "score": score}
        for index, score in zip(indices.tolist(), json_values(scores), strict=True)
    ]
