"""Files that travel in JSON."""

import base64
import re
from contextlib import suppress

from enginesmith.core.errors import InvalidInput

_DATA_URL = re.compile(r"\s*data:[^,]{0,200},", re.IGNORECASE)


def from_base64(title: str, text: str, code: str = "invalid_input") -> bytes:
    """Decodes base64, also as a data: URL, in lines, URL-safe or unpadded."""
    with suppress(ValueError):  # The usual form takes half the time.
        return base64.b64decode(text, validate=True)
    prefix = _DATA_URL.match(text)
    digits = "".join(text[prefix.end() if prefix else 0 :].split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError:
        message = f"{title} is not base64. Encode the file's bytes; a path or URL is not fetched."
        raise InvalidInput(message, code) from None
