"""The names that users give to models, profiles, keys and tags."""

import re
from collections.abc import Iterable

from enginesmith.core.errors import InvalidInput

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def require_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise InvalidInput(
            f"The name '{name[:80]}' is not valid. Use 1-64 letters, digits, '.', '_' or '-', "
            "starting with a letter or digit.",
            "invalid_name",
        )
    return name


def is_pipeline_file(name: str) -> bool:
    return name.lower().endswith(".py")


def quoted(names: Iterable[str]) -> str:
    """Lists names for a message, each in quotes."""
    return ", ".join(f"'{name}'" for name in names)
