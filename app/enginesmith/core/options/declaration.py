"""Declares an option once, for the parser, the flags, the OpenAPI document and the console."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from functools import reduce
from operator import or_
from pathlib import Path
from types import NoneType
from typing import Any, ClassVar, Literal, get_args, get_origin

import msgspec

from enginesmith.core.options import values


@dataclass(frozen=True)
class Option:
    name: str
    # A bool, a Literal, a number with msgspec.Meta's limits, a str, or Path for a file.
    # Any other type is read as JSON, unless there is a `parse`.
    type: Any
    # What the console calls it.
    label: str
    # One or two sentences, which suit a flag as well as a form.
    help: str
    default: Any = None
    # If any, it is refused with other tasks, and the console hides it.
    tasks: tuple[str, ...] = ()
    # Takes the option's name, and its text or JSON value. It must accept its own result as JSON.
    parse: Callable[[str, Any], Any] | None = None
    # A JSON form that `parse` takes besides `type`.
    short_form: Any = None
    # A value, as people type it.
    example: str = ""
    # What the console shows for each of a Literal's words, and under "" while nothing is given.
    shown_as: Mapping[str, str] = field(default_factory=dict)
    # Further spellings of its flag.
    aliases: tuple[str, ...] = ()

    @property
    def is_switch(self) -> bool:
        """Says whether it is off unless it is named, so that its flag takes no value."""
        return self.type is bool and self.default is False

    @property
    def is_file(self) -> bool:
        return self.type is Path

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def description(self) -> str:
        return f"{self.help} Like {self.example}" if self.example else self.help

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def form_schema(self) -> dict[str, Any]:
        """Gives the JSON Schema of its field in a form, where structured values are text."""
        if self.is_file:
            return {"type": "string", "format": "binary"}
        if self.choices:
            return {"type": "string", "enum": list(self.choices)}
        schema = msgspec.json.schema(self.type)
        is_plain = schema.get("type") in ("boolean", "integer", "number", "string")
        return schema if is_plain else {"type": "string"}

    def read(self, value: object) -> Any:
        """Reads a form's text or a JSON value, or raises `invalid_option`."""
        if self.parse:
            return self.parse(self.name, value)
        if self.choices:
            return values.parse_choice(self.name, value, self.choices)
        if self.type is bool:
            return values.parse_switch(self.name, value)
        if self.type is str:
            return str(value)
        if self.form_schema()["type"] in ("integer", "number"):
            return values.parse_number(self.name, value, self.type)
        return values.parse_json(self.name, value, self.type, self.example)


def option(label: str, help: str, default: Any = None, **details: Any) -> Any:
    """Declares a dataclass's field as an option. `details` are further fields of `Option`."""
    metadata = {"label": label, "help": help, "default": default, **details}
    return field(default_factory=lambda: copy(default), metadata=metadata)


def options_of(declaring: Any) -> dict[str, Option]:
    """Gives the options that a dataclass declares, by name."""
    return {
        one.name: Option(one.name, _without_none(one.type), **one.metadata)
        for one in fields(declaring)
        if one.metadata
    }


def _without_none(annotation: Any) -> Any:
    members = get_args(annotation)
    if NoneType not in members:
        return annotation
    return reduce(or_, (member for member in members if member is not NoneType))


@dataclass(frozen=True)
class OptionGroup:
    """The base of the engine's options, and of each task family's. `BuildOptions` joins them."""

    # The values of `task` that the group serves, each with what the console calls it.
    TASKS: ClassVar[Mapping[str, str]] = {}
    # The files that an upload may bring for the group.
    FILES: ClassVar[tuple[Option, ...]] = ()

    task: str | None = None

    def check(self) -> None:
        """Refuses values that do not go together."""

    def require_files(self, present: Collection[str]) -> None:
        """Refuses values that need a file whose name is not among those `present`."""
