"""The option `image`, from the settings that transformers and timm publish."""

from typing import Any

Settings = dict[str, Any]

# By Pillow's numbers.
_RESAMPLES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# From this size on, ConvNeXt's and ResNet's processor stretches a picture, and cuts nothing off.
_UNCROPPED_SIDE = 384


def from_preprocessor(config: Settings) -> Settings:
    """A preprocessor_config.json. Older ones give a size as one number."""
    settings = _fit(config) | {"resample": _RESAMPLES.get(config.get("resample", 2), "bilinear")}
    if not config.get("do_rescale", True):
        settings["scale"] = 1
    elif abs((scale := config.get("rescale_factor") or 1 / 255) * 255 - 1) > 1e-6:
        settings["scale"] = scale
    if config.get("do_normalize", True) and config.get("image_mean") is not None:
        settings |= {"mean": config["image_mean"], "std": config["image_std"]}
    return settings | ({"channels": "bgr"} if config.get("do_flip_channel_order") else {})


def from_timm(config: Settings) -> Settings:
    """The `pretrained_cfg` of a config.json."""
    settings = {"size": config["input_size"][1:], "fit": "resize"}
    if config.get("crop_mode") != "squash":
        settings |= {"fit": "crop", "crop_fraction": min(config.get("crop_pct", 0.875), 1)}
    resample = config.get("interpolation", "bicubic")
    return settings | {"resample": resample, "mean": config["mean"], "std": config["std"]}


def _fit(config: Settings) -> Settings:
    size = config.get("size") or {}
    named = size if isinstance(size, dict) else {}
    shortest = size if isinstance(size, int) else named.get("shortest_edge")
    if shortest and (longest := named.get("longest_edge") or config.get("max_size")):
        return {"fit": "limit", "short_side": shortest, "max_side": longest}
    if config.get("do_center_crop") and config.get("crop_size"):
        crop = _sides(config["crop_size"])
        fraction = min(min(crop) / (shortest or min(_sides(size or crop))), 1)
        return {"size": crop, "fit": "crop", "crop_fraction": round(fraction, 6)}
    if shortest and shortest < _UNCROPPED_SIDE and config.get("crop_pct"):
        return {"size": shortest, "fit": "crop", "crop_fraction": config["crop_pct"]}
    if "height" not in named and isinstance(size, dict) and not shortest:
        return {"fit": "resize"}
    return {"size": shortest or _sides(size), "fit": "resize"}


def _sides(size: Any) -> list[int]:
    if isinstance(size, dict):
        return [size["height"], size["width"]]
    return [size, size] if isinstance(size, int) else list(size)
