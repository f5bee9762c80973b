"""Finds the options in a fix that does not state them yet."""

import json
import re

from enginesmith.core.fixes import Fix, NamedOption, Part

_OPTION = re.compile(
    r"(?:-F (?=\w+=@))?\b(backend|precision|fallback|dynamic_batch|refit|tolerance|max_length"
    r"|profiles|image|pad|dims|opt_shapes|boxes|pooling|task|sample|labels)=([^\s]*[^\s.,:;])"
)
_FOR_REBUILDS = "backend precision fallback dynamic_batch tolerance max_length profiles"
_NEEDS_UPLOAD = re.compile(r"\bupload\b[^.]*$", re.IGNORECASE)


def read_words(fix: str) -> Fix:
    parts: list[Part] = []
    taken, searched, has_offer = 0, 0, False
    while found := _OPTION.search(fix, searched):
        searched, before = found.end(), fix[: found.start()]
        if found[2].startswith("{"):
            try:
                searched = json.JSONDecoder().raw_decode(fix, found.start(2))[1]
            except ValueError:
                continue
        is_enough = before.lower().endswith(("or use ", "or try ")) or not _NEEDS_UPLOAD.search(
            before
        )
        offered = not has_offer and found[1] in _FOR_REBUILDS.split() and is_enough
        parts += (before[taken:], NamedOption(found[1], fix[found.start(2) : searched], offered))
        taken, has_offer = searched, has_offer or offered
    return Fix((tuple(filter(None, (*parts, fix[taken:]))),))
