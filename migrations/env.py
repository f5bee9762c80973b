"""Run by `enginesmith migrate` with a connection, or by `alembic` with the usual settings."""

from typing import Any, Literal

from alembic import context
from sqlalchemy import Connection, TypeDecorator

from enginesmith.catalog import Catalog
from enginesmith.catalog.tables import metadata
from enginesmith.system.settings import load_settings


def render_item(kind: str, item: Any, _context: object) -> str | Literal[False]:
    """A migration must not import the package, whose records go on changing."""
    return f"sa.{item.impl!r}" if kind == "type" and isinstance(item, TypeDecorator) else False


def run(connection: Connection) -> None:
    context.configure(
        connection, target_metadata=metadata, render_as_batch=True, render_item=render_item
    )
    context.run_migrations()


if given := context.config.attributes.get("connection"):
    run(given)
else:
    with Catalog(load_settings()).database.write() as opened:
        run(opened)
