"""The options of a model that takes text."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, get_args

from msgspec import Meta

from enginesmith.core.options.declaration import Option, OptionGroup, option
from enginesmith.core.options.values import invalid_option
from enginesmith.core.shapes import MAX_DIMENSION

TextTask = Literal["embed", "rerank", "classify"]
Pooling = Literal["mean", "cls", "last"]

TEXT_TASKS: tuple[TextTask, ...] = get_args(TextTask)


@dataclass(frozen=True)
class TextOptions(OptionGroup):
    TASKS: ClassVar = {task: f"{task.capitalize()} text" for task in TEXT_TASKS}
    FILES = (
        Option(
            "tokenizer",
            Path,
            "Tokenizer",
            "For text: the model's tokenizer.json.",
            tasks=TEXT_TASKS,
        ),
    )

    max_length: Annotated[int, Meta(ge=1, le=MAX_DIMENSION)] | None = option(
        "Most tokens",
        "Longer text is cut. By default, the most that the model and its profile take.",
        tasks=TEXT_TASKS,
    )
    pooling: Pooling | None = option(
        "Pooling",
        "How a text's tokens become one vector. By default the graph's own way, or the mean.",
        tasks=("embed",),
        shown_as={"mean": "Mean of the tokens", "cls": "First token", "last": "Last token"},
    )
    normalize: bool | None = option(
        "Unit vectors",
        "Whether vectors are scaled so that a dot product is the cosine. By default they are.",
        tasks=("embed",),
    )

    @property
    def text_task(self) -> TextTask | None:
        return next((task for task in TEXT_TASKS if task == self.task), None)

    def require_files(self, present: Collection[str]) -> None:
        if self.text_task and "tokenizer" not in present:
            problem = f"{self.task} takes text. Upload the model's tokenizer.json as 'tokenizer'."
            raise invalid_option("task", problem)


OPTIONS = TextOptions
