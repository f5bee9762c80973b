"""The family of models that take text."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array
from enginesmith.tasks.family import Family
from enginesmith.tasks.text.options import Activation, Pooling, Side, TokenTask

# What a tokenizer gives a model. "pooled" is a mask that also hides the prompt.
TokenRole = Literal["ids", "mask", "types", "positions", "pooled"]

# The name under which a request sends its texts.
TEXT_INPUT = "text"
# sentence-transformers' own exports end in it, after any dense layers.
SENTENCE_OUTPUT = "sentence_embedding"
# The names under which libraries export a text's finished vector.
OWN_VECTORS = (SENTENCE_OUTPUT, "text_embeds")
POOLING_MASK = "pooling_mask"
EMBEDDING = "embedding"
# Each vector's length before it was normalised. It leaves the GPU only if a request names it.
NORM = "embedding_norm"


@dataclass(frozen=True)
class TextModel:
    task: TokenTask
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
    # The upload's output that is used. Release 0.2.0 did not store it.
    source: str | None = None
    # For `embed`. The vectors are cut to it after they are normalised.
    truncate_dim: int | None = None
    first_position: int = 0
    # If not 0, every text is padded to it.
    pad_length: int = 0
    # None stands for the tokenizer's.
    pad_id: int | None = None
    truncation_side: Side = "right"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None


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
    prompt_name: (
        Annotated[str, Meta(description="For text: which of the model's prompts goes before each.")]
        | None
    ) = None

    def cut(self, text: TextModel) -> Side | None:
        """Returns the end at which a long text is cut, or None if it is refused."""
        return None if self.truncate is False else self.truncation_direction or text.truncation_side


FAMILY = Family(
    "text",
    "has a tokenizer to embed, rank or classify text",
    TextModel,
    TextParameters,
    shown_as="text",
)


def takes_text(signature: Signature) -> bool:
    """Tells whether its family stored a `TextModel`."""
    return "tokenizer_sha256" in signature.task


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
