"""How a command ends when it cannot do its work."""

from enum import IntEnum
from pathlib import Path
from typing import Any

from enginesmith.cli.fixes import with_flags
from enginesmith.core.errors import ServiceError
from enginesmith.core.lines import undecodable_line


class Exit(IntEnum):
    FAILED = 1
    MISTAKE = 2
    UNAVAILABLE = 3
    NOT_FOUND = 4
    NOT_ALLOWED = 5
    INTERRUPTED = 130


class Failure(Exception):
    def __init__(self, status: Exit, message: str, code: str, /, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        # In the form of the service's own errors.
        self.body = details | {"error": message, "code": code}


def mistake(message: str) -> Failure:
    return Failure(Exit.MISTAKE, message, "invalid_command")


def not_utf8(error: UnicodeDecodeError, source: Path | str, lines_before: int = 0) -> Failure:
    """Names the line at fault. `lines_before` were read ahead of the bytes that failed."""
    line = lines_before + undecodable_line(error)
    return mistake(f"Line {line} of {source} is not UTF-8 text. Save it as UTF-8.")


_EXITS = {401: Exit.NOT_ALLOWED, 403: Exit.NOT_ALLOWED, 404: Exit.NOT_FOUND, 409: Exit.FAILED}
_HINTS = {
    "name_needed": "Use --name.",
    "unreachable": "--url or ENGINESMITH_URL names another.",
    "invalid_url": "Check --url.",
    "invalid_key": "Check --key.",
    "invalid_certificate": "Check --cacert.",
    "untrusted_certificate": "Give its CA as --cacert or ENGINESMITH_CACERT.",
}


def as_failure(error: ServiceError) -> Failure:
    """Words a refusal for the command line, whether the server or the command made it."""
    cause = with_flags(error.details.get("error_parts", [error.message]))
    message = f"{cause} {_HINTS.get(error.code, '')}".rstrip()
    if error.code in ("invalid_url", "invalid_key", "invalid_certificate", "untrusted_certificate"):
        return mistake(message)
    if error.status == 401:
        message = "The server needs a valid key. Give it as --key or ENGINESMITH_KEY."
    may_pass = error.status >= 500 or error.status in (408, 429)
    status = Exit.UNAVAILABLE if may_pass else _EXITS.get(error.status, Exit.MISTAKE)
    return Failure(status, message, error.code, **error.details)
