"""Files named by their SHA-256."""

import errno
import hashlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Protocol

from enginesmith.catalog.records import Blob
from enginesmith.errors import Unavailable
from enginesmith.settings import Settings, SettingsError


class DamagedBlob(Unavailable):
    default_code = "stored_file_damaged"

    def __init__(self, blob: Blob, flaw: str) -> None:
        super().__init__(f"The stored file {blob.sha256[:12]} {flaw}.")


class BlobStore(Protocol):
    def put(self, blob: Blob, file: Path) -> None:
        """Store `file`, whole and durably, over any earlier copy. `file` may be moved away."""

    def local_path(self, blob: Blob) -> Path:
        """A file on this host to read the blob from. DamagedBlob if it is missing."""

    def delete(self, sha256: str) -> None: ...


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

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

    def _path(self, sha256: str) -> Path:
        return self._root / sha256[:2] / sha256


def open_blob_store(settings: Settings) -> BlobStore:
    if settings.blob_url and "://" in settings.blob_url:
        raise SettingsError("ENGINESMITH_BLOB_URL must be a folder.")
    return FolderStore(Path(settings.blob_url or settings.data_path / "blobs").absolute())


def measure(file: Path) -> Blob:
    with file.open("rb") as stream:
        return Blob(hashlib.file_digest(stream, "sha256").hexdigest(), file.stat().st_size)


def checked_path(store: BlobStore, blob: Blob) -> Path:
    path = store.local_path(blob)
    if measure(path) != blob:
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
