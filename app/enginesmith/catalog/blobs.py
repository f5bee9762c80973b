"""Who uses each blob, so that unused ones can be freed while others are being stored."""

import logging
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, delete, exists, insert, select

from enginesmith.catalog.blob_store import BlobStore, StoreAway
from enginesmith.catalog.database import Database, DatabaseAway
from enginesmith.catalog.ownership import Ownership, StoreMismatch
from enginesmith.catalog.records import Blob
from enginesmith.catalog.tables import blob_deletions, blob_uses, blobs

log = logging.getLogger(__name__)

# Only a writer that was killed leaves its hold to run out.
HOLD_SECONDS = 6 * 3600
# How long a writer waits for a deletion of the same bytes to end.
WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.05
_UNUSED = ~exists().where(blob_uses.c.sha256 == blobs.c.sha256)


class Blobs:
    def __init__(self, database: Database, store: BlobStore, timeout_seconds: float) -> None:
        self._database = database
        # A call to the store takes up to two timeouts with its retries. The rest is a margin.
        self._deletion_seconds = 4 * timeout_seconds
        self.store = store
        self.ownership = Ownership(database, store)

    @contextmanager
    def storing(self, files: Mapping[Blob, Path]) -> Iterator[None]:
        """Stores `files`, and keeps them through the block, in which `record_uses` claims them."""
        with self.holding(files):
            for blob, file in files.items():
                self.store.put(blob, file)
            yield

    @contextmanager
    def holding(self, held: Iterable[Blob]) -> Iterator[None]:
        """Keeps those of `held` that are in the store there through the block."""
        self.ownership.require()
        holds, digests = [], sorted(blob.sha256 for blob in held)
        with self._database.write() as connection:
            for sha256 in digests:
                # The update locks the row, so a deletion either sees our hold or has left its mark.
                row = self._database.upsert(blobs).values(sha256=sha256)
                connection.execute(
                    row.on_conflict_do_update(index_elements=["sha256"], set_={"sha256": sha256})
                )
                hold = insert(blob_uses).values(
                    sha256=sha256, held_until=self._database.now() + HOLD_SECONDS
                )
                holds.append(connection.execute(hold.returning(blob_uses.c.number)).scalar_one())
        try:
            self._wait_for_deletions(digests)
            yield
        finally:
            with suppress(DatabaseAway), self._database.write() as connection:
                connection.execute(delete(blob_uses).where(blob_uses.c.number.in_(holds)))

    def free_unused(self) -> None:
        now = self._database.now()
        with self._database.write() as connection:
            connection.execute(delete(blob_uses).where(blob_uses.c.held_until < now))
            connection.execute(delete(blob_deletions).where(blob_deletions.c.until < now))
            candidates = connection.scalars(select(blobs.c.sha256).where(_UNUSED)).all()
        try:
            self.ownership.require()
            for sha256 in candidates:
                self._free(sha256)
        except StoreMismatch as error:
            log.error("This host stores and deletes no file. %s", error)
        except StoreAway:
            pass  # Their rows stay, so a later call frees them.

    def known(self) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(select(blobs.c.sha256)))

    def _free(self, sha256: str) -> None:
        """Deletes a blob that nothing uses.

        The store is called between transactions, as it may hang and SQLite has one lock.
        """
        mark, until = uuid.uuid4().hex, self._database.now() + self._deletion_seconds
        with self._database.write() as connection:
            if not _lock_if_unused(connection, sha256):
                return
            connection.execute(insert(blob_deletions).values(id=mark, sha256=sha256, until=until))
        # If this fails the mark stays, as a request that timed out may still arrive.
        self.store.delete(sha256)
        with self._database.write() as connection:
            if _lock_if_unused(connection, sha256):
                connection.execute(delete(blobs).filter_by(sha256=sha256))
            connection.execute(delete(blob_deletions).filter_by(id=mark))

    def _wait_for_deletions(self, digests: list[str]) -> None:
        under_way = select(blob_deletions.c.sha256).where(
            blob_deletions.c.sha256.in_(digests), blob_deletions.c.until >= self._database.now()
        )
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            with self._database.read() as connection:
                if (sha256 := connection.scalar(under_way)) is None:
                    return
            if time.monotonic() > deadline:
                raise StoreAway(
                    f"The blob store may still be deleting an earlier copy of file {sha256[:12]}. "
                    f"Try again in {self._deletion_seconds:g} s."
                )
            time.sleep(_POLL_SECONDS)


def _lock_if_unused(connection: Connection, sha256: str) -> bool:
    row = select(blobs.c.sha256).filter_by(sha256=sha256)
    # Two statements, so that the second sees a hold that the first waited for.
    locked = connection.scalar(row.with_for_update())
    return bool(locked and connection.scalar(row.where(_UNUSED)))


def record_uses(connection: Connection, model: str, version: int, used: Iterable[Blob]) -> None:
    for sha256 in sorted({blob.sha256 for blob in used}):
        connection.execute(insert(blob_uses).values(sha256=sha256, model=model, version=version))
