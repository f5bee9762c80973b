"""The protocol's versions are strings."""

from enginesmith.errors import unknown_version


def parse_version(model: str, text: str | None) -> int | None:
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise unknown_version(model[:80], text)
    return None if text is None else int(text)
