"""Ties a blob store to one database.

A database deletes the files that it no longer uses, so a second one would lose files to it. The
database has an id, which the store's mark repeats. A copy of the database has that id too, so the
mark also says where the database is, and when it last used the store.
"""

import hashlib
import logging
import shlex
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from sqlalchemy import Connection, delete, insert, select, text, update

from enginesmith.catalog.blob_store import BlobStore, StoreAway
from enginesmith.catalog.database import Database
from enginesmith.catalog.tables import blob_uses, blobs, store_tie

log = logging.getLogger(__name__)

_RENEWAL_SECONDS = 50
# Over two renewals by a host that tidies once a minute, as a failover may lose the last one.
LAPSE_SECONDS = 150

_POSTGRES_PLACE = text(
    "SELECT system_identifier || '/' || oid FROM pg_control_system(), pg_database"
    " WHERE datname = current_database()"
)
_USED_BY_VERSIONS = select(blob_uses.c.sha256).where(blob_uses.c.model.is_not(None))
_KEPT_FOR_ANOTHER = blob_uses.c.model.is_(None) & blob_uses.c.held_until.is_(None)

_SECOND_DATABASE = (
    "Two databases would delete each other's files. If this is the wrong database, correct "
    "ENGINESMITH_DATABASE_URL. If both are in use, set this one's ENGINESMITH_BLOB_URL to a new "
    "folder or prefix, and run `enginesmith adopt-store --copy-from {store}`. If this one "
    "replaces the other, as after a restore or a loss, run `enginesmith adopt-store`."
)
_SECOND_STORE = (
    "Give every host of this database the same ENGINESMITH_BLOB_URL, a shared folder or "
    "s3://bucket/prefix, and check that it is mounted. To move the files here, stop the other "
    "hosts and run `enginesmith adopt-store --copy-from OLD_STORE`. If they are here already, or "
    "lost, leave that flag out."
)


class StoreMismatch(StoreAway):
    """The store and the database do not belong together."""


@dataclass(frozen=True)
class Mark:
    """What a store records of its owner. A place differs between an original and its copy."""

    database_id: str
    database_place: str
    store_place: str
    # By the database's clock, and never later than the database's own record of it.
    used_at: float


@dataclass(frozen=True)
class _Tie:
    """What the database says of itself."""

    id: str
    place: str
    # None until it has a store.
    store_place: str | None
    used_at: float
    now: float


