"""How a command ends when it cannot do its work."""

from enum import IntEnum
from typing import Any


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
