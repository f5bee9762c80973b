"""Who uses each blob, so that unused ones can be freed while others are being stored."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, delete, exists, insert, select
from sqlalchemy.exc import IntegrityError

from enginesmith.catalog.blob_store import BlobStore, StoreAway
from enginesmith.catalog.database import Database, DatabaseAway
from enginesmith.catalog.records import Blob
from enginesmith.catalog.tables import blob_uses, blobs

# Only a writer that was killed leaves its hold to run out.
HOLD_SECONDS = 6 * 3600


class Blobs:
    def __init__(self, database: Database, store: BlobStore) -> None:
        self._database = database
        self.store = store

    @contextmanager
    def storing(self, files: Mapping[Blob, Path]) -> Iterator[None]:
        """Store `files`, and keep them through the block, in which `record_uses` claims them."""
        with self.holding(files):
            for blob, file in files.items():
                self.store.put(blob, file)
            yield

    @contextmanager
    def holding(self, held: Iterable[Blob]) -> Iterator[None]:
        """Those of `held` that are in the store stay there through the block."""
        holds = []
        with self._database.write() as connection:
            for sha256 in sorted(blob.sha256 for blob in held):
                # The update waits for a deletion in progress, which must end before we write.
                row = self._database.upsert(blobs).values(sha256=sha256)
                connection.execute(
                    row.on_conflict_do_update(index_elements=["sha256"], set_={"sha256": sha256})
                )
                hold = insert(blob_uses).values(
                    sha256=sha256, held_until=self._database.now() + HOLD_SECONDS
                )
                holds.append(connection.execute(hold.returning(blob_uses.c.number)).scalar_one())
        try:
            yield
        finally:
            with suppress(DatabaseAway), self._database.write() as connection:
                connection.execute(delete(blob_uses).where(blob_uses.c.number.in_(holds)))

    def free_unused(self) -> None:
        unused = ~exists().where(blob_uses.c.sha256 == blobs.c.sha256)
        with self._database.write() as connection:
            connection.execute(
                delete(blob_uses).where(blob_uses.c.held_until < self._database.now())
            )
            candidates = connection.scalars(select(blobs.c.sha256).where(unused)).all()
        with suppress(StoreAway):  # Their rows stay, so a later call frees them.
            for sha256 in candidates:
                # The file goes while its row is locked. A use that came meanwhile fails the delete.
                with suppress(IntegrityError), self._database.write() as connection:
                    if connection.execute(
                        delete(blobs).where(blobs.c.sha256 == sha256, unused)
                    ).rowcount:
                        self.store.delete(sha256)

    def known(self) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(select(blobs.c.sha256)))


def record_uses(connection: Connection, model: str, version: int, used: Iterable[Blob]) -> None:
    for sha256 in sorted({blob.sha256 for blob in used}):
        connection.execute(insert(blob_uses).values(sha256=sha256, model=model, version=version))
