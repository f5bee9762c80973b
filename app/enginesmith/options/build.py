"""Joins the engine's options and those of every task family into `BuildOptions`."""

from dataclasses import dataclass
from typing import Literal

from enginesmith.core.options.declaration import OptionGroup, option, options_of
from enginesmith.options.engine import EngineOptions, TrtexecShapes
from enginesmith.tasks import FAMILIES, import_part

_OF_FAMILIES = [import_part(family, "options").OPTIONS for family in FAMILIES]
GROUPS: tuple[type[OptionGroup], ...] = (EngineOptions, *_OF_FAMILIES)
_TASKS = {task: label for group in GROUPS for task, label in group.TASKS.items()}
# A folder's files may suggest a task, and this declines it. A build stores it as None.
NO_TASK = "none"


@dataclass(frozen=True, kw_only=True)
class BuildOptions(*_OF_FAMILIES, EngineOptions):  # type: ignore[misc]
    """What a build stores. Each field has a default, so rows from before it existed still load."""

    task: Literal[*_TASKS, NO_TASK] | None = option(  # type: ignore[valid-type]
        "What the model does",
        "With a task, requests send text or pictures, and get vectors, scores, entities or boxes. "
        "With none, they send tensors.",
        shown_as={"": "None", **_TASKS, NO_TASK: "Tensors only"},
    )


SHAPE_OPTIONS = options_of(TrtexecShapes)
# Both are by name, in the order in which help and forms show them.
BUILD_OPTIONS = options_of(EngineOptions) | SHAPE_OPTIONS | options_of(BuildOptions)
FILE_OPTIONS = {file.name: file for group in GROUPS for file in group.FILES}
