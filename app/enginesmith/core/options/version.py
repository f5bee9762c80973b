"""The fields of an upload that concern its version, and leave its engine as it is."""

import json
from dataclasses import dataclass, field
from typing import Any

from enginesmith.core.options.build import NAME, parse_switch
from enginesmith.core.options.shapes import invalid_option

MAX_TAGS = 32
MAX_TAG_CHARACTERS = 256
MAX_VERSION = 999_999_999


@dataclass(frozen=True)
class VersionOptions:
    tags: dict[str, str] = field(default_factory=dict)
    if_changed: bool = False
    # None is the next one.
    number: int | None = None


def take_version_options(given: dict[str, Any]) -> VersionOptions:
    """Removes them from `given`."""
    tags, if_changed, number = (_take(given, name) for name in ("tags", "if_changed", "version"))
    if number and not (number.isascii() and number.isdigit() and len(number) < 10 and int(number)):
        raise invalid_option("version", f"it must be a whole number from 1 to {MAX_VERSION}.")
    return VersionOptions(
        parse_tags(tags) if tags else {},
        parse_switch("if_changed", if_changed or "false"),
        int(number) if number else None,
    )


def take_stage(given: dict[str, Any]) -> bool:
    return parse_switch("stage", _take(given, "stage") or "false")


def parse_tags(text: str) -> dict[str, str]:
    try:
        tags = json.loads(text)
    except (ValueError, RecursionError):
        tags = None
    if not (isinstance(tags, dict) and all(isinstance(value, str) for value in tags.values())):
        raise invalid_option("tags", 'write a JSON object of strings, like {"commit": "3f2a9c"}.')
    if len(tags) > MAX_TAGS:
        raise invalid_option("tags", f"a version may have {MAX_TAGS}, not {len(tags)}.")
    for name, value in tags.items():
        if not NAME.fullmatch(name):
            raise invalid_option(
                "tags", f"'{name[:80]}' is not 1-64 letters, digits, '.', '_' or '-'."
            )
        if len(value) > MAX_TAG_CHARACTERS or not value.isprintable():
            problem = f"'{name}' must be one line of at most {MAX_TAG_CHARACTERS} characters."
            raise invalid_option("tags", problem)
    return tags


def _take(given: dict[str, Any], name: str) -> str:
    spellings = [raw for raw in given if raw.strip().lower().replace("-", "_") == name]
    values = [value for value in map(given.pop, spellings) if value is not None]
    return str(values[-1]).lstrip("\ufeff").strip() if values else ""
