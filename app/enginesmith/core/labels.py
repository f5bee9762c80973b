"""The `labels` upload: a name for each class, one on each line."""

from collections.abc import Sequence
from pathlib import Path

from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.lines import split_lines, undecodable_line
from enginesmith.core.tensors import FREE, Shape, TensorSpec

MAX_LABEL_BYTES = 4 * 2**20


def read_labels(path: Path) -> list[str]:
    """Reads the labels. A blank line between two keeps its place: some data sets skip indices."""
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise TooLarge(f"The labels file is over the limit of {MAX_LABEL_BYTES} bytes.")
    try:
        text = "\n".join(split_lines(path.read_bytes())).rstrip()
    except UnicodeDecodeError as error:
        raise _invalid(f"is not UTF-8 text in line {undecodable_line(error)}") from None
    if "\0" in text:
        raise _invalid("is not UTF-8 text")
    if not text:
        raise _invalid("is empty")
    return text.split("\n")


def class_axis(shape: Shape) -> int | None:
    """Returns the last axis, past those of size 1 that pooling leaves: axis 1 of [N, 1000, 1,
    1]."""
    if not shape:
        return None
    longer = (axis for axis in reversed(range(1, len(shape))) if shape[axis] != 1)
    return next(longer, min(1, len(shape) - 1))


def is_classifier(outputs: Sequence[TensorSpec]) -> bool:
    """Tells whether each output is one list of scores for each row, which says nothing of
    places."""
    return all(
        class_axis(spec.shape) == min(1, len(spec.shape) - 1)
        and FREE not in spec.shape[1:]
        and "box" not in spec.name.lower()
        for spec in outputs
    )


def _invalid(problem: str) -> InvalidInput:
    message = f"The labels file {problem}. Save one label on each line, as UTF-8."
    return InvalidInput(message, "invalid_labels")
