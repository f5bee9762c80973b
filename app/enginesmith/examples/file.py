"""Reads the `examples` upload: a JSON list of requests, each with the reply that it must get."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from enginesmith.answering.body import InferBody
from enginesmith.core.errors import InvalidInput
from enginesmith.tasks.comparing import shown

MAX_EXAMPLES = 1024
MAX_EXAMPLES_BYTES = 128 * 2**20

_FORM = '[{"request": {"inputs": {"x": [[1]]}}, "reply": {"outputs": {"y": {"data": [[2]]}}}}]'
# A reply that was saved from /infer has these too, and no later run would repeat them.
_ABOUT_THE_RUN = {"model", "version", "build", "backend", "device", "profile", "batch_size"}
_ABOUT_THE_RUN |= {"timing"}


class _Output(msgspec.Struct, forbid_unknown_fields=True):
    datatype: str | None = None
    shape: list[int] | None = None
    data: Any = None
    score: str | None = None
    classes: list[Any] | None = None


class _Reply(msgspec.Struct):
    outputs: dict[str, _Output] = {}


class Example(msgspec.Struct, forbid_unknown_fields=True):
    request: InferBody
    # The part of the reply that must match. With none, the request only has to be answered.
    reply: dict[str, Any] | None = None

    def title(self, number: int) -> str:
        """Names the example by its place, and by its first text if it has one."""
        first: Any = next(iter(self.request.inputs.values()), None)
        while isinstance(first, list) and first:
            first = first[0]
        return f"Example {number}" + (f" ({shown(first, 40)})" if isinstance(first, str) else "")


def read_examples(path: Path) -> Iterator[Example]:
    """Yields one example at a time, as parsed numbers take far more memory than their text."""
    if (size := path.stat().st_size) > MAX_EXAMPLES_BYTES:
        problem = f"they take {size} bytes, and the limit is {MAX_EXAMPLES_BYTES}"
        raise _invalid(problem, "Send fewer, or smaller pictures.")
    try:
        items = msgspec.json.decode(_as_utf8(path.read_bytes()), type=list[msgspec.Raw])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _invalid(f"the file is not a JSON list ({_plain(error)})") from None
    if not 0 < len(items) <= MAX_EXAMPLES:
        raise _invalid(f"there are {len(items)}", f"Send 1 to {MAX_EXAMPLES}.")
    for number, item in enumerate(items, 1):
        try:
            yield _read_example(item)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise _invalid(f"number {number} is malformed ({_plain(error)})") from None


def check_examples(path: Path) -> None:
    for _ in read_examples(path):
        pass


def _read_example(item: msgspec.Raw) -> Example:
    example = msgspec.json.decode(item, type=Example, strict=False)
    msgspec.convert(reply := example.reply or {}, _Reply)
    kept = {key: value for key, value in reply.items() if key not in _ABOUT_THE_RUN}
    if not any(kept.get("outputs", {}).values()):
        kept.pop("outputs", None)
    return Example(example.request, kept or None)


def _as_utf8(content: bytes) -> bytes:
    """Drops a byte order mark. PowerShell's `>` writes UTF-16."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16").encode()
    return content.removeprefix(codecs.BOM_UTF8)


def _plain(error: Exception) -> str:
    return str(error)[:200].replace("`", "'")


def _invalid(problem: str, fix: str = f"They look like {_FORM}") -> InvalidInput:
    return InvalidInput(f"The examples cannot be used: {problem}. {fix}", "examples_invalid")
