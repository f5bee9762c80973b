"""Writes and reads COCO's run-length form of a mask: {"size": [height, width], "counts": TEXT}.

Runs go down each column in turn, and start outside the mask. From the fourth on, a run is stored
as its difference from the one two before. Each number takes five bits to a character, low bits
first. A sixth bit says that more follow, and 48 is added to make it printable.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from enginesmith.core.tensors import Array

_BITS, _MORE, _ZERO = 5, 32, 48
# In bits. No picture has so many pixels.
_LONGEST = 40


def encode_runs(runs: Array) -> str:
    numbers = runs.astype(np.int64)
    numbers[3:] -= runs[1:-2]
    # The highest bit of the last character is the sign.
    magnitudes = np.where(numbers < 0, ~numbers, numbers)
    lengths = np.frexp(magnitudes)[1] // _BITS + 1
    ends = lengths.cumsum()
    places = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
    characters = (np.repeat(numbers, lengths) >> (_BITS * places) & (_MORE - 1)) + _MORE + _ZERO
    characters[ends - 1] -= _MORE
    return str(characters.astype(np.uint8).tobytes().decode())


def decode_runs(counts: str | Sequence[int]) -> Array:
    """Decodes COCO's run lengths, compressed or as a plain list."""
    if not isinstance(counts, str):
        return np.array(counts, np.int64).ravel()
    runs: list[int] = []
    number = shift = 0
    for character in counts:
        bits = ord(character) - _ZERO
        number, shift = number | (bits & (_MORE - 1)) << shift, shift + _BITS
        if shift > _LONGEST or not 0 <= bits < 2 * _MORE:
            raise ValueError("These are not the counts of a mask.")
        if not bits & _MORE:
            number -= (number >> (shift - 1)) << shift
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return np.array(runs, np.int64)


def mask_pixels(mask: Mapping[str, Any]) -> Array:
    """Returns a mask as booleans of [height, width]."""
    runs = decode_runs(mask["counts"])
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(mask["size"], order="F")


def mask_area(mask: Mapping[str, Any]) -> int:
    return int(decode_runs(mask["counts"])[1::2].sum())


def area_between(one: Mapping[str, Any], other: Mapping[str, Any]) -> int:
    """Counts the pixels that only one of two masks of the same size covers."""
    edges = [decode_runs(mask["counts"]).cumsum() for mask in (one, other)]
    return int(np.diff(np.sort(np.concatenate(edges)))[::2].sum())
