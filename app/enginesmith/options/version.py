"""The options of an upload that concern its version, and leave its engine as it is."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from enginesmith.core.names import NAME
from enginesmith.core.options.declaration import Option, option, options_of
from enginesmith.core.options.values import invalid_option, plain_name, stated

MAX_TAGS = 32
MAX_TAG_CHARACTERS = 256
MAX_VERSION = 999_999_999
MAX_USES = 64

_USE = re.compile(rf"({NAME.pattern})(?::([1-9][0-9]{{0,8}}))?")
_USES_EXAMPLE = "det,rec:3"
_TAGS_EXAMPLE = '{"commit": "3f2a9c"}'


def parse_tags(text: str) -> dict[str, str]:
    try:
        tags = json.loads(text)
    except (ValueError, RecursionError):
        tags = None
    if not (isinstance(tags, dict) and all(isinstance(value, str) for value in tags.values())):
        raise invalid_option("tags", f"write a JSON object of strings, like {_TAGS_EXAMPLE}.")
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


def parse_uses(text: str) -> dict[str, int | None]:
    """Reads a pipeline's models. None stands for the version that is live."""
    uses: dict[str, int | None] = {}
    text = re.sub(r'[][{}"]', " ", text)  # So a JSON list or object is read too.
    for item in filter(None, re.split(r"[,\s]+", re.sub(r"\s*:\s*", ":", text))):
        if not (found := _USE.fullmatch(item)):
            problem = f"'{item[:80]}' is not NAME or NAME:VERSION. Write it like {_USES_EXAMPLE}"
            raise invalid_option("uses", problem)
        version = int(found[2]) if found[2] else None
        if uses.setdefault(found[1], version) != version:
            raise invalid_option("uses", f"it names two versions of '{found[1]}'. Keep one.")
    if len(uses) > MAX_USES:
        raise invalid_option("uses", f"a pipeline may use {MAX_USES} models, not {len(uses)}.")
    return uses


@dataclass(frozen=True)
class VersionOptions:
    uses: dict[str, int | None] = option(
        "Uses",
        "For a pipeline, the models that it calls. A bare name is fixed to its live version.",
        default={},
        parse=lambda _, text: parse_uses(text),
        example=_USES_EXAMPLE,
    )
    tags: dict[str, str] = option(
        "Tags",
        "A JSON object of short strings.",
        default={},
        parse=lambda _, text: parse_tags(text),
        example=_TAGS_EXAMPLE,
    )
    version: Annotated[int, Meta(ge=1, le=MAX_VERSION)] | None = option(
        "Version number",
        "A number above every one that the name has had.",
        shown_as={"": "The next"},
    )
    if_changed: bool = option(
        "Only if changed", "Keeps the newest version if it has the same files and options.", False
    )


VERSION_OPTIONS = options_of(VersionOptions)
# A rebuild and a tuning take this one too.
STAGE = Option(
    "stage", bool, "Stage it", "It answers only requests that name it, until it is promoted.", False
)


def take_version_options(given: dict[str, Any]) -> VersionOptions:
    """Reads the version's options, and removes them from `given`."""
    return VersionOptions(**{name: _take(given, one) for name, one in VERSION_OPTIONS.items()})


def take_stage(given: dict[str, Any]) -> bool:
    """Reads `stage`, and removes it from `given`."""
    return bool(_take(given, STAGE))


def _take(given: dict[str, Any], wanted: Option) -> Any:
    spellings = [typed for typed in given if plain_name(typed) == wanted.name]
    values = [value for typed in spellings if (value := stated(given.pop(typed))) is not None]
    return wanted.read(values[-1]) if values else wanted.default
