"""Reads a request's texts, and turns them into rows of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.system.settings import Settings
from enginesmith.tasks.serving import SentInput
from enginesmith.tasks.text.spec import TEXT_INPUT, Side, TextModel
from enginesmith.tasks.text.tokenizer import Text, Tokenizer, Tokens, too_long

# A sentence is tokenized in less of the event loop's time than handing it to a thread takes.
_INLINE_CHARACTERS = 512


@dataclass(slots=True)
class Texts(SentInput):
    """Holds either all texts and pairs, or all lists of token ids."""

    items: Sequence[Text] | Sequence[list[int]]

    @property
    def is_one_short_text(self) -> bool:
        return len(self.items) == 1 and _characters(self.items[0]) <= _INLINE_CHARACTERS

    def check_size(self, settings: Settings) -> None:
        if not self.items:
            raise InvalidInput("The request has no text. Send at least one.", "empty_text")
        if len(self.items) > settings.max_texts:
            raise TooLarge(
                f"The request has {len(self.items)} texts, over the limit of {settings.max_texts} "
                "(ENGINESMITH_MAX_TEXTS). Send fewer at a time.",
                "too_many_texts",
            )

    def tokenize(self, tokenizer: Tokenizer, text: TextModel, cut: Side | None) -> list[Tokens]:
        """Cuts a long text at the end `cut`, or refuses it if that is None."""
        items: Any = self.items
        if isinstance(items[0], list):
            rows = [_given(n, ids, tokenizer, text, cut) for n, ids in enumerate(items)]
        else:
            rows = tokenizer.encode(items, text.max_length, cut)
        for index, row in enumerate(rows):
            if not row.ids:
                message = f"Text {index} has no tokens, and the model needs at least one."
                raise InvalidInput(message, "empty_text", index=index)
        return rows


def read_texts(strings: Any, most_bytes: int) -> Texts:
    """Reads the input `text`, and holds it to the limit on text."""
    items = texts_or_pairs(strings, TEXT_INPUT)
    parts = (part for item in items for part in ([item] if isinstance(item, str) else item))
    if sum(len(part.encode()) for part in parts) > most_bytes:
        raise text_too_large(most_bytes)
    return Texts(items)


def texts_or_tokens(value: str | list[Any], field: str) -> list[str] | list[list[int]]:
    """Reads OpenAI's forms: a text, a list of token ids, or a list of either."""
    items: list[Any] = [value] if isinstance(value, str) else value
    kinds = set(map(type, items))
    if len(kinds) > 1:
        message = f"'{field}' mixes texts and token ids. Send a list of one or of the other."
        raise InvalidInput(message, "invalid_request")
    return [items] if kinds == {int} else items


def texts_or_pairs(value: Any, field: str) -> list[Text]:
    texts: list[Text] = []
    for item in value if isinstance(value, list) else [value]:
        match item:
            case str(text) | [str(text)]:
                texts.append(text)
            case [str(first), str(second)]:
                texts.append((first, second))
            case _:
                raise InvalidInput(
                    f"Item {len(texts)} of '{field}' is neither a text nor a pair of texts. Write "
                    'it like ["a text", "another"], or [["a query", "a document"]].',
                    "invalid_request",
                )
    return texts


def text_too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The request's text is over the limit of {limit} bytes (ENGINESMITH_MAX_TEXT_BYTES). "
        "Send fewer or shorter texts at a time."
    )


def _characters(text: Text | list[int]) -> int:
    return len(text[0]) + len(text[1]) if isinstance(text, tuple) else len(text)


def _given(
    index: int, ids: list[int], tokenizer: Tokenizer, text: TextModel, cut: Side | None
) -> Tokens:
    """Checks and cuts the token ids that a client sent. No special tokens are added."""
    if len(ids) > text.max_length:
        if cut is None:
            raise too_long(index, text.max_length)
        ids = ids[: text.max_length] if cut == "right" else ids[-text.max_length :]
    if ids and not 0 <= min(ids) <= max(ids) <= tokenizer.highest_id:
        raise InvalidInput(
            f"Text {index} holds token ids outside this model's 0 to {tokenizer.highest_id}. "
            "Send the text itself. With LangChain, set check_embedding_ctx_length=False.",
            "value_out_of_range",
            index=index,
        )
    return Tokens(ids)
