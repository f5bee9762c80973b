"""The option `image`: which inputs are pictures, and how a model wants them prepared."""

import difflib
import re
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args

import msgspec

from enginesmith.core.errors import InvalidInput
from enginesmith.core.options.declaration import OptionGroup, option
from enginesmith.core.options.values import invalid_option, plain_name
from enginesmith.core.picture_choices import Channels, Fit, Layout, Resample, Rounding

# Stands for the name of the model's one image-like input.
ONLY_IMAGE = "*"
MAX_SIDE = 8192

Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
Offset = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
Factor = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]

Preset = Literal["imagenet", "yolo", "detr"]

_EXAMPLE = '{"size": 224, "fit": "resize", "mean": 0.5, "std": 0.5}'
_PRESET_USES = "Use imagenet for a classifier, yolo or detr for a detector, or JSON like"
_CHOICES = {"fit": Fit, "resample": Resample, "layout": Layout, "channels": Channels}
_CHOICES |= {"rounding": Rounding}


@dataclass(frozen=True)
class ImageOptions:
    """One input's settings, as stated. The graph, and then the preset, settle what is None."""

    preset: Preset | None = None
    # Height, then width.
    size: tuple[Side, Side] | None = None
    fit: Fit | None = None
    crop_fraction: Annotated[float, msgspec.Meta(ge=0.1, le=1)] | None = None
    resample: Resample | None = None
    layout: Layout | None = None
    channels: Channels | None = None
    scale: Factor | None = None
    mean: tuple[Offset, ...] | None = None
    std: tuple[Factor, ...] | None = None
    fill: Annotated[int, msgspec.Meta(ge=0, le=255)] | None = None
    max_side: Side | None = None
    short_side: Side | None = None
    multiple_of: Side | None = None
    closest_side: Side | None = None
    shrink: bool | None = None
    crop_from: tuple[Side, Side] | None = None
    rounding: Rounding | None = None

    @property
    def implied_fit(self) -> Fit | None:
        fits = (fits[0] for name, fits in SERVED_FITS.items() if getattr(self, name) is not None)
        return self.fit or next(fits, None)


# The settings that serve only some fits. Where no fit is stated, they imply the first.
SERVED_FITS: dict[str, tuple[Fit, ...]] = {
    **dict.fromkeys(("crop_fraction", "crop_from"), ("crop", "squash", "border")),
    **dict.fromkeys(("max_side", "short_side", "closest_side"), ("limit",)),
    **dict.fromkeys(("multiple_of", "shrink"), ("limit",)),
}
_RIVALS = (("crop_fraction", "crop_from"), ("short_side", "closest_side"))
_SIZES = ("size", "crop_from")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


PRESETS = {
    "imagenet": ImageOptions(
        size=(224, 224),
        fit="crop",
        crop_fraction=0.875,
        resample="bicubic",
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
    ),
    "yolo": ImageOptions(size=(640, 640), fit="letterbox", resample="linear"),
    "detr": ImageOptions(
        size=(800, 800),
        fit="limit",
        short_side=800,
        max_side=1333,
        rounding="detr",
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
    ),
}

_SETTINGS = [setting.name for setting in fields(ImageOptions)]


@dataclass(frozen=True)
class PictureOptions(OptionGroup):
    # By input.
    image: dict[str, ImageOptions] = option(
        "Requests send",
        "Takes pictures, prepared as for imagenet, yolo or detr, or by settings in JSON.",
        default={},
        parse=lambda _, value: parse_image(value),
        short_form=ImageOptions,
        example=_EXAMPLE,
    )


OPTIONS = PictureOptions


def parse_image(value: object) -> dict[str, ImageOptions]:
    """Reads a preset's name, an object of settings, or an object of either by input name."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise _invalid(f"{error}. Write it like {_EXAMPLE}") from None
    if isinstance(value, dict) and value and all(_is_by_name(*item) for item in value.items()):
        if ONLY_IMAGE in value and len(value) > 1:
            raise _invalid(f"'{ONLY_IMAGE}' stands for the only image input. Name each of several.")
        return {name: _parse_one(settings) for name, settings in value.items()}
    return {ONLY_IMAGE: _parse_one(value)}


def _is_by_name(key: str, value: object) -> bool:
    is_preset = isinstance(value, str) and _word(value) in PRESETS and _word(key) != "preset"
    return is_preset or isinstance(value, dict)


def _parse_one(value: object) -> ImageOptions:
    if isinstance(value, str):
        value = {"preset": value}
    if not isinstance(value, dict):
        raise _invalid(f"it takes a preset or a JSON object. Write it like {_EXAMPLE}")
    settings = {_known_setting(key): item for key, item in value.items()}
    given = {name: _spelled_out(name, item) for name, item in settings.items()}
    if given.get("preset") not in (None, *PRESETS):
        problem = f"there is no preset '{str(given['preset'])[:40]}'"
        raise _invalid(f"{problem}. {_PRESET_USES} {_EXAMPLE}")
    for name, kind in _CHOICES.items():
        if given.get(name) not in (None, *get_args(kind)):
            choices = ", ".join(get_args(kind))
            raise _invalid(f"'{name}' is '{str(given[name])[:40]}', not one of {choices}.")
    try:
        options = msgspec.convert(given, ImageOptions, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = str(error)[:200].replace("`", "'")
        raise _invalid(f"{problem}. Write it like {_EXAMPLE}") from None
    _check(options)
    return options


def _check(options: ImageOptions) -> None:
    for name, values in (("mean", options.mean), ("std", options.std)):
        if values is not None and len(values) not in (1, 3):
            raise _invalid(f"'{name}' takes one number, or one for each of three channels.")
        if values and max(values) > 1 and options.scale is None:
            raise _invalid(
                f"'{name}' holds {max(values):g}, but pixels are scaled to 0-1 first. For figures "
                'on the scale of 0-255, add "scale": 1; otherwise "scale": 0.003921569.'
            )
    for name, fits in SERVED_FITS.items():
        if getattr(options, name) is not None and options.implied_fit not in fits:
            served = " or ".join(map(repr, fits))
            raise _invalid(f"'{name}' only serves the fit {served}. Drop one.")
    for one, other in _RIVALS:
        if getattr(options, one) and getattr(options, other):
            raise _invalid(f"'{one}' and '{other}' both say how far to scale. Drop one.")
    if options.fit == "border" and options.fill is not None:
        raise _invalid("the fit 'border' pads with the mean. Drop 'fill', or use 'letterbox'.")
    if options.size and options.implied_fit == "limit":
        raise _invalid("with the fit 'limit', each picture sets its own size. Drop 'size'.")


def _known_setting(key: str) -> str:
    name = plain_name(key)
    if name not in _SETTINGS:
        close = difflib.get_close_matches(name[:64], _SETTINGS, n=1)
        hint = f"Did you mean '{close[0]}'? " if close else ""
        raise _invalid(f"there is no setting '{key[:64]}'. {hint}Use: {', '.join(_SETTINGS)}.")
    return name


def _spelled_out(name: str, value: Any) -> Any:
    if isinstance(value, str):
        value = _word(value).replace("gray", "grey").replace("center", "centre")
    if value is None or name not in (*_SIZES, "mean", "std"):
        return value
    if name in _SIZES and isinstance(value, str):
        value = [side.strip() for side in re.split("[x\u00d7]", value)]
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * 2 if name in _SIZES and len(values) == 1 else values


def _word(text: str) -> str:
    return text.strip().lower()


def _invalid(problem: str) -> InvalidInput:
    return invalid_option("image", problem)
