"""Serves a model that takes text: tokenizes and batches it, and puts the outputs in order."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

from enginesmith.core.errors import InvalidInput, deadline_passed
from enginesmith.system.threads import off_loop
from enginesmith.tasks.serving import (
    Inputs,
    JpegDecoder,
    Prepared,
    SentInput,
    ServedModel,
    TaskAnswer,
    TaskRequest,
    TaskServer,
)
from enginesmith.tasks.text.serve.answers import as_asked
from enginesmith.tasks.text.serve.batches import BATCH_TOKENS, TokenBatcher
from enginesmith.tasks.text.serve.comparer import TextComparer
from enginesmith.tasks.text.serve.reading import Texts, read_texts
from enginesmith.tasks.text.spec import FAMILY, NORM, TEXT_INPUT, TextParameters
from enginesmith.tasks.text.tokenizer import Tokenizer, Tokens

T = TypeVar("T")

# By SHA-256. The builds of a model mostly share one, and it can take hundreds of megabytes.
_TOKENIZERS: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()


class TextServer(TaskServer):
    comparer = TextComparer()

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self.text = FAMILY.stored(model.signature)
        self._loaded: tuple[Tokenizer, TokenBatcher] | None = None
        self._loading = asyncio.Lock()

    async def prepare(self, request: TaskRequest, jpegs: JpegDecoder | None) -> Prepared:
        if (texts := self._texts(request.inputs)) is not None:
            texts.check_size(self.model.settings)
            return await self.prepare_texts(texts, request)
        asked = TextParameters(**request.parameters)
        if asked.dimensions or asked.normalize is not None or asked.prompt_name:
            raise InvalidInput(
                "dimensions, normalize and prompt_name only serve text. Send that, or drop them.",
                "invalid_request",
            )
        return await super().prepare(request, jpegs)

    async def prepare_texts(self, texts: Texts, request: TaskRequest) -> Prepared:
        asked = TextParameters(**request.parameters)
        self._check_vector_parameters(asked)
        shown = self._shown_outputs(request.outputs)
        inputs, places, tokens = await self._batches(texts, asked, request)

        async def finish(answer: TaskAnswer) -> None:
            outputs = {name: array[places] for name, array in answer.outputs.items()}
            if asked.dimensions or asked.normalize is not None:
                outputs[self.text.output] = as_asked(self.text, outputs, asked)
            answer.outputs, answer.tokens = {name: outputs[name] for name in shown}, tokens

        needs_norm = self.text.normalize and asked.normalize is False
        return Prepared(inputs, [*shown, self.text.output, *[NORM] * needs_norm], finish)

    def _texts(self, inputs: Mapping[str, SentInput]) -> Texts | None:
        """Returns the request's texts, or None if it sends token tensors."""
        if (sent := inputs.get(TEXT_INPUT)) is None:
            return None
        if isinstance(sent, Texts):
            return sent
        first = strings = sent.strings(TEXT_INPUT)
        while isinstance(first, list) and first:
            first = first[0]
        # Some exports name their token ids so.
        is_tensor = any(spec.name == TEXT_INPUT for spec in self.signature.inputs)
        if strings is None or (is_tensor and not isinstance(first, str)):
            return None
        if len(inputs) > 1:
            message = "Send either 'text' or the token tensors, not both."
            raise InvalidInput(message, "unknown_input")
        texts = read_texts(strings, self.model.settings.max_text_bytes)
        if self.text.task == "rerank" and any(isinstance(item, str) for item in texts.items):
            message = 'This model scores pairs. Write \'text\' like [["a query", "a document"]].'
            raise InvalidInput(message, "invalid_request")
        return texts

    def _check_vector_parameters(self, asked: TextParameters) -> None:
        if (asked.dimensions or asked.normalize is not None) and self.text.task != "embed":
            message = "dimensions and normalize only serve a model with task=embed. Drop them."
            raise InvalidInput(message, "invalid_request")
        if asked.dimensions and asked.dimensions > (width := self.text.width):
            message = f"dimensions is {asked.dimensions}, but this model's vectors have {width}."
            raise InvalidInput(message, "invalid_request")

    def _shown_outputs(self, asked: Sequence[str] | None) -> Sequence[str]:
        offered = [self.text.output, NORM] if self.text.normalize else [self.text.output]
        if not set(asked or ()) <= set(offered):
            message = f"For text, the outputs are {', '.join(offered)}. Send tokens to get others."
            raise InvalidInput(message, "unknown_output")
        return asked or offered[:1]

    async def _batches(
        self, texts: Texts, asked: TextParameters, request: TaskRequest
    ) -> tuple[Inputs, list[int] | slice, int]:
        """Returns the batches, the row of each text among theirs, and the number of tokens."""
        tokenizer, batcher = self._loaded or await self.tokenizing()
        if texts.is_one_short_text:
            (row,) = texts.tokenize(tokenizer, self.text, asked)
            return batcher.alone(row, request.profile), slice(1), len(row.ids)

        def work() -> tuple[Inputs, list[int], int]:
            rows = texts.tokenize(tokenizer, self.text, asked)
            return *self.batched(rows, request), sum(len(row.ids) for row in rows)

        return await self.in_time(request, work)

    def batched(self, rows: list[Tokens], request: TaskRequest) -> tuple[Inputs, list[int]]:
        """Returns the batches, and the place of each row among theirs."""
        assert self._loaded is not None
        tokens = BATCH_TOKENS[self.model.device]
        batches, places = self._loaded[1].batches(rows, request.profile, tokens)
        return batches if len(batches) > 1 else batches[0], places

    @staticmethod
    async def in_time(request: TaskRequest, work: Callable[[], T]) -> T:
        """Does work on a thread, and gives it up at the request's deadline."""
        try:
            async with asyncio.timeout(request.deadline - time.monotonic()):
                return await off_loop(work)
        except TimeoutError:
            raise deadline_passed() from None

    async def tokenizing(self) -> tuple[Tokenizer, TokenBatcher]:
        """Returns the tokenizer and the batcher. The first use reads the tokenizer's file."""
        if self._loaded:
            return self._loaded
        digest, size = self.text.tokenizer_sha256, self.text.tokenizer_bytes
        async with self._loading:
            tokenizer = _TOKENIZERS.get(digest)
            if tokenizer is None:
                tokenizer = await asyncio.to_thread(
                    lambda: Tokenizer(self.model.fetch(digest, size))
                )
            _TOKENIZERS[digest] = tokenizer
            pad_id = tokenizer.pad_id if self.text.pad_id is None else self.text.pad_id
            self._loaded = tokenizer, TokenBatcher(self.signature, self.text, pad_id)
            return self._loaded


SERVER = TextServer
