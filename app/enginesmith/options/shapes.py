"""Reads shapes as people type them, `input:1x3x224x224` and `batch=1:8:32`, and checks profiles."""

import re

from enginesmith.core.names import NAME
from enginesmith.core.options.values import invalid_option, is_object, parse_object, parse_pairs
from enginesmith.core.profiles import Range
from enginesmith.core.shapes import FREE, MAX_DIMENSION, MAX_RANK, Shape

MAX_PROFILES = 16
SHAPES_EXAMPLE = "input:1x3x224x224,mask:1x128"
DIMS_EXAMPLE = "batch=1:8:32,seq=128"

_SIZE = re.compile(r"[0-9]{1,10}")


def parse_shapes(option: str, value: object) -> dict[str, Shape]:
    return parse_pairs(option, str(value), ":", SHAPES_EXAMPLE, _parse_shape)


def parse_dims(option: str, value: object) -> dict[str, tuple[int, int, int]]:
    if is_object(value):
        return parse_object(option, value, '{"batch": [1, 8, 32]}', _parse_span)
    return parse_pairs(option, str(value), "=", DIMS_EXAMPLE, _parse_span)


def join_shapes(
    lows: dict[str, Shape], bests: dict[str, Shape], highs: dict[str, Shape]
) -> dict[str, Range]:
    """Makes a profile of min, opt and max shapes. As in trtexec, opt alone fixes a shape."""
    ranges = {}
    for name in {**bests, **lows, **highs}:
        if name not in bests and not (name in lows and name in highs):
            problem = f"'{name[:200]}' is missing. Give it here, or in min_shapes and max_shapes."
            raise invalid_option("opt_shapes", problem)
        best = bests[name] if name in bests else highs[name]
        ranges[name] = Range(lows.get(name, best), best, highs.get(name, best))
    return ranges


def check_profiles(option: str, profiles: dict[str, dict[str, Range]]) -> None:
    if len(profiles) > MAX_PROFILES:
        raise invalid_option(option, f"an engine has at most {MAX_PROFILES} profiles.")
    for profile, ranges in profiles.items():
        if not NAME.fullmatch(profile):
            problem = f"profile name '{profile[:80]}' must be 1-64 letters, digits, '.', '_', '-'."
            raise invalid_option(option, problem)
        for name, bounds in ranges.items():
            if flaw := _range_flaw(bounds):
                shapes = f"min {list(bounds.min)}, opt {list(bounds.opt)}, max {list(bounds.max)}"
                problem = f"input '{name[:200]}' of profile '{profile}' has {shapes[:400]}: {flaw}."
                raise invalid_option(option, problem)


def _range_flaw(bounds: Range) -> str | None:
    if not len(bounds.min) == len(bounds.opt) == len(bounds.max):
        return "all three need the same number of dimensions"
    if len(bounds.min) > MAX_RANK and not bounds.values:
        return f"a tensor has at most {MAX_RANK} dimensions"
    for low, best, high in zip(bounds.min, bounds.opt, bounds.max, strict=True):
        if max(abs(low), abs(best), abs(high)) > MAX_DIMENSION or (low < 0 and not bounds.values):
            return f"sizes run from 0 to {MAX_DIMENSION}"
        if low > best or (best > high and (high != FREE or bounds.values)):
            return "each dimension needs min <= opt <= max"
    return None


def _parse_size(text: str) -> int:
    if not _SIZE.fullmatch(text.strip()) or int(text) > MAX_DIMENSION:
        raise ValueError(f"'{text.strip()[:40]}' is not a size from 0 to {MAX_DIMENSION}")
    return int(text)


def _parse_shape(text: str) -> Shape:
    if text.lower() == "scalar":
        return ()
    return tuple(_parse_size(size) for size in re.split("[xX\u00d7]", text))


def _parse_span(text: str) -> tuple[int, int, int]:
    sizes = [_parse_size(size) for size in text.split(":")]
    if len(sizes) not in (1, 3):
        raise ValueError("it needs one size, or min:opt:max")
    low, best, high = sizes * 3 if len(sizes) == 1 else sizes
    if not low <= best <= high:
        raise ValueError("it needs min <= opt <= max")
    return low, best, high
