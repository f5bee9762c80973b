"""The family of models that take text."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import numpy as np
from msgspec import Meta, Struct

from enginesmith.core.tensors import Array
from enginesmith.tasks.family import Family

TextTask = Literal["embed", "rerank", "classify"]
Pooling = Literal["mean", "cls", "last"]
# What a tokenizer gives a model.
TokenRole = Literal["ids", "mask", "types", "positions"]
# The end at which a long text is cut.
Side = Literal["left", "right"]
Activation = Literal["softmax", "sigmoid", "none"]

TEXT_TASKS: tuple[TextTask, ...] = get_args(TextTask)
# The name under which a request sends its texts.
TEXT_INPUT = "text"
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


class TextParameters(Struct, omit_defaults=True):
    truncate: (
        Annotated[bool, Meta(description="For text: false refuses one that is too long.")] | None
    ) = None
    truncation_direction: (
        Annotated[Side, Meta(description="For text: the end at which a long one is cut.")] | None
    ) = None
    dimensions: (
        Annotated[int, Meta(ge=1, le=2**31 - 1, description="For task=embed: cuts each vector.")]
        | None
    ) = None
    normalize: (
        Annotated[bool, Meta(description="For task=embed: whether vectors have unit length.")]
        | None
    ) = None

    @property
    def cut(self) -> Side | None:
        return None if self.truncate is False else self.truncation_direction or "right"


FAMILY = Family("text", "has a tokenizer", TextModel, TextParameters, shown_as="text")


def shares(logits: Array, activation: Activation) -> Array:
    """Turns logits of [texts, classes] into scores."""
    # In float32, the best documents would all score 1.
    logits = logits.astype(np.float64)
    if activation == "none":
        return logits
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))
