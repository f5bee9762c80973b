"""Reads a model's settings from the files that its own library saved.

Each family's `published` has two functions: `task_of(model)` names the model's task if it is one
of the family's, and `choices(model, task)` gives nothing for a model that is not the family's.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from onnx import ModelProto

from enginesmith.core.errors import InvalidInput
from enginesmith.options.build import NO_TASK
from enginesmith.tasks import optional_parts

UNSTATED = "the default, as no file states it"


class PublishedFiles(Protocol):
    """The files of a folder, or of a repository on the Hub."""

    @property
    def location(self) -> str: ...

    def fetch(self, path: str, /) -> Path: ...

    def beside(self, graph: str, name: str) -> str | None:
        """Finds a file in the graph's own folder, or in the nearest one above it."""

    def document(self, path: str | None) -> Any:
        """Reads a JSON file. None gives an empty object."""

    def export(self) -> str:
        """Says how to export the model to ONNX."""


@dataclass(frozen=True)
class Choice:
    """An option that the files settle, as the command line reports it."""

    # Or what a remark is about, where no option serves.
    option: str
    # None leaves it to the service.
    value: str | Path | None
    shown: str
    origin: str

    @classmethod
    def of(cls, option: str, value: object, origin: str | None) -> "Choice":
        return cls(option, str(value), str(value), origin or "the graph")


class PublishedModel:
    """One ONNX file, with the files around it."""

    def __init__(
        self,
        files: PublishedFiles,
        graph: str,
        model: ModelProto,
        stated: Mapping[str, str],
        scratch: Path,
    ) -> None:
        self.files = files
        self.graph = graph
        # The options and files that the user gave, which win over the model's.
        self.stated = stated
        # For files that are made for the upload.
        self.scratch = scratch
        weights = {tensor.name for tensor in model.graph.initializer}
        # Their shapes, in which a free size is its name.
        self.inputs: dict[str, list[int | str]] = {
            value.name: [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]
            for value in model.graph.input
            if value.name not in weights
        }
        self.outputs = {value.name for value in model.graph.output}
        self.config_path, self.config = self.read("config.json")

    def read(self, name: str) -> tuple[str | None, Any]:
        """Returns the path and content of a JSON file, or None and an empty object."""
        path = self.files.beside(self.graph, name)
        return path, self.files.document(path)

    def labels(self) -> Iterator[Choice]:
        """Writes the names of the classes to a labels file, unless they are only placeholders."""
        given = self.config.get("id2label") or dict(enumerate(self.config.get("label_names", ())))
        names = {int(index): " ".join(str(name).split()) for index, name in given.items()}
        if any(name != f"LABEL_{index}" for index, name in names.items()):
            labels = [names.get(index) or str(index) for index in range(max(names) + 1)]
            (path := self.scratch / "labels.txt").write_text("\n".join(labels), encoding="utf-8")
            shown = f"{len(labels)}: {', '.join(labels[:3])}{', ...' * (len(labels) > 3)}"
            yield Choice("labels", path, shown, str(self.config_path))


def read_choices(model: PublishedModel) -> list[Choice]:
    """Returns a choice for each option that the files settle and the user left open."""
    readers = list(optional_parts("published"))
    found = (task for reader in readers if (task := reader.task_of(model)))
    task = model.stated.get("task", "").strip().lower() or next(found, None)
    if task == NO_TASK:
        return []
    of_families = (own for reader in readers if (own := list(reader.choices(model, task))))
    choices = next(of_families, [])
    if task:
        choices.insert(0, Choice.of("task", task, model.config_path))
    elif not choices:
        choices.append(Choice("task", None, "none: requests send tensors", UNSTATED))
    has_classes = "logits" in model.outputs or "pretrained_cfg" in model.config
    if has_classes and all(choice.option != "labels" for choice in choices):
        choices += model.labels()
    return [choice for choice in choices if choice.option not in model.stated]


def architecture(config: dict[str, Any]) -> str:
    """Returns the class that a config.json names, such as BertForSequenceClassification."""
    return str((config.get("architectures") or [""])[0])


def unservable(problem: str) -> InvalidInput:
    return InvalidInput(problem, "invalid_command")
