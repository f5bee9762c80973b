"""This host's copies of blobs that live elsewhere. All its processes share the folder."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from enginesmith.catalog.records import Blob


class BlobCache:
    """A file's modification time is its last use."""

    def __init__(self, root: Path, limit_bytes: int, reading_seconds: float) -> None:
        self._root = root
        self._limit_bytes = limit_bytes
        # Readers are given a path, so a copy stays at least this long after each use.
        self._reading_seconds = reading_seconds

    def use(self, blob: Blob) -> Path:
        """FileNotFoundError if there is no copy."""
        path = self._root / blob.sha256
        os.utime(path)
        return path

    def add(self, blob: Blob, file: Path) -> Path:
        self._root.mkdir(parents=True, exist_ok=True)
        shutil.move(file, self._root / blob.sha256)
        return self.use(blob)

    def remove(self, sha256: str) -> None:
        (self._root / sha256).unlink(missing_ok=True)

    def make_room(self, size: int) -> None:
        """Least recently used first."""
        copies = self._copies()
        excess = size + sum(status.st_size for status in copies.values()) - self._limit_bytes
        for sha256, status in sorted(copies.items(), key=lambda copy: copy[1].st_mtime):
            if excess <= 0 or status.st_mtime > time.time() - self._reading_seconds:
                break
            self.remove(sha256)
            excess -= status.st_size

    def tidy(self, known: Callable[[], set[str]]) -> None:
        # Listed first, as a blob may be stored and fetched at any time after `known` is asked.
        if cached := set(self._copies()):
            for sha256 in cached - known():
                self.remove(sha256)
            self.make_room(0)

    def _copies(self) -> dict[str, os.stat_result]:
        copies = {}
        for path in self._root.glob("*"):
            with suppress(FileNotFoundError):
                copies[path.name] = path.stat()
        return copies
