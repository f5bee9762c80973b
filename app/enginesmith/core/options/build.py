"""The options of a build, read from form fields or a JSON body."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

import msgspec

from enginesmith.core.errors import InvalidInput
from enginesmith.core.options.shapes import (
    MAX_DIMENSION,
    MAX_RANK,
    invalid_option,
    join_shapes,
    parse_dims,
    parse_pairs,
    parse_shapes,
    parse_span,
)
from enginesmith.core.profiles import DEFAULT_PROFILE, Range
from enginesmith.core.tensors import FREE
from enginesmith.tasks.detection.spec import BoxLayout
from enginesmith.tasks.pictures.options import ImageOptions, parse_image
from enginesmith.tasks.text.spec import TEXT_TASKS, Pooling, TextTask

Task = Literal["embed", "rerank", "classify", "detect"]

MAX_PROFILES = 16
MAX_WORKSPACE_MB = 2**20
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")

_SHAPE_OPTIONS = ("min_shapes", "opt_shapes", "max_shapes")
_TRTEXEC_NAMES = {name.replace("_", ""): name for name in _SHAPE_OPTIONS}
_WORDS = {
    "backend": ("auto", "tensorrt", "onnxruntime"),
    "precision": ("model", "fp16", "int8", "auto"),
    "batching": ("auto", "off"),
    "task": get_args(Task),
    "boxes": get_args(BoxLayout),
    "pooling": get_args(Pooling),
}
_SWITCHES = {"true": True, "1": True, "yes": True, "on": True}
_SWITCHES |= {"false": False, "0": False, "no": False, "off": False}


@dataclass(frozen=True)
class BuildOptions:
    # "auto" is settled before a build is queued.
    backend: Literal["auto", "tensorrt", "onnxruntime"] = "auto"
    workspace_mb: int | None = None
    precision: Literal["model", "fp16", "int8", "auto"] = "model"
    # As stated: inputs may be missing, and nothing has been checked against the graph yet.
    profiles: dict[str, dict[str, Range]] = field(default_factory=dict)
    dims: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    batching: Literal["auto", "off"] = "auto"
    dynamic_batch: bool = False
    # With no fills, requests are padded where the build proves that harmless.
    pad: dict[str, float] | Literal["off"] = field(default_factory=dict)
    refit: bool = False
    fallback: bool = False
    # Overrides the precision's own tolerance in verification.
    tolerance: float | None = None
    image: dict[str, ImageOptions] = field(default_factory=dict)
    task: Task | None = None
    # For `detect`. None is what the outputs' shapes tell.
    boxes: BoxLayout | None = None
    # For `embed`. None is the mean, at unit length.
    pooling: Pooling | None = None
    normalize: bool | None = None
    # In tokens. None is the longest that the model and its profile take.
    max_length: int | None = None
    # By input: the output that a sequence's next step gets there.
    state: dict[str, str] = field(default_factory=dict)

    @property
    def fills(self) -> dict[str, float]:
        return {} if self.pad == "off" else self.pad

    @property
    def text_task(self) -> TextTask | None:
        return None if self.task == "detect" else self.task


OPTION_NAMES = (*(option.name for option in fields(BuildOptions)), *_SHAPE_OPTIONS)


def parse_options(given: Mapping[str, object], default_backend: str = "auto") -> BuildOptions:
    """Values are text, as in a form, or JSON values. Empty ones count as not given."""
    values: dict[str, Any] = {"backend": default_backend}
    for raw_name, raw in given.items():
        name = _known_name(raw_name)
        value = raw.lstrip("\ufeff").strip() if isinstance(raw, str) else raw
        if value not in (None, "", {}, "{}"):
            values[name] = _storable(name, _parse_value(name, value))

    shapes = [values.pop(name, {}) for name in _SHAPE_OPTIONS]
    ways = [way for way in ("profiles", "dims") if values.get(way)]
    if any(shapes):
        ways.append("min/opt/max_shapes")
        values["profiles"] = {DEFAULT_PROFILE: join_shapes(*shapes)}
    if len(ways) > 1:
        raise invalid_option(ways[0], f"it and {ways[1]} both state profiles. Keep one.")

    options = BuildOptions(**values)
    _check_profiles(options.profiles, "profiles" if "profiles" in ways else "opt_shapes")
    if options.fills and options.batching == "off":
        raise invalid_option("pad", "padding only serves batching, which is off. Drop one.")
    if options.boxes and options.task != "detect":
        raise invalid_option("boxes", "it only serves task=detect. Add that, or drop this.")
    _check_text(options)
    return options


def revise_options(
    earlier: BuildOptions, given: Mapping[str, object], default_backend: str
) -> BuildOptions:
    """`earlier`, changed where `given` speaks. None resets an option."""
    changes = {_known_name(name): value for name, value in given.items()}
    kept = msgspec.json.decode(msgspec.json.encode(earlier))
    if changes.keys() & {"profiles", "dims", *_SHAPE_OPTIONS}:
        del kept["profiles"], kept["dims"]
    return parse_options(kept | changes, default_backend)


def require_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise InvalidInput(
            f"The name '{name[:80]}' is not valid. Use 1-64 letters, digits, '.', '_' or '-', "
            "starting with a letter or digit.",
            "invalid_name",
        )
    return name


def require_files(options: BuildOptions, has_sample: bool, has_tokenizer: bool) -> None:
    if options.text_task and not has_tokenizer:
        problem = f"{options.task} takes text. Upload the model's tokenizer.json as 'tokenizer'."
        raise invalid_option("task", problem)
    if options.precision == "int8" and not has_sample:
        problem = "int8 calibrates on real inputs. Upload them as 'sample', an .npz by input name."
        raise invalid_option("precision", problem)


def require_task(options: BuildOptions, has_tokenizer: bool) -> None:
    if has_tokenizer and not options.text_task:
        raise invalid_option("task", f"a tokenizer needs one of {', '.join(TEXT_TASKS)}.")


def parse_switch(name: str, value: object) -> bool:
    switch = _SWITCHES.get(str(value).strip().lower())
    if switch is None:
        raise invalid_option(name, f"'{str(value)[:40]}' is neither true nor false.")
    return switch


def _known_name(raw: str) -> str:
    name = raw.strip().lower().replace("-", "_")
    name = _TRTEXEC_NAMES.get(name, name)
    if name not in OPTION_NAMES:
        close = difflib.get_close_matches(name[:64], OPTION_NAMES, n=1)
        hint = f"Did you mean '{close[0]}'?" if close else f"Use: {', '.join(OPTION_NAMES)}."
        raise invalid_option(raw[:64], f"there is no such option. {hint}")
    return name


def _parse_value(name: str, value: object) -> object:
    if isinstance(value, str) and value.lower().endswith(".json"):
        raise invalid_option(name, "it names a file, not its content. With curl, put @ before it.")
    if name in _WORDS:
        word = str(value).lower()
        if word not in _WORDS[name]:
            raise invalid_option(name, f"'{word[:40]}' is not one of {', '.join(_WORDS[name])}.")
        return word
    match name:
        case "dynamic_batch" | "refit" | "fallback" | "normalize":
            return parse_switch(name, value)
        case "workspace_mb":
            megabytes = _convert(name, value, int, "4096")
            if not 1 <= megabytes <= MAX_WORKSPACE_MB:
                raise invalid_option(name, f"it must be from 1 to {MAX_WORKSPACE_MB}.")
            return megabytes
        case "max_length":
            tokens = _convert(name, value, int, "256")
            if not 1 <= tokens <= MAX_DIMENSION:
                raise invalid_option(name, "it must be a number of tokens, such as 256.")
            return tokens
        case "tolerance":
            tolerance = _convert(name, re.sub(r"^\.", "0.", str(value)), float, "0.01")
            if not 0 < tolerance < math.inf:
                raise invalid_option(name, "it must be a number above 0, such as 0.01.")
            return tolerance
        case "profiles":
            example = '{"small": {"input": {"min": [1, 8], "opt": [4, 8], "max": [8, 8]}}}'
            return _convert(name, value, dict[str, dict[str, Range]], example)
        case "dims":
            if _is_object(value):
                return _from_object(name, value, '{"batch": [1, 8, 32]}', parse_span)
            return parse_dims(str(value))
        case "pad":
            if (word := str(value).lower()) in ("auto", "off"):
                return word if word == "off" else {}
            if _is_object(value):
                return _from_object(name, value, '{"input_ids": 0}', _parse_fill)
            return parse_pairs(name, str(value), ":", "input_ids:0,attention_mask:0", _parse_fill)
        case "state":
            if _is_object(value):
                return _convert(name, value, dict[str, str], '{"state": "next_state"}')
            return parse_pairs(name, str(value), "=", "h=next_h,c=next_c", str)
        case "image":
            return parse_image(value)
        case _:
            return parse_shapes(name, str(value))


def _convert(name: str, value: object, kind: Any, example: str) -> Any:
    try:
        if isinstance(value, str):
            return msgspec.json.decode(value, type=kind, strict=False)
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise invalid_option(name, f"{str(error)[:300]}. Write it like {example}") from None


def _is_object(value: object) -> bool:
    return isinstance(value, dict) or str(value).startswith("{")


def _from_object(name: str, value: object, example: str, parse: Callable[[str], object]) -> object:
    """A build reports some options as JSON objects, so that form is accepted back."""
    items = _convert(name, value, dict[str, Any], example).items()
    try:
        return {
            key: parse(":".join(map(str, item)) if isinstance(item, list) else str(item))
            for key, item in items
        }
    except ValueError as error:
        raise invalid_option(name, f"{error}. Write it like {example}") from None


def _storable(name: str, value: object) -> object:
    """Postgres keeps no NUL, and JSON no half of a surrogate pair."""
    with suppress(UnicodeError):
        if b"\\u0000" not in msgspec.json.encode(value):
            return value
    raise invalid_option(name, "a name in it holds a NUL, or bytes that are not UTF-8 text.")


def _parse_fill(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(fill := float(text)):
            return fill
    raise ValueError(f"'{text[:40]}' is not a finite number")


def _check_text(options: BuildOptions) -> None:
    for name in ("pooling", "normalize"):
        if getattr(options, name) is not None and options.task != "embed":
            raise invalid_option(name, "it only serves task=embed. Add that, or drop this.")
    if options.max_length and not options.text_task:
        problem = "it only serves the tasks embed, rerank and classify. Add one, or drop this."
        raise invalid_option("max_length", problem)


def _check_profiles(profiles: dict[str, dict[str, Range]], option: str) -> None:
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
