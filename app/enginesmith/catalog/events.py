"""Who changed what, and when."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, insert, select

from enginesmith.catalog.database import Database
from enginesmith.catalog.tables import as_record, events, keys
from enginesmith.catalog.visibility import is_visible
from enginesmith.core.errors import Unauthorized
from enginesmith.core.keys import CALLER
from enginesmith.system.logs import REQUEST_ID


@dataclass(frozen=True)
class Event:
    id: int
    time: datetime
    key: str | None
    request_id: str | None
    action: str
    model: str | None
    version: int | None
    details: dict[str, Any]


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, action: str, model: str) -> None:
        """Records a change to one host, which has no transaction to join."""
        with self._database.write() as connection:
            record(connection, action, model)

    def page(
        self, limit: int, before: int | None, model: str | None, key: str | None
    ) -> list[Event]:
        """Returns a page of events, newest first.

        Those of keys have no model, so a limited key sees none of them.
        """
        query = select(events).where(is_visible(events.c.model))
        if before is not None:
            query = query.where(events.c.id < before)
        if model is not None:
            query = query.where(events.c.model == model)
        if key is not None:
            query = query.where(events.c.key == key)
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(events.c.id.desc()).limit(limit))
            return [as_record(Event, row) for row in rows]


def record(
    connection: Connection,
    action: str,
    model: str | None = None,
    version: int | None = None,
    /,
    **details: object,
) -> None:
    """Records an event in the change's own transaction, so that there is never one without the
    other.

    That also stops a key that was revoked after its request began, as during a long upload.
    """
    caller = CALLER.get()
    stored = select(keys.c.name).filter_by(digest=caller.digest)
    if caller.is_in_catalog and not connection.scalar(stored):
        raise Unauthorized("This key has been revoked. Nothing was changed.")
    connection.execute(
        insert(events).values(
            time=datetime.now(UTC),
            key=caller.name,
            request_id=REQUEST_ID.get(None) or None,
            action=action,
            model=model,
            version=version,
            details=details,
        )
    )
