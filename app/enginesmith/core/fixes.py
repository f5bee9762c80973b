"""A fix names options as a form spells them. This reads them back, for a rebuild or as flags."""

import json
import re
import shlex
from collections.abc import Iterator

_OPTION = re.compile(
    r"(?:-F )?\b(backend|precision|fallback|dynamic_batch|refit|tolerance|max_length|profiles|image"
    r"|pad|dims|opt_shapes|boxes|pooling|task|sample|labels)=([^\s]*[^\s.,:;])"
)
# The others need a file, or a choice that only the model's owner can make.
_FOR_REBUILDS = (
    "backend",
    "precision",
    "fallback",
    "dynamic_batch",
    "tolerance",
    "max_length",
    "profiles",
)
_NEEDS_UPLOAD = re.compile(r"\bupload\b[^.]*$", re.IGNORECASE)


def options_in(fix: str) -> dict[str, str]:
    """The first remedy that needs no other file. Later ones are its alternatives."""
    for start, _, name, value in _mentions(fix):
        is_alternative = fix[:start].lower().endswith(("or use ", "or try "))
        if name in _FOR_REBUILDS and (is_alternative or not _NEEDS_UPLOAD.search(fix[:start])):
            return {name: value}
    return {}


def with_flags(fix: str) -> str:
    """In the command line's words."""
    for start, end, name, value in reversed(list(_mentions(fix))):
        flag = f"--{name.replace('_', '-')}"
        words = flag if value == "true" else f"{flag} {shlex.quote(value.removeprefix('@'))}"
        fix = fix[:start] + words + fix[end:]
    return fix


def _mentions(fix: str) -> Iterator[tuple[int, int, str, str]]:
    end = 0
    while found := _OPTION.search(fix, end):
        end = found.end()
        if found[2].startswith("{"):
            try:
                end = json.JSONDecoder().raw_decode(fix, found.start(2))[1]
            except ValueError:  # It shows a form, and is no value.
                continue
        yield found.start(), end, found[1], fix[found.start(2) : end]
