"""One model of the sweep."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    name: str
    library: str
    covers: str
    # Saves the model in a folder. For a real model, its repository on the Hub.
    source: Callable[[Path], object] | str
    # Loads the model in its library, and gives questions with their right answers. See `judge`.
    questions: Callable[[str], list[dict]] | None = None
    flags: tuple[str, ...] = ()
    # For a model that must be refused: words that the message must hold.
    refusal: str = ""
    # What to upload within the folder, if not all of it.
    file: str = ""
