"""Blobs in an S3 bucket. Credentials, region and endpoint come from the AWS_* variables."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import obstore.store
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError

from enginesmith.catalog.blob_cache import BlobCache
from enginesmith.catalog.blob_store import BLOB_NAME, MARK_NAME, DamagedBlob, StoreAway, measure
from enginesmith.catalog.records import Blob
from enginesmith.system.scratch import scratch_folder
from enginesmith.system.settings import Settings, SettingsError

log = logging.getLogger(__name__)

_URL = re.compile(r"s3://(?P<bucket>[\w.-]+)(/(?P<prefix>.*))?", re.IGNORECASE | re.ASCII)
# Files move in parts, so that memory is bounded and each request can have a short deadline.
_PART_BYTES = 8 * 2**20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000  # S3's limit for one upload.


class S3Store:
    checks_reads = True

    def __init__(self, url: str, settings: Settings) -> None:
        if not (place := _URL.fullmatch(url)):
            raise SettingsError(
                "ENGINESMITH_BLOB_URL must have the form s3://bucket/prefix. "
                "Keys and the endpoint go in the AWS_* variables."
            )
        prefix = (place["prefix"] or "").strip("/")
        self.name = f"s3://{place['bucket']}/{prefix}"
        timeout = timedelta(seconds=settings.blob_timeout_seconds)
        try:
            self._bucket = obstore.store.S3Store(
                place["bucket"],
                prefix=prefix or None,
                # HTTP is used only where the operator's endpoint says so.
                client_options={"timeout": timeout, "allow_http": True},
                retry_config={"max_retries": 4, "retry_timeout": timeout},
            )
        except (BaseError, ValueError) as error:
            raise SettingsError(f"The S3 settings are wrong: {_first_line(error)}") from None
        self._settings = settings
        self._cache = BlobCache(
            settings.cache_path / "blobs",
            settings.blob_cache_mb * 2**20,
            settings.load_timeout_seconds,
        )

    def place(self) -> str:
        return self.name

    def read_mark(self) -> bytes | None:
        with _reaching("read from"):
            try:
                return bytes(self._bucket.get(MARK_NAME).bytes())
            except FileNotFoundError:
                self._require_bucket()
                return None

    def write_mark(self, content: bytes) -> None:
        with _reaching("write to"):
            self._bucket.put(MARK_NAME, content)

    def files(self) -> list[Blob]:
        with _reaching("read from"):
            found = self._bucket.list_with_delimiter()["objects"]
        return [Blob(one["path"], one["size"]) for one in found if BLOB_NAME.fullmatch(one["path"])]

    def put(self, blob: Blob, file: Path) -> None:
        part_bytes = max(_PART_BYTES, blob.bytes // _MOST_PARTS + 1)
        with file.open("rb") as stream, _reaching("write to"):
            self._bucket.put(
                blob.sha256, stream, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE
            )

    def local_path(self, blob: Blob) -> Path:
        with suppress(FileNotFoundError):
            if measure(path := self._cache.use(blob)) == blob:
                return path
            log.warning("The cached copy of %s is corrupt, and is fetched again", blob.sha256[:12])
            self._cache.remove(blob.sha256)
        self._require_whole(blob)
        self._cache.make_room(blob.bytes)
        with scratch_folder(self._settings, "fetch") as folder:
            self._download(blob, file := folder / "blob")
            if measure(file) != blob:
                raise DamagedBlob(blob, "is corrupt: its SHA-256 has changed")
            return self._cache.add(blob, file)

    def delete(self, sha256: str) -> None:
        self._cache.remove(sha256)
        with _reaching("delete from"):
            self._bucket.delete(sha256)

    def tidy(self, known: Callable[[], set[str]]) -> None:
        self._cache.tidy(known)

    def _require_whole(self, blob: Blob) -> None:
        with _reaching("read from"):
            try:
                size = self._bucket.head(blob.sha256)["size"]
            except FileNotFoundError:
                self._require_bucket()
                raise DamagedBlob(blob, "is missing") from None
        if size != blob.bytes:
            raise DamagedBlob(blob, "is corrupt: its size has changed")

    def _require_bucket(self) -> None:
        """Raises if the bucket is missing, which a read reports as a missing file."""
        self._bucket.list_with_delimiter(MARK_NAME)

    def _download(self, blob: Blob, file: Path) -> None:
        def fetch(start: int) -> None:
            with _reaching("read from"):
                end = min(start + _PART_BYTES, blob.bytes)
                part = memoryview(self._bucket.get_range(blob.sha256, start=start, end=end))
            while part:  # A disk that is filling up takes less, and only then fails.
                part = part[os.pwrite(stream.fileno(), part, end - len(part)) :]

        with file.open("wb") as stream, ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
            # The first failure cancels the parts that have not begun.
            list(threads.map(fetch, range(0, blob.bytes, _PART_BYTES)))


@contextmanager
def _reaching(action: str) -> Iterator[None]:
    """Turns S3's failures into StoreAway.

    S3's own words name the endpoint and the key's id, so only the log gets them.
    """
    try:
        yield
    except (BaseError, OSError) as error:
        log.warning("Cannot %s S3: %s", action, _first_line(error))
        if isinstance(error, PermissionDeniedError | UnauthenticatedError):
            cause = "it denies access. Check the AWS_* keys and the bucket's policy"
        elif "NoSuchBucket" in str(error):
            cause = "the bucket does not exist. Create it, or correct ENGINESMITH_BLOB_URL"
        else:
            cause = "it is not available. Try again; the service's log has the cause"
        raise StoreAway(f"Cannot {action} the blob store: {cause}.") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n\n")[0].replace("\n", " ")[:600]
