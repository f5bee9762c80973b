"""Writes a finished job's rows as an .npz file, without holding them in memory."""

import json
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from enginesmith.cli.bulk.journal import ARCHIVE, FAILURES, Journal, Layout
from enginesmith.cli.bulk.rows import Rows

_COPIED_BYTES = 2**20


def write_archive(journal: Journal, rows: Rows) -> None:
    failed = journal.state.failed
    with zipfile.ZipFile(journal.folder / ARCHIVE, "w") as archive:
        for name, layout in journal.state.layouts.items():
            shape = (rows.count, *layout.shape)
            _write(archive, name, layout.dtype, shape, _all_rows(journal, layout))
        if rows.are_pictures:
            _write_strings(archive, "row_names", rows.count, rows.names)
        if failed:
            indices = (np.int64(index).tobytes() for index in _failures(journal, "index"))
            _write(archive, "failed_rows", np.dtype(np.int64).str, (failed,), indices)
            _write_strings(archive, "failed_errors", failed, lambda: _failures(journal, "error"))


def _failures(journal: Journal, field: str) -> Iterator[Any]:
    if journal.state.failed:
        with (journal.folder / FAILURES).open("rb") as file:
            yield from (json.loads(line)[field] for line in file)


def _all_rows(journal: Journal, layout: Layout) -> Iterator[bytes]:
    """Yields an output's bytes, with NaN or else zeros in the place of each row that failed."""
    filler = np.zeros(math.prod(layout.shape), layout.dtype)
    if filler.dtype.kind == "f":
        filler.fill(np.nan)
    with (journal.folder / layout.file).open("rb") as file:
        for earlier, index in enumerate(_failures(journal, "index")):
            end = (index - earlier) * filler.nbytes
            while chunk := file.read(min(end - file.tell(), _COPIED_BYTES)):
                yield chunk
            yield filler.tobytes()
        while chunk := file.read(_COPIED_BYTES):
            yield chunk


def _write_strings(
    archive: zipfile.ZipFile, name: str, count: int, strings: Callable[[], Iterable[str]]
) -> None:
    dtype = f"<U{max(map(len, strings()))}"
    _write(archive, name, dtype, (count,), (np.array(one, dtype).tobytes() for one in strings()))


def _write(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...], chunks: Iterable[bytes]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        member.writelines(chunks)