class Ownership:
    def __init__(self, database: Database, store: BlobStore) -> None:
        self._database = database
        self._store = store

    def require(self) -> None:
        """Raises StoreMismatch unless the store is this database's. Ties a pair that is new."""
        mark = self._read_mark()  # First, so that a renewal cannot put it ahead of the database.
        with self._database.read() as connection:
            tie = self._read_tie(connection)
        if not (mark and self._is_settled(tie, mark)):
            # Hosts that start together take turns here.
            with self._database.write() as connection:
                tie = self._read_tie(connection, lock=True)
                if mark := self._read_mark():
                    self._judge_marked(connection, tie, mark)
                else:
                    self._judge_unmarked(connection, tie)
                if not (mark and self._is_in_place(tie, mark)):
                    self._bind(connection, tie)
        if tie.now - tie.used_at > _RENEWAL_SECONDS:
            self._renew(tie)

    def is_used_by_another(self) -> bool:
        """Tells whether another database has used the store within `LAPSE_SECONDS`."""
        mark = self._read_mark()
        with self._database.read() as connection:
            tie = self._read_tie(connection)
        if mark is None or (mark.database_id == tie.id and not _is_database_copy(tie, mark)):
            return False
        return mark.store_place == self._store.place() and tie.now - mark.used_at < LAPSE_SECONDS

    def take(self) -> None:
        """Makes the store this database's alone. The new id shuts out its earlier stores."""
        with self._database.write() as connection:
            tie = replace(self._read_tie(connection, lock=True), id=uuid.uuid4().hex)
            connection.execute(delete(blob_uses).where(_KEPT_FOR_ANOTHER))
            self._bind(connection, tie)
        self._renew(tie)

    def missing_files(self) -> set[str]:
        """Lists the SHA-256 of each file that a version uses and the store lacks."""
        with self._database.write() as connection:
            return self._missing_files(connection)

    def _judge_marked(self, connection: Connection, tie: _Tie, mark: Mark) -> None:
        if mark.database_id != tie.id:
            raise self._mismatch("belongs to another database", _SECOND_DATABASE)
        is_store_copy = mark.store_place != self._store.place()
        is_data_folder = self._is_beside_database()
        if _is_database_copy(tie, mark):
            # With a copy of the store too, it is a restored backup, which harms no original.
            if not (is_store_copy or is_data_folder):
                raise self._mismatch("belongs to another copy of this database", _SECOND_DATABASE)
            return
        is_stale = mark.used_at < tie.used_at - LAPSE_SECONDS
        if is_store_copy and is_data_folder:
            return
        if is_stale if is_store_copy else tie.store_place not in (None, mark.store_place):
            raise self._mismatch("is a copy that this database no longer uses", _SECOND_STORE)
        if (is_store_copy or is_stale) and (missing := self._missing_files(connection)):
            raise self._mismatch(f"lacks {len(missing)} of this database's files", _SECOND_STORE)

    def _judge_unmarked(self, connection: Connection, tie: _Tie) -> None:
        """Decides whose a store with no mark is.

        A store with no mark is new, or from before marks. Only its files tell whose it is.
        """
        if tie.store_place is not None:
            raise self._mismatch("is not the one that this database uses", _SECOND_STORE)
        stored = {blob.sha256 for blob in self._store.files()}
        used = set(connection.scalars(_USED_BY_VERSIONS))
        if len(used - stored) > len(used & stored):  # A few may have been lost.
            lack = f"lacks {len(used - stored)} of this database's {len(used)} files"
            raise self._mismatch(lack, _SECOND_STORE)
        unknown = stored.difference(connection.scalars(select(blobs.c.sha256)))
        if unknown and not used:
            raise self._mismatch("holds the files of another database", _SECOND_DATABASE)
        if unknown and not self._is_beside_database():
            self._keep_for_another(connection, stored, len(unknown))

    def _keep_for_another(self, connection: Connection, stored: set[str], unknown: int) -> None:
        """Keeps all of `stored`, as another database may also use the files that this one does."""
        rows = [{"sha256": sha256} for sha256 in sorted(stored)]
        connection.execute(self._database.upsert(blobs).on_conflict_do_nothing(), rows)
        connection.execute(insert(blob_uses), rows)
        log.warning(
            "The blob store %s holds %d files that this database does not know, so another may "
            "use it too. None of its present files will be deleted. Once no other database uses "
            "it, run `enginesmith adopt-store`, which lets the unused ones go.",
            self._store.name,
            unknown,
        )

    def _bind(self, connection: Connection, tie: _Tie) -> None:
        self._write_mark(tie)
        connection.execute(update(store_tie).values(id=tie.id, store_place=self._store.place()))

    def _renew(self, tie: _Tie) -> None:
        """Moves both sides on, so that a snapshot of either falls behind the other."""
        with self._database.write() as connection:
            older = update(store_tie).where(store_tie.c.used_at < tie.now)
            connection.execute(older.values(used_at=tie.now))
        with suppress(OSError, StoreAway):  # A full store must still let files be deleted.
            self._write_mark(replace(tie, used_at=tie.now))

    def _is_settled(self, tie: _Tie, mark: Mark) -> bool:
        return self._is_in_place(tie, mark) and mark.used_at >= tie.used_at - LAPSE_SECONDS

    def _is_in_place(self, tie: _Tie, mark: Mark) -> bool:
        is_same_store = mark.store_place == tie.store_place == self._store.place()
        return mark.database_id == tie.id and is_same_store and not _is_database_copy(tie, mark)

    def _is_beside_database(self) -> bool:
        """Tells whether one data folder holds both, so that they are copied and restored
        together."""
        file = self._database.file
        if file is None or file.name != "enginesmith.db":
            return False
        return Path(self._store.name).resolve() == file.resolve().with_name("blobs")

    def _missing_files(self, connection: Connection) -> set[str]:
        used = set(connection.scalars(_USED_BY_VERSIONS))
        missing = used - {blob.sha256 for blob in self._store.files()}
        # Another host may have deleted a version meanwhile.
        return missing.intersection(connection.scalars(_USED_BY_VERSIONS))

    def _locate_database(self, connection: Connection) -> str:
        """Gives the same text by any address or pooler, and after a failover to a standby."""
        file = self._database.file
        return str(file.resolve() if file else connection.scalar(_POSTGRES_PLACE))

    def _read_tie(self, connection: Connection, lock: bool = False) -> _Tie:
        query = select(store_tie, self._database.now().label("now"))
        row = connection.execute(query.with_for_update() if lock else query).one()
        place = hashlib.sha256(self._locate_database(connection).encode()).hexdigest()
        return _Tie(row.id, place, row.store_place, row.used_at, row.now)

    def _read_mark(self) -> Mark | None:
        if (content := self._store.read_mark()) is None:
            return None
        try:
            return msgspec.json.decode(content, type=Mark)
        except msgspec.DecodeError:
            return None

    def _write_mark(self, tie: _Tie) -> None:
        mark = Mark(tie.id, tie.place, self._store.place(), tie.used_at)
        self._store.write_mark(msgspec.json.encode(mark))

    def _mismatch(self, fault: str, advice: str) -> StoreMismatch:
        store = self._store.name
        return StoreMismatch(
            f"The blob store {store} {fault}. {advice.format(store=shlex.quote(store))}"
        )


def _is_database_copy(tie: _Tie, mark: Mark) -> bool:
    """Tells whether this database is a copy of the store's owner.

    A dump is loaded in another place. A disk's snapshot keeps its place, but falls behind.
    """
    return mark.database_place != tie.place or mark.used_at > tie.used_at + LAPSE_SECONDS
