"""gzip and deflate, over whole bodies."""

import functools
import re
import zlib
from collections.abc import Iterator

import numpy as np

from enginesmith.api.http.errors import request_too_large
from enginesmith.api.http.request import HttpRequest
from enginesmith.api.http.sender import Piece
from enginesmith.core.errors import InvalidInput, ServiceError
from enginesmith.core.tensors import Array
from enginesmith.system.threads import give_way, off_loop_if

# A smaller reply fits in a packet anyway.
MIN_COMPRESSED_BYTES = 1024

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
# More than this would hold up other requests, so a thread does it.
_INLINE_BYTES = 16 * 1024
_PIECE_BYTES = 2**20
_REFUSED = re.compile(rb"q=0(\.0*)?")


class UnsupportedEncoding(ServiceError):
    status = 415
    default_code = "unsupported_encoding"


async def read_decompressed(http: HttpRequest, header: bytes, limit: int, seconds: float) -> Array:
    coding = header.strip().lower()
    if coding not in (*_WINDOW_BITS, b"identity", b""):
        shown = coding[:40].decode("latin-1")
        raise UnsupportedEncoding(f"Content-Encoding '{shown}' is not gzip or deflate.")
    sent = await http.read_body(limit, seconds)
    if coding not in _WINDOW_BITS:
        return sent
    body, pieces = bytearray(), _decompress(sent.data, coding)
    is_small = len(sent) <= _INLINE_BYTES
    while True:
        inline = is_small and len(body) < _INLINE_BYTES
        piece = await off_loop_if(not inline, lambda: next(pieces, None))
        if piece is None:
            return np.frombuffer(body, np.uint8)
        if len(body) + len(piece) > limit:
            raise request_too_large(limit)
        http.hold(len(piece))
        body += piece


@functools.lru_cache(64)
def choose_coding(accept_encoding: bytes) -> bytes | None:
    offers = (offer.partition(b";") for offer in accept_encoding.lower().split(b","))
    taken = [name.strip() for name, _, weight in offers if not _REFUSED.fullmatch(weight.strip())]
    return next((name for name in taken if name in _WINDOW_BITS), None)


async def compress(body: list[Piece], coding: bytes) -> list[Piece]:
    def work() -> list[Piece]:
        # Tensors gain little from higher levels, which are several times slower.
        stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[coding])
        compressed: list[Piece] = []
        for piece in body:
            for start in range(0, len(piece), _PIECE_BYTES):
                give_way()
                compressed.append(stream.compress(piece[start : start + _PIECE_BYTES]))
        return [*compressed, stream.flush()]

    return await off_loop_if(sum(map(len, body)) > _INLINE_BYTES, work)


def _decompress(data: memoryview, coding: bytes) -> Iterator[bytes]:
    """Decompresses in bounded pieces, the first of them small, as a few bytes may stand for very
    many."""
    stream, size = zlib.decompressobj(_WINDOW_BITS[coding]), _INLINE_BYTES
    position = 0
    while not stream.eof:
        # Fed in slices, since zlib copies whatever it leaves unread.
        chunk = data[position : position + _PIECE_BYTES]
        try:
            piece = stream.decompress(chunk, size)
        except zlib.error as error:
            raise _damaged(coding, str(error).rpartition(": ")[2]) from None
        if not (piece or chunk or stream.eof):
            raise _damaged(coding, "it is cut short")
        position += len(chunk) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
        size = _PIECE_BYTES
        yield piece
    if position < len(data):
        raise _damaged(coding, "other bytes follow its end")


def _damaged(coding: bytes, problem: str) -> InvalidInput:
    message = f"The body is not valid {coding.decode()}, as Content-Encoding says: {problem}."
    return InvalidInput(message, "invalid_encoding")
