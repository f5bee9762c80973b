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
# Every task that has a tokenizer. The last has a family of its own, which builds on this one.
TokenTask = Literal[TextTask, "entities"]
Pooling = Literal["mean", "cls", "last"]
# The end at which a long text is cut.
Side = Literal["left", "right"]
Activation = Literal["softmax", "sigmoid", "none"]

TEXT_TASKS: tuple[TextTask, ...] = get_args(TextTask)
TOKEN_TASKS: tuple[TokenTask, ...] = get_args(TokenTask)

_Size = Annotated[int, Meta(ge=1, le=MAX_DIMENSION)]
_Index = Annotated[int, Meta(ge=0, le=MAX_DIMENSION)]
_Prompts = Annotated[
    dict[Annotated[str, Meta(min_length=1, max_length=128)], Annotated[str, Meta(max_length=4096)]],
    Meta(max_length=1024),
]


@dataclass(frozen=True)
class TextOptions(OptionGroup):
    TASKS: ClassVar = {
        "embed": "Embed text or pictures",
        "rerank": "Rerank text",
        "classify": "Classify text",
    }
    FILES = (
        Option(
            "tokenizer",
            Path,
            "Tokenizer",
            "For text: the model's tokenizer.json.",
            tasks=TOKEN_TASKS,
        ),
    )

    max_length: _Size | None = option(
        "Most tokens",
        "Longer text is cut. By default, the most that the model and its profile take.",
        tasks=TOKEN_TASKS,
    )
    pooling: Pooling | None = option(
        "Pooling",
        "How tokens become one vector. By default the graph's own way or, for text, the mean.",
        tasks=("embed",),
        shown_as={"mean": "Mean of the tokens", "cls": "First token", "last": "Last token"},
    )
    normalize: bool | None = option(
        "Unit vectors",
        "Whether vectors are scaled so that a dot product is the cosine. By default they are.",
        tasks=("embed",),
    )
    truncate_dim: _Size | None = option(
        "Values kept",
        "Keeps only the first values of each vector, after any scaling to unit length.",
        tasks=("embed",),
    )
    prompts: _Prompts = option(
        "Prompts",
        "A JSON object of names and prefixes. A request's prompt_name picks one.",
        default={},
        tasks=TEXT_TASKS,
        example='{"query": "query: "}',
    )
    default_prompt: str | None = option(
        "Default prompt", "The name of the prompt for requests that name none.", tasks=TEXT_TASKS
    )
    include_prompt: bool | None = option(
        "Pool the prompt",
        "Whether a prompt's tokens count in the pooling. By default they do.",
        tasks=("embed",),
    )
    activation: Activation | None = option(
        "Activation",
        "What turns logits into scores. By default a sigmoid for one, and a softmax for several.",
        tasks=("rerank", "classify"),
    )
    text_output: str | None = option(
        "Output to use",
        "The graph's output that holds the vectors or scores. By default, the model's own.",
        tasks=TOKEN_TASKS,
    )
    truncation_side: Side | None = option(
        "End to cut", "Where a long text is cut. By default, on the right.", tasks=TEXT_TASKS
    )
    first_position: _Index | None = option(
        "First position",
        "The first token's position_ids, which is 2 for RoBERTa. By default, as the graph shows.",
        tasks=TOKEN_TASKS,
    )
    pad_length: _Index | None = option(
        "Padded length",
        "Pads every text to this many tokens, as SigLIP needs. 0 turns that off.",
        tasks=TOKEN_TASKS,
    )
    pad_id: _Index | None = option(
        "Pad id", "The token that fills short rows. By default, the tokenizer's.", tasks=TOKEN_TASKS
    )

    @property
    def token_task(self) -> TokenTask | None:
        return next((task for task in TOKEN_TASKS if task == self.task), None)

    def check(self) -> None:
        if self.default_prompt is not None and self.default_prompt not in self.prompts:
            names = ", ".join(list(self.prompts)[:16]) or "none"
            problem = f"it must be one of the names in prompts, which has {names}."
            raise invalid_option("default_prompt", problem)

    def require_files(self, present: Collection[str]) -> None:
        takes_pictures = self.task == "embed" and getattr(self, "image", None)
        if self.token_task and not takes_pictures and "tokenizer" not in present:
            problem = f"{self.task} takes text. Upload the model's tokenizer.json as 'tokenizer'."
            other = " For pictures, state image." if self.task == "embed" else ""
            raise invalid_option("task", problem + other)


OPTIONS = TextOptions
