"""Keeps raw tensors out of protobuf's messages, which copy them on the way in and out."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from enginesmith.api.oip.request import malformed
from enginesmith.api.stages import Stages

Piece = bytes | memoryview

_DELIMITED = 2
_RAW_INPUT = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _DELIMITED
# Past these, protobuf's own parser is quicker than the copies that it makes.
_MOST_FIELDS = 256


@dataclass(slots=True)
class InferRequest:
    message: Any
    # The bytes that `message` was parsed from.
    header: bytes
    # Its raw_input_contents, as views of what was received.
    raw: list[Piece]
    size: int
    # They begin once gRPC has handed over the whole message.
    stages: Stages


def parse(kind: Any, data: bytes) -> Any:
    """Parses a message. Left to gRPC, a bad one would log a traceback and answer UNKNOWN."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise malformed(f"it is not a {kind.DESCRIPTOR.name}") from None


def parse_infer_request(data: bytes) -> InferRequest:
    stages, view, start = Stages(), memoryview(data), 0
    raw: list[Piece] = []
    others: list[Piece] = []
    while len(raw) + len(others) < _MOST_FIELDS and (content := _content_at(data, start)):
        if data[start] == _RAW_INPUT:
            raw.append(view[content])
        else:
            others.append(view[start : content.stop])
        start = content.stop
    rest = b"".join([*others, view[start:]]) if raw else data
    message = parse(service_pb2.ModelInferRequest, rest)
    return InferRequest(message, rest, [*raw, *message.raw_input_contents], len(data), stages)


def delimited(number: int, content: Sequence[Piece]) -> list[Piece]:
    """Serializes a field of bytes or of a message, whose number is below 16."""
    return [_field_head(number, sum(map(len, content))), *content]


@functools.lru_cache(1024)
def _field_head(number: int, size: int) -> bytes:
    head = bytearray([number << 3 | _DELIMITED])
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


def _content_at(data: bytes, start: int) -> slice | None:
    """Locates the content of the field at `start`.

    Returns None unless a whole field starts there, with a tag of one byte and a length.
    """
    if start == len(data) or data[start] & 0x87 != _DELIMITED:
        return None
    size = 0
    for index, byte in enumerate(data[start + 1 : start + 6]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            first = start + index + 2
            return slice(first, first + size) if first + size <= len(data) else None
    return None
