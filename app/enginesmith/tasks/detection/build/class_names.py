"""Reads the class names that an exporter left in a model's metadata."""

from enginesmith.core.labels import MAX_LABEL_BYTES
from enginesmith.doctor.diagnosis.metadata import read_literal

# Ultralytics' key, and Hugging Face's.
NAME_KEYS = ("names", "id2label")


def parse_names(text: str) -> list[str] | None:
    """Reads a list, or a map from each index, as JSON or a Python literal. It evaluates nothing."""
    names = read_literal(text.lstrip("\ufeff").strip()) if len(text) <= MAX_LABEL_BYTES else None
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list | tuple) or not all(type(name) in (str, int) for name in names):
        return None
    # Postgres keeps no NUL, and JSON no half of a surrogate pair.
    return [str(name).replace("\0", "").encode(errors="replace").decode() for name in names] or None
