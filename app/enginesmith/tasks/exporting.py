"""Runs a model in its own library, to export its graph and to learn its right answers.

A family may have a part `library`, whose `load(checkpoint)` returns a `LibraryModel`, or None for
another family's model. Only the command line imports those parts, as they need the extra `export`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith.core.errors import InvalidInput
from enginesmith.tasks import optional_parts
from enginesmith.tasks.published import PublishedModel, architecture

# PyTorch's. It is not imported here, so that this module loads without the extra.
Tensor = Any
# A request with its right reply, as the upload `examples` holds them.
Example = dict[str, Any]

TOWERS = ("text", "image")


@dataclass(frozen=True)
class Checkpoint:
    """A folder that holds only those of a model's files that a library may load."""

    folder: Path
    config: dict[str, Any]
    # sentence-transformers' list of them. Empty for any other library's model.
    modules: list[dict[str, Any]]
    # What the user stated, or empty.
    task: str = ""
    tower: str = ""
    trusts_code: bool = False

    @property
    def architecture(self) -> str:
        return architecture(self.config)

    @property
    def takes_pictures(self) -> bool:
        if self.tower:
            return self.tower == "image"
        names = ("preprocessor_config.json", "processor_config.json")
        has_processor = any((self.folder / name).exists() for name in names)
        return has_processor or bool(self.config.keys() & {"pretrained_cfg", "num_channels"})

    @property
    def model_options(self) -> dict[str, Any]:
        """Returns what `from_pretrained` needs to give a plain float32 model."""
        return {"dtype": "float32", "attn_implementation": "eager"}

    def load(self, kind: Any) -> Any:
        """Loads a tokenizer or a processor of transformers."""
        return kind.from_pretrained(self.folder, trust_remote_code=self.trusts_code)

    def load_model(self, kind: Any, subfolder: str = "") -> tuple[Any, bool]:
        """Loads a model of transformers, and tells whether its pooler has trained weights.

        The library fills missing weights with random numbers, so any others are refused.
        """
        model, report = kind.from_pretrained(
            self.folder / subfolder,
            trust_remote_code=self.trusts_code,
            output_loading_info=True,
            **self.model_options,
        )
        missing = sorted(report["missing_keys"])
        if needed := [name for name in missing if not name.startswith("pooler.")]:
            raise unexportable(
                f"Its files lack {len(needed)} weights of a {type(model).__name__}, such as "
                f"{needed[0]}, so its answers would be random. Save the whole trained model."
            )
        return model.eval(), not missing


@dataclass(frozen=True)
class Graph:
    """What to export."""

    # The torch.nn.Module that holds the weights.
    module: Any
    # Takes the inputs by name, and gives the outputs in their order.
    run: Callable[[dict[str, Tensor]], Sequence[Tensor]]
    inputs: dict[str, Tensor]
    outputs: Sequence[str]
    # The names of the free axes, which all inputs share.
    axes: dict[int, str]


class LibraryModel(ABC):
    """A model as its own library has loaded it."""

    # As people call it.
    library = "transformers"
    # Empty for a model that needs none.
    task = ""
    # The options with which a user asks for other answers than the library's.
    overridden_by: tuple[str, ...] = ()

    @abstractmethod
    def graph(self) -> Graph: ...

    @abstractmethod
    def save_settings(self, folder: Path) -> None:
        """Writes the files that `published` reads, with the defaults that the library adds."""

    @abstractmethod
    def examples(self, model: PublishedModel, options: Mapping[str, str]) -> Iterator[Example]:
        """Answers varied requests. `options` are the upload's, whether stated or chosen."""


def load_in_library(checkpoint: Checkpoint) -> LibraryModel:
    for library in optional_parts("library"):
        if model := library.load(checkpoint):
            assert isinstance(model, LibraryModel)
            return model
    raise unexportable(
        f"No task serves a {checkpoint.architecture or 'model of this kind'}. If it has a text or "
        "picture encoder, --task embed exports that. Or export it with torch.onnx.export, upload "
        "the file, and send tensors."
    )


def example(inputs: Mapping[str, Any], output: str, right: Tensor, **parameters: Any) -> Example:
    """Makes an example whose reply is one tensor."""
    reply = {"outputs": {output: {"data": right.tolist()}}}
    return {"request": {"inputs": inputs, **parameters}, "reply": reply}


def scores_output(model: PublishedModel) -> str:
    """Names the output that holds a classifier's scores."""
    return "logits" if "logits" in model.outputs else min(model.outputs)


def unexportable(problem: str) -> InvalidInput:
    return InvalidInput(problem, "export_failed")
