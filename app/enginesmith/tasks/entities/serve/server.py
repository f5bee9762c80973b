"""Serves a model that finds entities: reads each text whole, in as many windows as it takes."""

from collections.abc import Iterator

from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Array
from enginesmith.system.threads import give_way, off_loop_if
from enginesmith.tasks.entities.serve.comparer import EntityComparer
from enginesmith.tasks.entities.serve.grouping import entities_in, without_repeats
from enginesmith.tasks.entities.serve.windows import Window, windows_of
from enginesmith.tasks.entities.spec import ENTITIES, FAMILY, Entity
from enginesmith.tasks.serving import Inputs, Prepared, ServedModel, TaskAnswer, TaskRequest
from enginesmith.tasks.text.serve.answers import class_names, finite_rows
from enginesmith.tasks.text.serve.reading import Texts
from enginesmith.tasks.text.serve.server import TextServer
from enginesmith.tasks.text.spec import shares
from enginesmith.tasks.text.tokenizer import Tokens

# What a request holds for each character: at most one token, with its span and its place in a row.
_BYTES_PER_CHARACTER = 64


class EntityServer(TextServer):
    comparer = EntityComparer()

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._aggregation = FAMILY.stored(model.signature).aggregation
        self._labels = class_names(self.text, model.signature)

    async def prepare_texts(self, given: Texts, request: TaskRequest) -> Prepared:
        texts = [item for item in given.items if isinstance(item, str)]
        if len(texts) < len(given.items):
            message = 'This model takes single texts. Write \'text\' like ["a text", "another"].'
            raise InvalidInput(message, "invalid_request")
        if request.outputs or request.is_for_tensors or request.top_k:
            raise InvalidInput(
                "For text, this model answers with entities, in JSON. Drop outputs, top_k and any "
                "header for .npz, or send token tensors to get its scores.",
                "invalid_request",
            )
        request.hold(_BYTES_PER_CHARACTER * sum(map(len, texts)))
        tokenizer, _ = await self.tokenizing()
        is_long, skipped = not given.is_one_short_text, len(tokenizer.frame[0])

        def divide() -> tuple[list[list[Window]], Inputs, list[int]]:
            windows = []
            for index, text in enumerate(texts):
                give_way()
                windows.append(windows_of(index, text, tokenizer, self.text.max_length))
            rows = [tokenizer.with_specials(window.ids) for own in windows for window in own]
            # With no special tokens, an empty text still needs a row.
            rows = [row if row.ids else Tokens([tokenizer.pad_id]) for row in rows]
            return windows, *self.batched(rows, request)

        windows, inputs, places = await self.in_time(request, divide) if is_long else divide()

        def group(logits: Array) -> list[list[Entity]]:
            rows = (logits[place, skipped:] for place in places)
            return [self._entities(*pair, rows) for pair in zip(texts, windows, strict=True)]

        async def finish(answer: TaskAnswer) -> None:
            logits = answer.outputs[self.text.output]
            answer.fields[ENTITIES] = await off_loop_if(is_long, group, logits)
            answer.outputs, answer.is_interpreted = {}, True
            answer.tokens = sum(len(window.ids) for own in windows for window in own)

        return Prepared(inputs, [self.text.output], finish)

    def _entities(self, text: str, windows: list[Window], rows: Iterator[Array]) -> list[Entity]:
        """Takes one of `rows` for each window."""
        found: list[Entity] = []
        for window in windows:
            give_way()
            logits = next(rows)[: len(window.ids)]
            if window.ids:
                finite_rows(self.text, {self.text.output: logits[None]})
                scores = shares(logits, self.text.activation)
                found += entities_in(text, window, scores, self._labels, self._aggregation)
        return without_repeats(found) if len(windows) > 1 else found


SERVER = EntityServer
