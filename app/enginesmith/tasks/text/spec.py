"""What serving needs to know about a model that takes text."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from enginesmith.core.tensors import Array

TextTask = Literal["embed", "rerank", "classify"]
Pooling = Literal["mean", "cls", "last"]
# What a tokenizer gives a model.
TokenRole = Literal["ids", "mask", "types", "positions"]
Activation = Literal["softmax", "sigmoid", "none"]

TEXT_TASKS: tuple[TextTask, ...] = get_args(TextTask)
# sentence-transformers' own exports end in it, after any dense layers.
SENTENCE_OUTPUT = "sentence_embedding"
EMBEDDING = "embedding"
# Each vector's length before it was normalised. It leaves the GPU only if a request names it.
NORM = "embedding_norm"


@dataclass(frozen=True)
class TextModel:
    task: TextTask
    # In tokens, the special ones included.
    max_length: int
    inputs: dict[TokenRole, str]
    output: str
    # The size of a vector, or the number of classes.
    width: int
    tokenizer_sha256: str
    tokenizer_bytes: int
    # For `embed`. None where the uploaded graph pools by itself.
    pooling: Pooling | None = None
    normalize: bool = False
    # What turns the output into shares.
    activation: Activation = "none"


def shares(logits: Array, activation: Activation) -> Array:
    """Of [texts, classes]. In float32, the best documents would all score 1."""
    logits = logits.astype(np.float64)
    if activation == "none":
        return logits
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))
