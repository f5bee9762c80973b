"""Makes the option `image` of the settings that transformers and timm publish."""

import json
from collections.abc import Iterator
from typing import Any

from enginesmith.tasks.published import Choice, PublishedModel

Settings = dict[str, Any]

# By Pillow's numbers.
_RESAMPLES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# From this size on, ConvNeXt's and ResNet's processor stretches a picture, and cuts nothing off.
_UNCROPPED_SIDE = 384


def task_of(model: PublishedModel) -> None:
    """Names no task, as image inputs need none."""


def choices(model: PublishedModel, task: str | None) -> Iterator[Choice]:
    shapes = [shape for shape in model.inputs.values() if len(shape) == 4]
    if len(shapes) != 1:
        return
    if stated := model.stated.get("image"):
        yield Choice.of("image", stated, None)
        return
    path, config = model.read("preprocessor_config.json")
    if config.keys() & {"image_mean", "size"}:
        settings = from_preprocessor(config)
    elif timm := model.config.get("pretrained_cfg"):
        path, settings = model.config_path, from_timm(timm)
    else:
        return
    if all(isinstance(size, int) for size in shapes[0][2:]):  # The graph settles the size.
        for key in ("size", "short_side", "max_side", "multiple_of"):
            settings.pop(key, None)
        settings["fit"] = settings["fit"].replace("limit", "resize")
    yield Choice.of("image", json.dumps(settings), path)


def from_preprocessor(config: Settings) -> Settings:
    """Reads a preprocessor_config.json. Older ones give a size as one number."""
    settings = _fit(config) | {"resample": _RESAMPLES.get(config.get("resample", 2), "bilinear")}
    is_rescaled = config.get("do_rescale", True)
    scale = (config.get("rescale_factor") or 1 / 255) if is_rescaled else 1
    means, stds = [0.0], [1.0]
    if config.get("do_normalize", True) and config.get("image_mean") is not None:
        means, stds = _each(config["image_mean"]), _each(config["image_std"])
    # EfficientNet's processor may subtract 1 first, and divide by std a second time.
    if is_rescaled and config.get("rescale_offset"):
        means = [mean + 1 for mean in means]
    if config.get("include_top"):
        again = _each(config["image_std"])
        stds = again if stds == [1] else [round(std * std, 9) for std in again]
    if (means, stds) != ([0], [1]):
        settings |= {"mean": means, "std": stds}
    if abs(scale * 255 - 1) > 1e-6 or max(*means, *stds) > 1:
        settings["scale"] = scale
    return settings | ({"channels": "bgr"} if config.get("do_flip_channel_order") else {})


def from_timm(config: Settings) -> Settings:
    """Reads the `pretrained_cfg` of a config.json."""
    settings = {"size": config["input_size"][1:], "fit": "resize"}
    if config.get("crop_mode") != "squash":
        settings |= {"fit": "crop", "crop_fraction": min(config.get("crop_pct", 0.875), 1)}
    resample = config.get("interpolation", "bicubic")
    return settings | {"resample": resample, "mean": config["mean"], "std": config["std"]}


def _fit(config: Settings) -> Settings:
    size = config.get("size") or {}
    named = size if isinstance(size, dict) else {}
    shortest = size if isinstance(size, int) else named.get("shortest_edge")
    longest = named.get("longest_edge") or config.get("max_size")
    processor = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    if "max_height" in named:
        shortest = longest = min(named["max_height"], named["max_width"])
    if shortest and longest:
        # YOLOS sees only whole patches, and its boxes are shares of those.
        step = {"multiple_of": 16} if processor.startswith("Yolos") else {}
        return {"fit": "limit", "short_side": shortest, "max_side": longest} | step
    if config.get("do_center_crop") and config.get("crop_size"):
        crop = _sides(config["crop_size"])
        # LeViT's and PoolFormer's processors scale a picture to more than its stated size.
        share = 0.875 if processor.startswith("Levit") else config.get("crop_pct") or 1
        fraction = min(share * min(crop) / (shortest or min(_sides(size or crop))), 1)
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


def _each(numbers: Any) -> list[float]:
    return numbers if isinstance(numbers, list) else [numbers]
