"""The input `text` of /infer."""

from collections.abc import Sequence
from typing import Any

from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.tasks.text.serve.reading import Texts, text_too_large, texts_or_pairs
from enginesmith.tasks.text.spec import NORM, TextModel


def sends_text(inputs: dict[str, Any], signature: Signature) -> bool:
    if signature.text is None or "text" not in inputs:
        return False
    first = inputs["text"]
    while isinstance(first, list) and first:
        first = first[0]
    # Some exports name their token ids so.
    return isinstance(first, str) or all(spec.name != "text" for spec in signature.inputs)


def read_texts(inputs: dict[str, Any], truncate: bool | None, most_bytes: int) -> Texts:
    if len(inputs) > 1:
        raise InvalidInput("Send either 'text' or the token tensors, not both.", "unknown_input")
    items = texts_or_pairs(inputs["text"], "text")
    parts = (part for item in items for part in ([item] if isinstance(item, str) else item))
    if sum(len(part.encode()) for part in parts) > most_bytes:
        raise text_too_large(most_bytes)
    return Texts(items, None if truncate is False else "right")


def text_outputs(text: TextModel, texts: Texts, asked: Sequence[str] | None) -> Sequence[str]:
    if text.task == "rerank" and any(isinstance(item, str) for item in texts.items):
        message = 'This model scores pairs. Write \'text\' like [["a query", "a document"]].'
        raise InvalidInput(message, "invalid_request")
    offered = [text.output, NORM] if text.normalize else [text.output]
    if not set(asked or ()) <= set(offered):
        message = f"For text, the outputs are {', '.join(offered)}. Send tokens to get others."
        raise InvalidInput(message, "unknown_output")
    return asked or offered[:1]
