"""Reads the settings of a model that finds entities from its library's files."""

from collections.abc import Iterator

from enginesmith.tasks.published import Choice, PublishedModel, architecture
from enginesmith.tasks.text.published import row_choices, takes_tokens


def task_of(model: PublishedModel) -> str | None:
    labels_tokens = architecture(model.config).endswith("ForTokenClassification")
    return "entities" if labels_tokens and takes_tokens(model) else None


def choices(model: PublishedModel, task: str | None) -> Iterator[Choice]:
    if task == "entities":
        yield from row_choices(model)
