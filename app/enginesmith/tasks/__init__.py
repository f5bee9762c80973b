"""Tasks let a model take text or pictures, and give answers that are more than tensors.

Each family of tasks is a folder with the same parts. A process imports only those that it needs:

- `options`: what an upload may state
- `spec`: the `Family`, with what a build stores and what a request may state
- `build`: adapts the graph, and judges its outputs
- `serve`: makes tensors of a request, and an answer of the outputs
- `published`, in some: reads the files of the model's own library
- `library`, in some: runs the model in that library, to export it and to learn its answers
"""

import importlib.util
from collections.abc import Iterator
from types import ModuleType

# The registry. A model belongs to the first family that claims it.
FAMILIES = (
    "detection",
    "picture_embedding",
    "text",
    "entities",
    "pictures",
)


def import_part(family: str, part: str) -> ModuleType:
    """Imports one part of a family's folder, such as `serve`."""
    return importlib.import_module(f"{__name__}.{family}.{part}")


def optional_parts(part: str) -> Iterator[ModuleType]:
    """Imports that part of each family that has it, in the registry's order."""
    for family in FAMILIES:
        if importlib.util.find_spec(f"{__name__}.{family}.{part}"):
            yield import_part(family, part)
