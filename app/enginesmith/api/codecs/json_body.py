"""JSON bodies. In a large one, regular lists of numbers go straight to arrays."""

import codecs
import math
from typing import Any, TypeVar

import msgspec
import numpy as np
import simdjson

from enginesmith.api.stages import Stages
from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.shapes import MAX_RANK
from enginesmith.core.tensors import Array

T = TypeVar("T")

# Parsed values take many times the memory of their text.
MAX_JSON_VALUES = 2**24

_LARGE_BYTES = 16 * 1024
_MANY_VALUES = 256


class _Unusual(Exception):
    """The plain parser must read this, and will say what is wrong if anything is."""


def read_json(body: bytes | Array, arrays: bool = True) -> Any:
    text = memoryview(body)  # type: ignore[arg-type]
    if bytes(text[:3]) == codecs.BOM_UTF8:
        text = text[3:]
    if len(text) > 2 * MAX_JSON_VALUES and _count(text, ",") >= MAX_JSON_VALUES:
        raise TooLarge(
            f"A JSON body may hold {MAX_JSON_VALUES} values. Send the tensors as binary."
        )
    if arrays and len(text) >= _LARGE_BYTES:
        try:
            return _ArrayReader().read(text)
        except (_Unusual, ValueError, TypeError, RuntimeError, KeyError):
            pass
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(
            f"The body is not valid UTF-8 JSON: {error}. Names take double quotes, and NaN and "
            'infinities are the strings "NaN", "Infinity" and "-Infinity".',
            "invalid_json",
        ) from None
    except RecursionError:
        raise InvalidInput("The JSON is nested too deeply.", "invalid_json") from None


def read_as(value: Any, kind: type[T], example: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error)[:300].replace("`", "'")
        raise InvalidInput(
            f"{problem}. A request looks like {example}", "invalid_request"
        ) from None


def read_naming_model(value: Any, kind: type[T], example: str, stages: Stages) -> T:
    """Reads a request, and first notes the model that it names, where a refusal then counts."""
    if isinstance(value, dict):
        stages.named = value.get("model"), value.get("version")
    return read_as(value, kind, example)


class _ArrayReader:
    def __init__(self) -> None:
        self._lists = 0

    def read(self, text: memoryview) -> Any:
        value = self._plain(simdjson.Parser().parse(text))
        # simdjson flattens a list that sits among numbers, which only this count reveals.
        if self._lists != _count(text, "["):
            raise _Unusual
        return value

    def _plain(self, node: Any) -> Any:
        if not isinstance(node, simdjson.Object | simdjson.Array):
            return node
        if isinstance(node, simdjson.Array) and (array := self._numbers(node)) is not None:
            return array
        if len(node) > _MANY_VALUES:
            raise _Unusual
        if isinstance(node, simdjson.Object):
            members = {name: self._plain(node[name]) for name in node}
            if len(members) != len(node):
                raise _Unusual
            return members
        self._lists += 1
        return [self._plain(item) for item in node]

    def _numbers(self, node: Any) -> Array | None:
        shape: list[int] = []
        first = node
        while isinstance(first, simdjson.Array) and len(first) and len(shape) < MAX_RANK:
            shape.append(len(first))
            first = first[0]
        if type(first) not in (int, float) or math.prod(shape) < _MANY_VALUES:
            return None
        self._check_regular(node, shape)
        if isinstance(first, int):
            try:  # As floats, large integers would lose digits.
                return np.frombuffer(node.as_buffer(of_type="i"), np.int64).reshape(shape)
            except TypeError:
                pass
        return np.frombuffer(node.as_buffer(of_type="d"), np.float64).reshape(shape)

    def _check_regular(self, node: Any, shape: list[int]) -> None:
        if not isinstance(node, simdjson.Array) or len(node) != shape[0]:
            raise _Unusual
        self._lists += 1
        if inner := shape[1:]:
            for item in node:
                self._check_regular(item, inner)


def _count(text: memoryview, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))
