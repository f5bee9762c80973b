"""Turns a text model's outputs into vectors and scores."""

import numpy as np

from enginesmith.core.errors import InvalidInput
from enginesmith.core.fixes import advise, joined
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays
from enginesmith.tasks.text.spec import NORM, TextModel, TextParameters, shares


def as_asked(text: TextModel, outputs: Arrays, asked: TextParameters) -> Array:
    """Cuts and scales the engine's vectors."""
    rows = outputs[text.output]
    is_unit = text.normalize if asked.normalize is None else asked.normalize
    if text.normalize and not is_unit:
        rows = rows * outputs[NORM]
    rows = rows[:, : asked.dimensions]
    if is_unit and (rows.shape[1] < text.width or text.truncate_dim or not text.normalize):
        rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return np.ascontiguousarray(rows)


def scores(text: TextModel, outputs: Arrays, raw: bool = False) -> Array:
    """Returns a score for each text and class."""
    return shares(finite_rows(text, outputs), "none" if raw else text.activation)


def ranking(text: TextModel, outputs: Arrays, raw: bool = False) -> list[tuple[int, float]]:
    """Lists each document's place and score, best first. Of two classes, the second is relevant."""
    rows = scores(text, outputs, raw)
    if raw and text.activation == "softmax":
        rows = np.diff(rows)  # The log odds. The second logit alone would give another order.
    return sorted(enumerate(rows[:, -1].tolist()), key=lambda pair: -pair[1])


def class_names(text: TextModel, signature: Signature) -> list[str]:
    return signature.labels.get(text.output) or [f"LABEL_{n}" for n in range(text.width)]


def finite_rows(text: TextModel, outputs: Arrays) -> Array:
    """Returns a row for each text, for a protocol that has no way to write NaN."""
    rows = outputs[text.output].astype(np.float32, copy=False)
    rows = rows.reshape(len(rows), -1)
    if not np.isfinite(rows).all():
        index = int(np.isfinite(rows).all(1).argmin())
        raise InvalidInput(
            joined(
                f"The model's answer for text {index} is not a number.",
                advise(
                    "If it runs in fp16, build it again with that text's tokens in a sample, or "
                    "with {}.",
                    precision="model",
                ),
            ),
            "inference_failed",
            index=index,
        )
    return rows
