"""Files named by their SHA-256."""

import errno
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from enginesmith.catalog.records import Blob
from enginesmith.core.errors import Unavailable
from enginesmith.system.settings import Settings, SettingsError

BLOB_NAME = re.compile("[0-9a-f]{64}")
# Beside the blobs. It says which database owns them.
MARK_NAME = "owner.json"


class DamagedBlob(Unavailable):
    default_code = "stored_file_damaged"

    def __init__(self, blob: Blob, flaw: str) -> None:
        super().__init__(f"The stored file {blob.sha256[:12]} {flaw}.")


class StoreAway(Unavailable):
    default_code = "blob_store_unavailable"


class BlobStore(Protocol):
    """Keeps files under their SHA-256. Any call may raise StoreAway."""

    # Whether `local_path` has already compared the file with its SHA-256.
    checks_reads: bool
    # Its folder or URL.
    name: str

    def place(self) -> str:
        """Identifies the store: alike on every host, and unlike any copy of it."""

    def read_mark(self) -> bytes | None: ...

    def write_mark(self, content: bytes) -> None: ...

    def files(self) -> list[Blob]: ...

    def put(self, blob: Blob, file: Path) -> None:
        """Stores `file`, whole and durably, over any earlier copy. `file` may be moved away."""

    def local_path(self, blob: Blob) -> Path:
        """Gives a file on this host to read soon. Raises DamagedBlob if the blob is missing."""

    def delete(self, sha256: str) -> None: ...

    def tidy(self, known: Callable[[], set[str]]) -> None:
        """Drops this host's copies of blobs that are not `known`, or that it has no room for."""


class FolderStore:
    checks_reads = False

    def __init__(self, root: Path) -> None:
        self._root = root
        self.name = str(root)

    def place(self) -> str:
        # Hosts may mount one folder at different paths, and a restored copy may take its path.
        self._root.mkdir(parents=True, exist_ok=True)
        return f"inode {self._root.stat().st_ino}"

    def read_mark(self) -> bytes | None:
        try:
            return (self._root / MARK_NAME).read_bytes()
        except FileNotFoundError:
            return None

    def write_mark(self, content: bytes) -> None:
        partial = self._root / f".{uuid.uuid4().hex}.part"
        try:
            partial.write_bytes(content)
            _move_durably(partial, self._root / MARK_NAME)
        finally:
            partial.unlink(missing_ok=True)

    def files(self) -> list[Blob]:
        found = []
        for path in self._root.glob("??/*"):
            if BLOB_NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    found.append(Blob(path.name, path.stat().st_size))
        return found

    def put(self, blob: Blob, file: Path) -> None:
        path = self._path(blob.sha256)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _move_durably(file, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            partial = path.with_suffix(f".{uuid.uuid4().hex}.part")
            try:
                _move_durably(shutil.copyfile(file, partial), path)
            finally:
                partial.unlink(missing_ok=True)

    def local_path(self, blob: Blob) -> Path:
        path = self._path(blob.sha256)
        if not path.is_file():
            raise DamagedBlob(blob, "is missing")
        return path

    def delete(self, sha256: str) -> None:
        path = self._path(sha256)
        for copy in (path, *path.parent.glob(f"{sha256}.*.part")):
            copy.unlink(missing_ok=True)

    def tidy(self, known: Callable[[], set[str]]) -> None:
        """Does nothing, as this store keeps no copies."""

    def _path(self, sha256: str) -> Path:
        return self._root / sha256[:2] / sha256


def open_blob_store(settings: Settings) -> BlobStore:
    url = settings.blob_url or ""
    if url.lower().startswith("s3:"):
        try:
            from enginesmith.catalog.s3_store import S3Store
        except ModuleNotFoundError:
            raise SettingsError("S3 needs enginesmith's 's3' extra.") from None
        return S3Store(url, settings)
    if re.match(r"[\w+.-]+://", url):
        raise SettingsError("ENGINESMITH_BLOB_URL must be a folder's path or s3://bucket/prefix.")
    return FolderStore(Path(url or settings.data_path / "blobs").expanduser().absolute())


def measure(file: Path) -> Blob:
    with file.open("rb") as stream:
        return Blob(hashlib.file_digest(stream, "sha256").hexdigest(), file.stat().st_size)


def checked_path(store: BlobStore, blob: Blob) -> Path:
    path = store.local_path(blob)
    if not store.checks_reads and measure(path) != blob:
        raise DamagedBlob(blob, "is corrupt: its SHA-256 has changed")
    return path


def _move_durably(source: Path, destination: Path) -> None:
    _sync(source)
    source.replace(destination)
    _sync(destination.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
