"""Streams an upload's form to disk."""

import asyncio
import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from fastapi import Request

from enginesmith.api.codecs.forms import FormReader, is_form
from enginesmith.api.routes.parameters import stream_body
from enginesmith.catalog.records import Blob
from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.names import is_pipeline_file
from enginesmith.options.build import FILE_OPTIONS

_WRITE_BYTES = 2**20
_EXAMPLE = "curl -F file=@model.onnx"


class ReceivedFile:
    def __init__(self, name: str, path: Path) -> None:
        # Either kind of slash, as some clients send a whole path.
        self.name = PureWindowsPath(name).name
        self.path = path
        self._file = path.open("wb")
        self._digest = hashlib.sha256()
        self._size = 0

    @property
    def blob(self) -> Blob:
        return Blob(self._digest.hexdigest(), self._size)

    def write(self, data: memoryview) -> None:
        self._size += self._file.write(data)
        self._digest.update(data)

    def close(self) -> None:
        self._file.close()


@dataclass
class UploadForm:
    model: ReceivedFile
    data: dict[str, ReceivedFile]
    # By the name of its option, such as `sample`.
    files: dict[str, ReceivedFile]
    fields: dict[str, str] = field(default_factory=dict)

    @property
    def is_pipeline(self) -> bool:
        return is_pipeline_file(self.model.name)


async def receive_form(
    request: Request, folder: Path, limit: int, main: str = "file"
) -> UploadForm:
    """Saves a form's files in `folder`. It must have the file `main`, which becomes its `model`."""
    content_type = request.headers.get("content-type", "").encode("latin-1")
    if not is_form(content_type):
        raise InvalidInput(f"Send the model as a multipart form: {_EXAMPLE}", "invalid_form")
    received: dict[tuple[str, str], ReceivedFile] = {}

    def too_large() -> TooLarge:
        return TooLarge(
            f"The upload is over the limit of {limit} bytes (ENGINESMITH_MAX_UPLOAD_BYTES)."
        )

    def open_file(name: str, file_name: str | None) -> ReceivedFile | None:
        name = name.lower()
        # A browser sends a file field that was left empty with an empty file name.
        if name not in (main, "data", *FILE_OPTIONS) or file_name == "":
            return None
        if file_name is None:
            message = f"The field '{name}' must be a file. With curl, put @ before its path."
            raise InvalidInput(message, "invalid_form")
        file = ReceivedFile(file_name, folder / str(len(received)))
        closing.callback(file.close)
        if received.setdefault((name, file.name if name == "data" else ""), file) is not file:
            message = (
                f"The form has '{name}' twice. Weight files go in 'data', each under its own name."
            )
            raise InvalidInput(message, "invalid_form")
        return file

    with ExitStack() as closing:
        form, gathered = FormReader(content_type, open_file), bytearray()
        async for chunk in stream_body(request, limit, too_large):
            gathered += chunk
            if len(gathered) >= _WRITE_BYTES:
                await asyncio.to_thread(form.feed, bytes(gathered))
                gathered.clear()
        await asyncio.to_thread(form.feed, bytes(gathered))
        form.finish()
    if (main, "") not in received:
        message = f"The form has no '{main}'. Send it as: curl -F {main}=@PATH"
        raise InvalidInput(message, "missing_file")
    data = {file.name: file for (name, _), file in received.items() if name == "data"}
    fields = {name: text for name, text in form.fields.items() if text}
    files = {name: file for (name, _), file in received.items() if name in FILE_OPTIONS}
    return UploadForm(received[main, ""], data, files, fields)
