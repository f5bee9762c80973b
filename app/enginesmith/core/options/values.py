"""Reads the values of options as people type them. Each function names the option that is wrong."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from enginesmith.core.errors import InvalidInput

T = TypeVar("T")

_QUOTES = "'\""
_SWITCHES = {"true": True, "1": True, "yes": True, "on": True}
_SWITCHES |= {"false": False, "0": False, "no": False, "off": False}
_LIMITS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to"}


def invalid_option(option: str, problem: str) -> InvalidInput:
    # A command line can hold bytes that are not text, which no JSON reply could carry.
    option, problem = (text.encode(errors="replace").decode() for text in (option, problem))
    return InvalidInput(f"Option '{option}': {problem}", "invalid_option", option=option)


def plain_name(typed: str) -> str:
    """Makes `max_length` of ` Max-Length`."""
    return typed.strip().lower().replace("-", "_")


def stated(value: object) -> object:
    """Strips text of its spaces and BOM. An empty value counts as not given, and becomes None."""
    value = value.lstrip("\ufeff").strip() if isinstance(value, str) else value
    return None if value in ("", {}, "{}") else value


def parse_switch(option: str, value: object) -> bool:
    switch = _SWITCHES.get(str(value).strip().lower())
    if switch is None:
        raise invalid_option(option, f"'{str(value)[:40]}' is neither true nor false.")
    return switch


def parse_choice(option: str, value: object, choices: Sequence[str]) -> str:
    word = str(value).lower()
    if word not in choices:
        raise invalid_option(option, f"'{word[:40]}' is not one of {', '.join(choices)}.")
    return word


def parse_number(option: str, value: object, kind: Any) -> Any:
    """Reads an int or a float, within the limits that `kind` is annotated with."""
    with suppress(ValueError):
        text = str(value)
        if text.isascii() and math.isfinite(number := float(text)):
            return msgspec.convert(number, kind, strict=False)
    schema = msgspec.json.schema(kind)
    noun = "a whole number" if schema["type"] == "integer" else "a number"
    limits = (f"{word} {schema[key]}" for key, word in _LIMITS.items() if key in schema)
    raise invalid_option(option, f"it must be {' '.join([noun, *limits])}.")


def parse_json(option: str, value: object, kind: Any, example: str) -> Any:
    """Reads JSON text, or a value that came as JSON, as `kind`."""
    try:
        if isinstance(value, str):
            return msgspec.json.decode(value, type=kind, strict=False)
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise invalid_option(option, f"{str(error)[:300]}. Write it like {example}") from None


def is_object(value: object) -> bool:
    return isinstance(value, dict) or str(value).startswith("{")


def parse_object(
    option: str, value: object, example: str, parse_value: Callable[[str], T]
) -> dict[str, T]:
    """Reads what `parse_pairs` gave, in the JSON form that a build reports it in."""
    items = parse_json(option, value, dict[str, Any], example).items()
    try:
        return {
            name: parse_value(":".join(map(str, item)) if isinstance(item, list) else str(item))
            for name, item in items
        }
    except ValueError as error:
        raise invalid_option(option, f"{error}. Write it like {example}") from None


def parse_pairs(
    option: str, text: str, separator: str, example: str, parse_value: Callable[[str], T]
) -> dict[str, T]:
    """Reads `name<separator>value,...`. A name may be quoted, and may hold the separator."""
    pairs: dict[str, T] = {}
    for entry in _split_entries(text):
        name, _, value = entry.rpartition(separator)
        name = _unquote(name)
        try:
            if not name:
                raise ValueError("it has no name")
            parsed = parse_value(_unquote(value))
        except ValueError as error:
            problem = f"cannot read '{entry[:200]}': {error}. Write it like {example}"
            raise invalid_option(option, problem) from None
        if pairs.setdefault(name, parsed) != parsed:
            raise invalid_option(option, f"'{name[:200]}' is given twice, differently. Keep one.")
    return pairs


def _split_entries(text: str) -> list[str]:
    text = text.strip()
    if text and text[0] in _QUOTES and text.count(text[0]) == 2:
        text = _unquote(text)
    entries = re.findall(r"""(?:'[^']*'|"[^"]*"|[^,\n])+""", text)
    return [entry.strip() for entry in entries if entry.strip()]


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in _QUOTES else text
