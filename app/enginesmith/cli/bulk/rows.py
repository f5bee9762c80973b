"""The rows of a job: texts, or the paths of pictures."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from enginesmith.cli.exits import mistake
from enginesmith.cli.terminal import err, say
from enginesmith.client.examples import PICTURE_NAME


class Picture(NamedTuple):
    path: str
    size: int
    modified_ns: int


class Piece(NamedTuple):
    """Holds neighbouring rows, each as JSON: a text, a pair of texts or a `Picture`."""

    start: int
    rows: list[bytes]

    def halves(self) -> tuple["Piece", "Piece"]:
        middle = len(self.rows) // 2
        return Piece(self.start, self.rows[:middle]), Piece(self.start + middle, self.rows[middle:])


class Rows:
    """Copies a job's rows to a scratch file, and counts and hashes them.

    So a pipe can be read twice, and a file that is edited while the job runs cannot shift its rows.
    """

    def __init__(self, items: Iterable[Any], are_pictures: bool, scratch: IO[bytes]) -> None:
        self.are_pictures, self.count, self._scratch = are_pictures, 0, scratch
        digest = hashlib.sha256()
        for item in items:
            scratch.write(line := f"{json.dumps(item)}\n".encode())
            digest.update(line)
            self.count += 1
        self.digest = digest.hexdigest()
        if not self.count:
            raise mistake(f"The input holds no {'pictures' if are_pictures else 'texts'}.")

    def pieces(self, start: int, most_rows: Callable[[], int], most_bytes: int) -> Iterator[Piece]:
        """Yields the rows from `start` on. A row that is over `most_bytes` gets a piece alone."""
        self._scratch.seek(0)
        rows: list[bytes] = []
        total = 0
        for row in islice(self._scratch, start, None):
            size = picture_of(row).size if self.are_pictures else len(row)
            if rows and (len(rows) >= most_rows() or total + size > most_bytes):
                yield Piece(start, rows)
                start, rows, total = start + len(rows), [], 0
            rows.append(row)
            total += size
        if rows:
            yield Piece(start, rows)

    def names(self) -> Iterator[str]:
        self._scratch.seek(0)
        return (picture_of(row).path for row in self._scratch)


def picture_of(row: bytes) -> Picture:
    return Picture(*json.loads(row))


def find_pictures(paths: Iterable[Path]) -> Iterator[Picture]:
    """Yields each file, and the pictures in each folder and its subfolders, sorted by name."""
    skipped, example = 0, ""
    for given in paths:
        is_folder = given.is_dir()
        for path in _visible_files(str(given)) if is_folder else [str(given)]:
            if is_folder and not is_picture_file(path):
                skipped, example = skipped + 1, example or path
                continue
            status = os.stat(path)
            yield Picture(path, status.st_size, status.st_mtime_ns)
    if skipped:
        say(f"Skipped what is no picture file: {skipped:,}, such as {example}.", "yellow", err)


def is_picture_file(path: str | Path) -> bool:
    return bool(PICTURE_NAME.fullmatch(os.path.basename(path))) and os.path.isfile(path)


def _visible_files(folder: str) -> Iterator[str]:
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):
        path = os.path.join(folder, name)
        # A link to a folder could lead in a circle.
        if os.path.isdir(path) and not os.path.islink(path):
            yield from _visible_files(path)
        else:
            yield path
