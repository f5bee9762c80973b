"""The options of a model that finds entities. It also takes the text family's for its tokens."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from enginesmith.core.options.declaration import OptionGroup, option

Aggregation = Literal["simple", "first", "average", "max"]


@dataclass(frozen=True)
class EntityOptions(OptionGroup):
    TASKS: ClassVar = {"entities": "Find entities in text"}

    aggregation: Aggregation | None = option(
        "Aggregation",
        "With simple, the default, each token has its own label. The others give a whole word one.",
        tasks=("entities",),
        shown_as={
            "simple": "Each token's own label",
            "first": "A word's first token",
            "average": "The mean of a word's tokens",
            "max": "A word's surest token",
        },
    )


OPTIONS = EntityOptions
