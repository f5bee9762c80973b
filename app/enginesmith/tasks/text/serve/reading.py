"""Reads a request's texts, and turns them into rows of tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.fixes import advise, joined
from enginesmith.core.names import quoted
from enginesmith.system.settings import Settings
from enginesmith.tasks.serving import SentInput
from enginesmith.tasks.text.options import Side
from enginesmith.tasks.text.spec import TEXT_INPUT, TextModel, TextParameters
from enginesmith.tasks.text.tokenizer import Text, Tokenizer, Tokens, too_long

# A sentence is tokenized in less of the event loop's time than handing it to a thread takes.
_INLINE_CHARACTERS = 512
_EXAMPLE_PROMPTS = {"query": "query: "}
_SEND_TEXT = "Send the text itself. With LangChain, set check_embedding_ctx_length=False."


@dataclass(slots=True)
class Texts(SentInput):
    """Holds either all texts and pairs, or all lists of token ids."""

    items: Sequence[Text] | Sequence[list[int]]
    # The most tokens to read of each pair's second text.
    second_tokens: int | None = None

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

    def tokenize(
        self, tokenizer: Tokenizer, text: TextModel, asked: TextParameters
    ) -> list[Tokens]:
        """Gives each text its prompt and its row. Token ids go as they are."""
        items: Any = self.items
        cut, prompt = asked.cut(text), prompt_of(text, asked.prompt_name)
        if isinstance(items[0], list):
            if prompt and asked.prompt_name:
                message = "A prompt goes before text, and these are token ids. Send the text."
                raise InvalidInput(message, "invalid_request")
            rows = [_given(n, ids, tokenizer, text, cut) for n, ids in enumerate(items)]
        else:
            items = _prompted(prompt, items) if prompt else items
            rows = tokenizer.encode(items, text.max_length, cut, self.second_tokens)
            if prompt and "pooled" in text.inputs:
                count = tokenizer.prompt_length(prompt, text.max_length)
                rows = [row._replace(unpooled=count) for row in rows]
        for index, row in enumerate(rows):
            if not row.ids:
                message = f"Text {index} has no tokens, and the model needs at least one."
                raise InvalidInput(message, "empty_text", index=index)
        return rows


def prompt_of(text: TextModel, name: str | None) -> str:
    """Returns the prompt of that name or, with none, the default one."""
    name = (name or "").strip() or text.default_prompt
    if name is not None and name not in text.prompts:
        names = quoted(list(text.prompts)[:16])
        add = advise("It has none. Drop the name, or rebuild it with {}.", prompts=_EXAMPLE_PROMPTS)
        message = joined(
            f"The model has no prompt '{name[:80]}'.", f"Use {names}." if names else add
        )
        raise InvalidInput(message, "unknown_prompt")
    return text.prompts[name] if name else ""


def _prompted(prompt: str, texts: Sequence[Text]) -> list[Text]:
    # Thousands of pairs may share one long query.
    prefixed = functools.cache(prompt.__add__)
    return [prefixed(one) if isinstance(one, str) else (prefixed(one[0]), one[1]) for one in texts]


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
    if ids and not 0 <= min(ids) <= max(ids) <= tokenizer.highest_id:
        message = f"Text {index} holds token ids outside this model's 0 to {tokenizer.highest_id}."
        raise InvalidInput(f"{message} {_SEND_TEXT}", "value_out_of_range", index=index)
    if ids and (sign := _sign_of_other_tokenizer(ids, tokenizer, text.max_length)):
        message = f"Text {index} seems to hold another tokenizer's ids: {sign}."
        raise InvalidInput(f"{message} {_SEND_TEXT}", "foreign_token_ids", index=index)
    if len(ids) > text.max_length:
        if cut is None:
            raise too_long(index, text.max_length)
        ids = ids[: text.max_length] if cut == "right" else ids[-text.max_length :]
    return Tokens(ids)


def _sign_of_other_tokenizer(ids: list[int], tokenizer: Tokenizer, max_length: int) -> str | None:
    """Tells why ids are not the model's own. A client may have cut those, or padded them."""
    before, after = tokenizer.frame
    if ids[: len(before)] != before:
        return f"this model's begin with {before}"
    if before:
        return None
    if not set(after) <= set(ids) and len(ids) < max_length:
        return f"this model's end with {after}"
    text = ids[: ids.index(after[0])] if after and after[0] in ids else ids
    is_own = tokenizer.would_write(text[:max_length])
    return None if is_own else "this model's tokenizer would write their text otherwise"
