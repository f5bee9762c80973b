"""Reads the settings of timm's transform for evaluation."""

from collections.abc import Sequence
from typing import Any

from enginesmith.tasks.pictures.published.processors import IMAGENET, Settings, UnknownSetting

_FITS = {"center": "crop", "squash": "squash", "border": "border"}
_RESAMPLES = ("nearest", "bilinear", "bicubic", "lanczos")


def from_timm(config: Settings, fixed: Sequence[Any] | None) -> Settings:
    """Returns the settings of `image` for a `pretrained_cfg`, at the graph's size if `fixed`."""
    mode, resample = config.get("crop_mode") or "center", config.get("interpolation") or "bicubic"
    if mode not in _FITS:
        raise UnknownSetting(f"has the crop_mode {mode}, which is not served.")
    if resample not in _RESAMPLES:
        raise UnknownSetting(f"has the interpolation {resample}, which is not served.")
    usual = config["input_size"][1:]
    size, fraction = list(fixed or usual), config.get("crop_pct") or 0.875
    if size != usual and size == (config.get("test_input_size") or [])[1:]:
        fraction = config.get("test_crop_pct") or fraction
    settings: Settings = {"size": size, "fit": _FITS[mode]}
    settings |= {"crop_from": [int(side / fraction) for side in size], "rounding": "timm"}
    if fraction > 1 and mode != "border":
        settings["fill"] = 0
    mean, std = (config.get(key) or IMAGENET[f"image_{key}"] for key in ("mean", "std"))
    settings |= {"resample": resample, "mean": mean, "std": std}
    return settings | ({"scale": 1 / 255} if max(*mean, *std) > 1 else {})
