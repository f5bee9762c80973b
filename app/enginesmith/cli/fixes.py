"""Spells the options that a fix or an error names as flags."""

import shlex
from typing import Any


def with_flags(parts: Any) -> str:
    """Joins a finding's `fix_parts`, or an error's `error_parts`."""
    return "".join(
        part if isinstance(part, str) else _as_flag(part["name"], part["value"]) for part in parts
    )


def _as_flag(name: str, value: str) -> str:
    flag = f"--{name.replace('_', '-')}"
    return flag if value == "true" else f"{flag} {shlex.quote(value.removeprefix('@'))}"
