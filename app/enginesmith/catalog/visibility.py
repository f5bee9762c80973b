"""Keeps a limited key's queries to its own models."""

from sqlalchemy import ColumnElement, true

from enginesmith.core.keys import CALLER


def is_visible(model: ColumnElement[str]) -> ColumnElement[bool]:
    """Not LIKE, which ignores letter case on SQLite alone."""
    caller = CALLER.get()
    return true() if caller.models is None else model.regexp_match(caller.names.pattern)
