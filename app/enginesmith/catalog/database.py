"""Connections to SQLite or Postgres, and their migration."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Double,
    Table,
    create_engine,
    event,
    literal_column,
    make_url,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DataError, DBAPIError, IntegrityError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from enginesmith.catalog.tables import revision
from enginesmith.core.errors import Unavailable
from enginesmith.system.settings import SettingsError

if TYPE_CHECKING:
    from alembic.config import Config

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel; beside app/ in a checkout.
MIGRATIONS = next(
    folder for folder in (_PACKAGE / "migrations", _PACKAGE.parents[1] / "migrations")
    if folder.is_dir()
)  # fmt: skip
_MIGRATION_LOCK = 0x656E67696E65
_POSTGRES_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
_LOCK_SECONDS = 30
# So that a host that freezes in mid-write cannot hold up the others for good.
_POSTGRES_WRITE = (
    f"SELECT set_config('lock_timeout', '{_LOCK_SECONDS}s', true),"
    " set_config('idle_in_transaction_session_timeout', '120s', true)"
)


class DatabaseAway(Unavailable):
    default_code = "database_unavailable"


class Database:
    def __init__(self, place: str | Path) -> None:
        """Opens the database at `place`, which is a URL or an SQLite file."""
        try:
            is_file = isinstance(place, Path)
            address = URL.create("sqlite", database=str(place)) if is_file else make_url(str(place))
        except (ArgumentError, ValueError):
            raise SettingsError("The database URL cannot be read.") from None
        self.is_postgres = address.get_backend_name() in ("postgres", "postgresql")
        self._logged_cause: str | None = None
        self.file = None if self.is_postgres else Path(address.database or "")
        if self.is_postgres:
            try:
                self._engine = create_engine(
                    address.set(drivername="postgresql+psycopg"),
                    pool_pre_ping=True,
                    # A prepared statement belongs to a session, which a pooler hands to others.
                    connect_args=_POSTGRES_TIMEOUTS | {"prepare_threshold": None},
                )
            except ImportError:
                raise SettingsError("Postgres needs enginesmith's 'postgres' extra.") from None
        elif address.get_backend_name() == "sqlite" and (address.database or ":")[0] != ":":
            self._engine = create_engine(address, connect_args={"timeout": _LOCK_SECONDS})
            event.listen(self._engine, "connect", _prepare_sqlite)
        else:
            raise SettingsError("The database URL must be sqlite:///FILE or postgresql://...")

    def read(self) -> AbstractContextManager[Connection]:
        """Begins a transaction that sees one moment of the database."""
        snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        return self._transaction(snapshot if self.is_postgres else "BEGIN")

    def write(self) -> AbstractContextManager[Connection]:
        # SQLite waits for its write lock only if it is asked for at the start.
        return self._transaction(_POSTGRES_WRITE if self.is_postgres else "BEGIN IMMEDIATE")

    @contextmanager
    def change(self) -> Iterator[Connection]:
        """Begins a write that may change what serves. These run one at a time, across all hosts."""
        with self.write() as connection:
            connection.execute(update(revision).values(number=revision.c.number + 1))
            yield connection

    def now(self) -> ColumnElement[float]:
        """Returns the time in seconds by the database's clock, which all hosts share."""
        if self.is_postgres:
            return literal_column("extract(epoch from clock_timestamp())::float8", Double)
        return literal_column("((julianday('now') - 2440587.5) * 86400)", Double)

    def upsert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        return postgresql.insert(table) if self.is_postgres else sqlite.insert(table)

    def migrate(self) -> None:
        from alembic import command, util

        with self.altering() as alembic:
            try:
                command.upgrade(alembic, "head")
            except util.CommandError as error:
                raise SettingsError(
                    f"The database was written by a newer enginesmith ({error}). Upgrade this one."
                ) from None

    @contextmanager
    def altering(self) -> Iterator["Config"]:
        """Yields the configuration for an Alembic command, in one transaction.

        These run one at a time, across all hosts.
        """
        from alembic.config import Config

        alembic = Config()
        alembic.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with ExitStack() as stack:
            if self.file is None:
                opening = [f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"]
            else:
                # SQLite does not wait for its lock when a new file is switched to WAL.
                folder = os.open(self.file.parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
                # Altering a table drops it, which foreign keys would cascade to its children.
                opening = ["PRAGMA foreign_keys=OFF", "BEGIN IMMEDIATE"]
                stack.callback(self.close)
            alembic.attributes["connection"] = stack.enter_context(self._transaction(*opening))
            yield alembic

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, *opening: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                for statement in opening:
                    connection.exec_driver_sql(statement)
                yield connection
        except (IntegrityError, DataError):
            raise
        except (DBAPIError, PoolTimeout) as error:
            # Besides an outage: a full disk, a damaged file, a standby, a role without rights.
            raise self._explain(error) from error
        self._logged_cause = None

    def _explain(self, error: Exception) -> DatabaseAway:
        """Makes the error for clients. Postgres names its host, so its words go to the log."""
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        if self.is_postgres:
            if cause != self._logged_cause:
                log.warning("Cannot use Postgres: %s", cause)
            self._logged_cause, cause = cause, "the service's log has the cause"
        return DatabaseAway(f"The database is not available ({cause}). Try again.")


def _prepare_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # Transactions are begun by hand.
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA foreign_keys=ON")
