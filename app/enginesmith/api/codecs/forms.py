"""Multipart forms, read as they arrive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from enginesmith.core.errors import InvalidInput, TooLarge

MAX_PARTS = 4096
MAX_FIELD_BYTES = 2**20
MAX_FIELDS = 64


class Sink(Protocol):
    def write(self, data: memoryview, /) -> object: ...

    def close(self) -> None: ...


@dataclass
class _Field:
    name: str
    fields: dict[str, str]
    data: bytearray = field(default_factory=bytearray)

    def write(self, data: memoryview) -> None:
        self.data += data
        if len(self.data) > MAX_FIELD_BYTES:
            raise TooLarge(f"The form field '{self.name[:80]}' is over {MAX_FIELD_BYTES} bytes.")

    def close(self) -> None:
        try:
            text = self.data.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise _malformed(f"its field '{self.name[:80]}' is not UTF-8 text") from None
        if self.fields.setdefault(self.name, text) != text:
            raise _malformed(f"its field '{self.name[:80]}' is given twice, differently")
        if len(self.fields) > MAX_FIELDS:
            raise _malformed(f"it has more than {MAX_FIELDS} fields")


def is_form(content_type: bytes) -> bool:
    return content_type.lstrip()[:19].lower() == b"multipart/form-data"


class FormReader:
    def __init__(
        self, content_type: bytes, open_file: Callable[[str, str | None], Sink | None]
    ) -> None:
        """`open_file` gets a part's name and file name; None makes it one of the text `fields`."""
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise _malformed("its Content-Type has no boundary. Let the client set that header")
        self.fields: dict[str, str] = {}
        self._open_file = open_file
        self._sink: Sink
        self._header_name = self._header_value = self._disposition = b""
        self._parts = 0
        self._ended = False
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part,
                    "on_part_data": self._on_data,
                    "on_part_end": lambda: self._sink.close(),
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _malformed(str(error)) from None

    def feed(self, data: bytes) -> None:
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _malformed(str(error)) from None

    def finish(self) -> None:
        if not self._ended:
            raise _malformed("it ends before its closing boundary")

    def close(self) -> None:
        del self._parser  # It refers back to this, and so would keep the files in memory.

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_part(self) -> None:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise TooLarge(f"A form may have {MAX_PARTS} parts. Save the weights in one file.")
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        name = options.get(b"name", b"").decode(errors="replace").strip()
        file_name = (
            options[b"filename"].decode(errors="replace") if b"filename" in options else None
        )
        file = self._open_file(name, file_name)
        self._sink = _Field(name.lower(), self.fields) if file is None else file

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._sink.write(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self._ended = True


def _malformed(problem: str) -> InvalidInput:
    return InvalidInput(f"The form cannot be read: {problem}.", "invalid_form")
