"""How our processes send each other typed messages: a length, then MessagePack."""

import struct
from pathlib import Path
from typing import Any

import msgspec


def _encode_path(value: object) -> str:
    if isinstance(value, Path):
        return str(value)
    raise NotImplementedError(type(value))


def _decode_path(path_type: type[Path], text: str) -> Path:
    return path_type(text)


_LENGTH = struct.Struct("<Q")
_ENCODER = msgspec.msgpack.Encoder(enc_hook=_encode_path)


def append_frame(buffer: bytearray, message: object) -> bytearray:
    start = len(buffer)
    _ENCODER.encode_into(message, buffer, start + _LENGTH.size)
    _LENGTH.pack_into(buffer, start, len(buffer) - start - _LENGTH.size)
    return buffer


def frame(message: object) -> bytearray:
    return append_frame(bytearray(), message)


def read_frame(data: bytes, kind: Any) -> Any:
    """Decodes the one message that `data` holds."""
    (message,) = FrameReader(kind).feed(data)
    return message


class FrameReader:
    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind, dec_hook=_decode_path).decode
        self._unread = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """Gives the messages that `data` completes."""
        size = len(data) - _LENGTH.size
        if size > 0 and not self._unread and _LENGTH.unpack_from(data)[0] == size:
            return [self._decode(memoryview(data)[_LENGTH.size :])]  # Most reads are one message.
        self._unread += data
        messages, start, available = [], 0, len(self._unread)
        with memoryview(self._unread) as view:
            while (body := start + _LENGTH.size) <= available:
                end = body + _LENGTH.unpack_from(view, start)[0]
                if end > available:
                    break
                messages.append(self._decode(view[body:end]))
                start = end
        del self._unread[:start]
        return messages
