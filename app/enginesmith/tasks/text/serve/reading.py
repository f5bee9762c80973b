"""From a request's texts to rows of tokens."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from enginesmith.api.inference.call import Answer, Call
from enginesmith.api.inference.runner_client import deadline_passed
from enginesmith.api.services import Services
from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.system.settings import Settings
from enginesmith.system.threads import off_loop
from enginesmith.tasks.text.serve.batches import BATCH_TOKENS
from enginesmith.tasks.text.spec import TextModel
from enginesmith.tasks.text.tokenizer import Side, Text, Tokenizer, Tokens, too_long

# A sentence is tokenized in less of the event loop's time than handing it to a thread takes.
_INLINE_CHARACTERS = 512


@dataclass(slots=True)
class Texts:
    """Either all texts and pairs, or all lists of token ids."""

    items: Sequence[Text] | Sequence[list[int]]
    # The end at which a long one is cut. None refuses it.
    cut: Side | None = "right"

    def check_size(self, settings: Settings) -> None:
        if not self.items:
            raise InvalidInput("The request has no text. Send at least one.", "empty_text")
        if len(self.items) > settings.max_texts:
            raise TooLarge(
                f"The request has {len(self.items)} texts, over the limit of {settings.max_texts} "
                "(ENGINESMITH_MAX_TEXTS). Send fewer at a time.",
                "too_many_texts",
            )

    def tokenize(self, tokenizer: Tokenizer, text: TextModel) -> list[Tokens]:
        items: Any = self.items
        if isinstance(items[0], list):
            rows = [self._given(n, ids, tokenizer, text) for n, ids in enumerate(items)]
        else:
            rows = tokenizer.encode(items, text.max_length, self.cut)
        for index, row in enumerate(rows):
            if not row.ids:
                message = f"Text {index} has no tokens, and the model needs at least one."
                raise InvalidInput(message, "empty_text", index=index)
        return rows

    def _given(self, index: int, ids: list[int], tokenizer: Tokenizer, text: TextModel) -> Tokens:
        """Checks and cuts the token ids that a client sent. No special tokens are added."""
        if len(ids) > text.max_length:
            if self.cut is None:
                raise too_long(index, text.max_length)
            ids = ids[: text.max_length] if self.cut == "right" else ids[-text.max_length :]
        if ids and not 0 <= min(ids) <= max(ids) <= tokenizer.highest_id:
            raise InvalidInput(
                f"Text {index} holds token ids outside this model's 0 to {tokenizer.highest_id}. "
                "Send the text itself. With LangChain, set check_embedding_ctx_length=False.",
                "value_out_of_range",
                index=index,
            )
        return Tokens(ids)


class TextReader:
    """Makes one request's batches, and puts their outputs back in the order of its texts."""

    def __init__(self, services: Services, call: Call, texts: Texts) -> None:
        texts.check_size(services.settings)
        self._services, self._call, self._texts = services, call, texts
        self._places: list[int] | slice = []
        self._tokens = 0

    async def read(self, signature: Signature) -> Arrays | list[Arrays]:
        call, text = self._call, signature.text
        assert text is not None
        tokenizer, batcher = await self._services.tokenizers.of(signature)
        texts = self._texts
        if len(texts.items) == 1 and _characters(texts.items[0]) <= _INLINE_CHARACTERS:
            (row,) = texts.tokenize(tokenizer, text)
            self._places, self._tokens = slice(1), len(row.ids)
            return batcher.alone(row, call.profile)
        device = self._services.link.route(call.model, call.version, call.build)[1].device or "cpu"

        def prepare() -> list[Arrays]:
            rows = texts.tokenize(tokenizer, text)
            batches, self._places = batcher.batches(rows, call.profile, BATCH_TOKENS[device])
            self._tokens = sum(len(row.ids) for row in rows)
            return batches

        try:
            async with asyncio.timeout(call.deadline - time.monotonic()):
                batches = await off_loop(prepare)
        except TimeoutError:
            raise deadline_passed() from None
        return batches if len(batches) > 1 else batches[0]

    def put_in_order(self, answer: Answer) -> int:
        """Gives the number of tokens."""
        answer.outputs = {name: array[self._places] for name, array in answer.outputs.items()}
        return self._tokens


def texts_or_tokens(value: str | list[Any], field: str) -> list[str] | list[list[int]]:
    """OpenAI's forms: a text, a list of token ids, or a list of either."""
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
