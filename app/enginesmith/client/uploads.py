"""An upload's form: its files, which stream from disk, and its options."""

import io
import json
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import IO, Any

import httpx

from enginesmith.client.connection import from_numpy
from enginesmith.client.examples import examples_json
from enginesmith.options.build import FILE_OPTIONS

FilePath = str | PathLike[str]
# Takes a body's chunks and its size, and gives the same chunks, as a progress bar does.
Progress = Callable[[Iterable[bytes], int], Iterable[bytes]]

# How ONNX spells the key that names a tensor's weight file.
_LOCATION = b"\n\x08location\x12"


@dataclass(frozen=True)
class Form:
    """Holds an upload's form so that it can be sent again, as a retry needs."""

    request: httpx.Request
    progress: Progress | None

    @property
    def headers(self) -> dict[str, str]:
        return {name: self.request.headers[name] for name in ("Content-Type", "Content-Length")}

    def __iter__(self) -> Iterator[bytes]:
        chunks = self.request.stream
        assert isinstance(chunks, httpx.SyncByteStream)
        size = int(self.headers["Content-Length"])
        return iter(self.progress(chunks, size) if self.progress else chunks)


@contextmanager
def open_form(
    path: FilePath, options: Mapping[str, Any], progress: Progress | None
) -> Iterator[Form]:
    model = Path(path).expanduser()
    fields = {name: value for name, value in options.items() if value is not None}
    file_name = fields.pop("file_name", model.name)
    given = fields.pop("data", ())
    given = [given] if isinstance(given, str | PathLike) else given
    weights = {file.name: file for file in (*weights_beside(model), *map(Path, given))}
    parts = [("data", file) for file in weights.values()]
    parts += ((name, fields.pop(name)) for name in FILE_OPTIONS if name in fields)
    with ExitStack() as stack:
        files: list[tuple[str, tuple[str, IO[bytes]]]]
        files = [("file", (file_name, stack.enter_context(model.open("rb"))))]
        files += [(part, _open(part, source, model, stack)) for part, source in parts]
        texts = {name: as_text(value) for name, value in fields.items()}
        yield Form(httpx.Request("POST", "/", data=texts, files=files), progress)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=from_numpy)


def weights_beside(model: Path) -> list[Path]:
    """Lists the model's external weights that exist.

    Whatever is wrong with the file, the server will say.
    """
    if not model.stat().st_size:
        return []
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_LOCATION) < 0:  # Spares a parse that holds all the weights in memory.
            return []
    from onnx import ModelProto

    from enginesmith.doctor.graph.model_file import external_files, read_model
    from enginesmith.doctor.refusal import Refusal

    try:
        locations = external_files(read_model(model, ModelProto))
    except Refusal:
        return []
    return [path for location in locations if (path := model.parent / location).is_file()]


def _open(part: str, source: Any, model: Path, stack: ExitStack) -> tuple[str, IO[bytes]]:
    if part == "examples":
        return "examples.json", io.BytesIO(examples_json(source, model))
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        return path.name, stack.enter_context(path.open("rb"))
    if part == "labels":
        # A line break within a label would move all the later ones to other classes.
        lines = (" ".join(label.splitlines()) for label in source)
        return "labels.txt", io.BytesIO("\n".join(lines).encode())
    import numpy as np

    from enginesmith.core.tensors import for_npy

    arrays: dict[str, Any] = {name: for_npy(np.asarray(array)) for name, array in source.items()}
    np.savez(archive := io.BytesIO(), **arrays)
    return "sample.npz", archive
