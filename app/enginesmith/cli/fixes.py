"""Spells the options that a fix or an error names as flags."""

import shlex
from typing import Any

from enginesmith.options.build import BUILD_OPTIONS
from enginesmith.options.version import STAGE, VERSION_OPTIONS

_OPTIONS = (*BUILD_OPTIONS.values(), *VERSION_OPTIONS.values(), STAGE)
_SWITCHES = {option.name for option in _OPTIONS if option.is_switch}


def with_flags(parts: Any) -> str:
    """Joins a finding's `fix_parts`, or an error's `error_parts`."""
    return "".join(
        part if isinstance(part, str) else _as_flag(part["name"], part["value"]) for part in parts
    )


def _as_flag(name: str, value: str) -> str:
    flag = f"--{name.replace('_', '-')}"
    if name in _SWITCHES and value == "true":
        return flag
    return f"{flag} {shlex.quote(value.removeprefix('@'))}"
