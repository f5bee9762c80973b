"""Sends a job's pieces to one build, several at once, and finds the rows that it refuses."""

import math
import random
import threading
import zipfile
from collections import deque
from collections.abc import Generator, Mapping
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import httpx
import orjson

from enginesmith.cli.bulk.replies import Outcome, as_arrays, as_failed, as_lines
from enginesmith.cli.bulk.rows import Piece, Rows, picture_of
from enginesmith.cli.exits import Exit, Failure, as_failure
from enginesmith.client.connection import Connection, Document
from enginesmith.core.errors import ServiceError
from enginesmith.core.tensors import FREE

# The most rows and bytes of a piece. A CPU answers a few such pieces within the default deadline.
_TEXTS, _TEXT_BYTES = 256, 64 * 1024
_PICTURES, _PICTURE_BYTES = 16, 8 * 2**20
_MOST_REPLY_VALUES = 2**20
# In seconds. Together they outlast a restart of the service.
RETRY_WAITS = (0.25, 0.5, 1, 2, 4, 8, 15, 15, 15)
# Seconds past its deadline after which a request counts as lost.
_SILENCE = 300
# These refuse the job's options, so every row would get them.
_JOB_CODES = ("invalid_request", "missing_input", "unknown_")
# These say that pieces must be smaller from now on.
_SIZE_CODES = ("too_many_texts", "too_many_classes", "deadline_passed", "out_of_memory")


class Sender:
    def __init__(
        self,
        client: Connection,
        build: Document,
        options: Mapping[str, Any],
        rows: Rows,
        as_npz: bool,
    ) -> None:
        self._client, self._build, self._rows, self._as_npz = client, build, rows, as_npz
        # A request that names its build is never given to a canary or a newer version.
        self._options = {**options, "build": build["id"]}
        self._timeout = httpx.Timeout(_SILENCE + options.get("timeout_ms", 0) / 1000, connect=10)
        self._ended = threading.Event()
        self._most_rows = _pictures_per_piece(build) if rows.are_pictures else _TEXTS
        self._whole = _outputs_without_rows(build) if rows.are_pictures else set()

    def outcomes(self, start: int, concurrency: int) -> Generator[Outcome, None, None]:
        """Yields what became of the rows from `start` on, in their order."""
        most_bytes = _PICTURE_BYTES if self._rows.are_pictures else _TEXT_BYTES
        waiting: deque[AsyncResult[list[Outcome]]] = deque()
        # Unlike an executor's threads, these do not hold up the exit after Ctrl-C.
        with ThreadPool(concurrency) as pool:
            try:
                for piece in self._rows.pieces(start, lambda: self._most_rows, most_bytes):
                    waiting.append(pool.apply_async(self._settle, (piece,)))
                    if len(waiting) >= 2 * concurrency:
                        yield from waiting.popleft().get()
                while waiting:
                    yield from waiting.popleft().get()
            finally:
                self._ended.set()

    def _settle(self, piece: Piece) -> list[Outcome]:
        """Sends a piece. If it is refused, halves it until the rows at fault stand alone."""
        if self._ended.is_set():
            return []
        try:
            return [self._send_with_retries(piece)]
        except OSError as error:
            message, code = f"The file cannot be read: {error.strerror}.", "unreadable_file"
        except ServiceError as error:
            if _is_too_much(piece, error):
                self._most_rows = min(self._most_rows, len(piece.rows) // 2)
            elif error.status not in (413, 422) or error.code.startswith(_JOB_CODES):
                raise
            # The server numbers a text within its request.
            message, code = str(as_failure(error)).replace("Text 0 ", "The text "), error.code
        # Each half of a piece that ended the runner might end it again.
        if len(piece.rows) == 1 or code == "inference_crashed":
            return as_failed(piece, self._rows.are_pictures, message, code)
        return [outcome for half in piece.halves() for outcome in self._settle(half)]

    def _send_with_retries(self, piece: Piece) -> Outcome:
        for seconds in RETRY_WAITS:
            try:
                return self._send(piece)
            except ServiceError as error:
                may_pass = as_failure(error).status == Exit.UNAVAILABLE
                if not may_pass or _is_too_much(piece, error):
                    raise
                if self._ended.wait(seconds * random.uniform(1, 1.25)):
                    raise
        return self._send(piece)

    def _send(self, piece: Piece) -> Outcome:
        content, kind = self._form(piece) if self._rows.are_pictures else self._json(piece)
        accepted = "application/x-npz" if self._as_npz else "application/json"
        headers = {"Content-Type": kind, "Accept": accepted}
        request = {"content": content, "headers": headers, "timeout": self._timeout}
        with self._client.stream("POST", "/infer", **request) as response:
            body = response.read()
        try:
            if self._as_npz:
                return as_arrays(body, piece, self._whole)
            return as_lines(body, piece, self._rows.are_pictures, self._whole)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            message = f"The reply for index {piece.start} on cannot be cut into rows ({error})."
            raise Failure(Exit.FAILED, message, "unexpected_reply") from None

    def _form(self, piece: Piece) -> tuple[bytes, str]:
        """Returns the pictures as one body, with its type.

        httpx would send each part in several system calls, and at each the threads swap the GIL.
        """
        name = next(iter(self._build["images"]))
        files = [(name, ("input", _read(picture_of(row).path))) for row in piece.rows]
        form = httpx.Request("POST", "/", data=self._options, files=files)
        return form.read(), form.headers["Content-Type"]

    def _json(self, piece: Piece) -> tuple[bytes, str]:
        texts = list(map(orjson.Fragment, piece.rows))
        body: dict[str, Any] = {**self._options, "inputs": {"text": texts}}
        if "outputs" in body:
            body["outputs"] = [name.strip() for name in body["outputs"].split(",")]
        return orjson.dumps(body), "application/json"


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _is_too_much(piece: Piece, error: ServiceError) -> bool:
    return len(piece.rows) > 1 and error.code in _SIZE_CODES


def _pictures_per_piece(build: Document) -> int:
    """Returns 1 where a picture's neighbours might change its answer, as by padding it."""
    outputs = build["outputs"]
    are_independent = all(one["batch_axis"] == 0 for one in (*build["inputs"], *outputs))
    if not are_independent or any(FREE in one["shape"][1:] for one in outputs):
        return 1
    values: int = sum(math.prod(one["shape"][1:]) for one in outputs)
    return max(min(_MOST_REPLY_VALUES // max(values, 1), _PICTURES), 1)


def _outputs_without_rows(build: Document) -> set[str]:
    """Names the outputs whose first axis is not the pictures', such as a list of all boxes."""
    image = next(one for one in build["inputs"] if one["name"] in build["images"])
    batch_name = [name for name in image["dim_names"][:1] if name]
    return {
        one["name"]
        for one in build["outputs"]
        if one["batch_axis"] != 0
        and one["shape"][:1] != [1]
        and not (batch_name and one["dim_names"][:1] == batch_name)
    }
