"""Triton's classification extension: an output's largest values, as strings."""

import numpy as np

from enginesmith.answering.ranking import best_indices
from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Shape, is_float

MAX_CLASSES = 2**18


def classify(array: Array, name: str, signature: Signature, count: int) -> tuple[Shape, list[str]]:
    """Lists the best classes as Triton's strings.

    As in Triton, all axes but the batch count as one, and values are not normalized.
    """
    if array.dtype.hasobject:
        message = f"Output '{name}' holds strings, and classification needs scores. Drop it."
        raise InvalidInput(message, "invalid_request")
    batch = array.shape[:1] if signature.batchable else ()
    rows = batch[0] if batch else 1
    scores = array.reshape(rows, array.size // rows if rows else 0)
    count = min(count, scores.shape[1])
    if rows * count > MAX_CLASSES:
        message = f"Classification gives at most {MAX_CLASSES} results. Ask for fewer classes."
        raise InvalidInput(message, "too_many_classes")
    if is_float(scores.dtype):
        scores = scores.astype(np.promote_types(scores.dtype, np.float32))
    form = "f" if is_float(scores.dtype) else "d"
    indices = best_indices(scores, count)
    values = np.take_along_axis(scores, indices, axis=1)
    labels = signature.labels.get(name, [])
    if len(labels) != scores.shape[1]:  # They name one axis, and these indices run over several.
        labels = []
    return (*batch, count), [
        f"{value:{form}}:{index}" + (f":{labels[index]}" if labels else "")
        for value, index in zip(values.ravel().tolist(), indices.ravel().tolist(), strict=True)
    ]
