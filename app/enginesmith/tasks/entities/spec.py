"""The family of models that find entities in a text."""

from dataclasses import dataclass
from typing import TypedDict

from enginesmith.tasks.entities.options import Aggregation
from enginesmith.tasks.family import Family
from enginesmith.tasks.text.spec import TextModel

# The field of a reply.
ENTITIES = "entities"


@dataclass(frozen=True)
class EntityModel(TextModel):
    aggregation: Aggregation = "simple"


class Entity(TypedDict):
    label: str
    score: float
    # In characters.
    start: int
    end: int
    text: str


FAMILY = Family(
    "entities",
    "finds entities",
    EntityModel,
    shown_as="text",
    answers={ENTITIES: list[list[Entity]]},
)
