"""From a text model's outputs to vectors and scores."""

import asyncio
import itertools
from collections.abc import Iterable

import numpy as np
import orjson

from enginesmith.api.codecs.tensor_output import to_json
from enginesmith.api.inference.call import Answer
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Array
from enginesmith.tasks.text.spec import NORM, TextModel, shares

# Of 1,024 floats each, these take a few milliseconds to write.
_ROWS_AT_ONCE = 64


def vectors(answer: Answer, normalize: bool | None, dimensions: int | None) -> Array:
    """With `normalize` None, they are as the model was uploaded to give them."""
    text, rows = _finite_rows(answer)
    if NORM in answer.outputs:
        rows = rows * answer.outputs[NORM]
    is_cut = dimensions is not None and dimensions < text.width
    rows = rows[:, :dimensions]
    if (text.normalize if normalize is None else normalize) and (is_cut or not text.normalize):
        rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return np.ascontiguousarray(rows)


def scores(answer: Answer, raw: bool = False) -> Array:
    """[texts, classes]"""
    text, rows = _finite_rows(answer)
    return shares(rows, "none" if raw else text.activation)


def ranking(answer: Answer, raw: bool = False) -> list[tuple[int, float]]:
    """Each document's place and score, best first. Of two classes, the second means relevant."""
    rows, text = scores(answer, raw), answer.signature.text
    if raw and text and text.activation == "softmax":
        rows = np.diff(rows)  # The log odds. The second logit alone would give another order.
    return sorted(enumerate(rows[:, -1].tolist()), key=lambda pair: -pair[1])


async def json_list(items: Iterable[object]) -> orjson.Fragment:
    """Written in steps, between which other requests are served."""
    remaining, parts = iter(items), []
    while step := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        parts.append(to_json(step)[1:-1])
        if len(step) == _ROWS_AT_ONCE:
            await asyncio.sleep(0)
    return orjson.Fragment(b"[%b]" % b",".join(parts))


def _finite_rows(answer: Answer) -> tuple[TextModel, Array]:
    text = answer.signature.text
    assert text is not None
    rows = answer.outputs[text.output].astype(np.float32, copy=False).reshape(-1, text.width)
    if not np.isfinite(rows).all():
        index = int(np.isfinite(rows).all(1).argmin())
        raise InvalidInput(
            f"The model's answer for text {index} is not a number. If it runs in fp16, build it "
            "again with that text's tokens in a sample, or with precision=model.",
            "inference_failed",
            index=index,
        )
    return text, rows
