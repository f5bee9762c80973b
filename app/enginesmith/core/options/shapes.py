"""Parsers for shapes as people type them: `input:1x3x224x224` and `batch=1:8:32`."""

import re
from collections.abc import Callable
from typing import TypeVar

from enginesmith.core.errors import InvalidInput
from enginesmith.core.profiles import Range
from enginesmith.core.tensors import Shape

T = TypeVar("T")

MAX_DIMENSION = 2**31 - 1
MAX_RANK = 8

_QUOTES = "'\""
_SIZE = re.compile(r"[0-9]{1,10}")


def invalid_option(option: str, problem: str) -> InvalidInput:
    # A command line can hold bytes that are not text, which no JSON reply could carry.
    option, problem = (text.encode(errors="replace").decode() for text in (option, problem))
    return InvalidInput(f"Option '{option}': {problem}", "invalid_option", option=option)


def parse_pairs(
    option: str, text: str, separator: str, example: str, parse_value: Callable[[str], T]
) -> dict[str, T]:
    """Read `name<separator>value,...`. A name may be quoted, and may hold the separator."""
    pairs: dict[str, T] = {}
    for entry in _split_entries(text):
        name, _, value = entry.rpartition(separator)
        name = _unquote(name)
        try:
            if not name:
                raise ValueError("it has no name")
            parsed = parse_value(_unquote(value))
        except ValueError as error:
            problem = f"cannot read '{entry[:200]}': {error}. Write it like {example}"
            raise invalid_option(option, problem) from None
        if pairs.setdefault(name, parsed) != parsed:
            raise invalid_option(option, f"'{name[:200]}' is given twice, differently. Keep one.")
    return pairs


def parse_shapes(option: str, text: str) -> dict[str, Shape]:
    return parse_pairs(option, text, ":", "input:1x3x224x224,mask:1x128", _parse_shape)


def parse_dims(text: str) -> dict[str, tuple[int, int, int]]:
    return parse_pairs("dims", text, "=", "batch=1:8:32,seq=128", parse_span)


def join_shapes(
    lows: dict[str, Shape], bests: dict[str, Shape], highs: dict[str, Shape]
) -> dict[str, Range]:
    """As in trtexec, `opt_shapes` alone fixes a shape."""
    ranges = {}
    for name in {**bests, **lows, **highs}:
        if name not in bests and not (name in lows and name in highs):
            problem = f"'{name[:200]}' is missing. Give it here, or in min_shapes and max_shapes."
            raise invalid_option("opt_shapes", problem)
        best = bests[name] if name in bests else highs[name]
        ranges[name] = Range(lows.get(name, best), best, highs.get(name, best))
    return ranges


def _split_entries(text: str) -> list[str]:
    text = text.strip()
    if text and text[0] in _QUOTES and text.count(text[0]) == 2:
        text = _unquote(text)
    entries = re.findall(r"""(?:'[^']*'|"[^"]*"|[^,\n])+""", text)
    return [entry.strip() for entry in entries if entry.strip()]


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in _QUOTES else text


def _parse_size(text: str) -> int:
    if not _SIZE.fullmatch(text.strip()) or int(text) > MAX_DIMENSION:
        raise ValueError(f"'{text.strip()[:40]}' is not a size from 0 to {MAX_DIMENSION}")
    return int(text)


def _parse_shape(text: str) -> Shape:
    if text.lower() == "scalar":
        return ()
    return tuple(_parse_size(size) for size in re.split("[xX\u00d7]", text))


def parse_span(text: str) -> tuple[int, int, int]:
    sizes = [_parse_size(size) for size in text.split(":")]
    if len(sizes) not in (1, 3):
        raise ValueError("it needs one size, or min:opt:max")
    low, best, high = sizes * 3 if len(sizes) == 1 else sizes
    if not low <= best <= high:
        raise ValueError("it needs min <= opt <= max")
    return low, best, high
