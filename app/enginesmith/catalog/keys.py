"""Named keys. Only their hashes are kept."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection, delete, insert, select

from enginesmith.catalog.database import Database
from enginesmith.catalog.events import record
from enginesmith.catalog.tables import as_record, keys, revision
from enginesmith.core.errors import Conflict, NotFound
from enginesmith.core.keys import Key, Role, digest_of
from enginesmith.core.names import NAME

# Lets a secret scanner know one.
_PREFIX = "esk_"


@dataclass(frozen=True)
class KeyRecord:
    name: str
    role: Role
    models: tuple[str, ...] | None
    created_at: datetime


class Keys:
    def __init__(self, database: Database, environment_has_admin: bool) -> None:
        self._database = database
        self._environment_has_admin = environment_has_admin
        self._revision = -1

    def page(self, limit: int, after: str = "") -> list[KeyRecord]:
        """Returns a page of keys, by name."""
        query = select(keys).where(keys.c.name > after).order_by(keys.c.name).limit(limit)
        with self._database.read() as connection:
            return [as_record(KeyRecord, row) for row in connection.execute(query)]

    def read_if_changed(self) -> list[Key] | None:
        with self._database.read() as connection:
            current = connection.execute(select(revision.c.number)).scalar_one()
            found = None if current == self._revision else _all_keys(connection)
        self._revision = current
        return found

    def add(self, name: str, role: Role, models: tuple[str, ...] | None) -> tuple[KeyRecord, str]:
        """Makes a key, and returns it with its secret, which cannot be had again."""
        made, secret = (
            KeyRecord(name, role, models, datetime.now(UTC)),
            _PREFIX + secrets.token_urlsafe(32),
        )
        with self._database.change() as connection:
            if connection.scalar(select(keys.c.name).filter_by(name=name)):
                message = f"There is already a key '{name}'. Choose another name, or revoke it."
                raise Conflict(message, "key_exists")
            record(connection, "key_created", name=name, role=role, models=models)
            connection.execute(insert(keys).values(**vars(made), digest=digest_of(secret.encode())))
            self._require_manager(connection)
        return made, secret

    def revoke(self, name: str) -> None:
        with self._database.change() as connection:
            named = select(keys.c.name).filter_by(name=name)
            if not (NAME.fullmatch(name) and connection.scalar(named)):
                raise NotFound(
                    f"There is no key '{name[:80]}'. GET /keys lists them. One from the "
                    "environment goes when the service restarts without it.",
                    "unknown_key",
                )
            record(connection, "key_revoked", name=name)
            connection.execute(delete(keys).filter_by(name=name))
            self._require_manager(connection)

    def _require_manager(self, connection: Connection) -> None:
        """Refuses to leave no key that manages keys.

        The service would lock its owner out or, with no key left, let anyone in.
        """
        if not (self._environment_has_admin or any(k.manages_keys for k in _all_keys(connection))):
            raise Conflict(
                "That would leave no key that can manage keys. First make an admin key with no "
                "'models', or set ENGINESMITH_ADMIN_KEYS.",
                "no_admin_key",
            )


def _all_keys(connection: Connection) -> list[Key]:
    return [as_record(Key, row) for row in connection.execute(select(keys).order_by(keys.c.name))]
