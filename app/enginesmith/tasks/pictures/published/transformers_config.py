"""Reads the settings of an image processor of transformers."""

from typing import Any

from enginesmith.tasks.pictures.published.processors import (
    COMMON,
    PROCESSORS,
    Settings,
    UnknownSetting,
    processor_of,
)

# By Pillow's numbers. torchvision does the work, and breaks the ties of nearest in its own way.
_RESAMPLES = {0: "nearest-exact", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# From this size on, ConvNeXt's and ResNet's processor stretches a picture, and cuts nothing off.
_UNCROPPED_SIDE = 384
# Where a processor sets no limit, a profile still needs one: this many times the usual side.
_MOST_OBLONG = 2.5
# These bear on labels, or on where and in what form the result is made.
_HARMLESS = {
    *("image_processor_type", "feature_extractor_type", "processor_class", "auto_map"),
    *("format", "do_convert_annotations", "return_segmentation_masks", "pad_and_return_pixel_mask"),
    *("do_reduce_labels", "reduce_labels", "do_convert_rgb", "transformers_version", "backend"),
    *("data_format", "input_data_format", "device", "disable_grouping", "return_tensors"),
    "image_seq_length",
}
_OF_SOME = {key for defaults in PROCESSORS.values() for key in defaults} - COMMON.keys()


def from_preprocessor(stated: Settings, model_type: str | None) -> Settings:
    """Returns the settings of `image` for a preprocessor_config.json, or raises UnknownSetting."""
    processor = processor_of(stated, model_type)
    config = _with_defaults(stated, processor)
    if config["resample"] not in _RESAMPLES:
        raise UnknownSetting(f"has resample {config['resample']}, a filter that is not served.")
    resample = _RESAMPLES[config["resample"]]
    if processor == "RfDetr" and resample != "bilinear":
        raise UnknownSetting(f"asks for {resample} with no antialiasing, which is not served.")
    fit = _fit(config, processor)
    _refuse_padding(config, fit)
    fit["resample"] = "linear" if processor == "RfDetr" else resample
    return fit | _values(config, processor)


def _with_defaults(stated: Settings, processor: str | None) -> Settings:
    for key in stated.keys() - COMMON.keys() - _HARMLESS - (_OF_SOME if processor else set()):
        if stated[key] and not key.startswith("_"):
            whose = "the service does not know" if processor else "needs an image_processor_type"
            raise UnknownSetting(f"has the setting {key}, which {whose}.")
    defaults = COMMON | PROCESSORS.get(processor or "", {})
    # The library takes a switch that is null for off.
    given = {k: v for k, v in stated.items() if v is not None or k.startswith("do_")}
    return {key: given.get(key, default) for key, default in defaults.items()}


def _fit(config: Settings, processor: str | None) -> Settings:
    crop = _sides(config["crop_size"]) if config["do_center_crop"] else None
    if crop and processor and processor.endswith(("Segformer", "DPT", "GLPN", "Detr", "Yolos")):
        raise UnknownSetting("has do_center_crop, though its processor has no such step.")
    if not config["do_resize"]:
        return {"size": crop, "fit": "centre", "fill": 0} if crop else _unlimited()
    if processor == "GLPN":
        return _unlimited(multiple_of=config["size_divisor"], rounding="down")
    size = _size(config, processor)
    if processor == "ConvNext" and size.keys() == {"shortest_edge"}:
        side = size["shortest_edge"]
        if crop not in (None, [side, side]):
            raise UnknownSetting("crops pictures twice, by crop_pct and to crop_size.")
        if side >= _UNCROPPED_SIDE:
            return {"size": [side, side], "fit": "resize"}
        crop, size = [side, side], {"shortest_edge": int(side / config["crop_pct"])}
    match sorted(size), crop:
        case ["shortest_edge"], [_, _]:
            return _cropped("crop", [size["shortest_edge"]] * 2, crop)
        case ["shortest_edge"], None:
            return _unlimited(short_side=size["shortest_edge"])
        case ["height", "width"], _:
            return _to_sides(config, _sides(size), crop)
        case ["longest_edge", "shortest_edge"], None:
            sides = {"short_side": size["shortest_edge"], "max_side": size["longest_edge"]}
            # YOLOS sees only whole patches, and its boxes are shares of those.
            step = {"multiple_of": 16} if processor == "Yolos" else {}
            return {"fit": "limit", **sides, "rounding": "detr", **step}
        case ["max_height", "max_width"], None if size["max_height"] == size["max_width"]:
            side = size["max_width"]
            return {"fit": "limit", "short_side": side, "max_side": side, "rounding": "down"}
    then = " before a crop" if crop else ""
    raise UnknownSetting(f"has the size {size}{then}, which is not served.")


def _size(config: Settings, processor: str | None) -> dict[str, int]:
    """Returns the size that the processor scales to. Older files give it as one number."""
    size = config["size"]
    if processor is None and isinstance(size, int) and config["do_center_crop"]:
        raise UnknownSetting("has no image_processor_type, to tell if its size is a square's.")
    if isinstance(size, int) and not config["default_to_square"]:
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    elif size and not isinstance(size, dict):
        size = dict(zip(("height", "width"), _sides(size), strict=True))
    size = {key: side for key, side in (size or {}).items() if side}
    if config.get("use_square_size"):
        return {"height": 224, "width": 224}
    if processor == "Levit" and "shortest_edge" in size:
        return {"shortest_edge": int(256 / 224 * size["shortest_edge"])}
    if processor == "PoolFormer":
        is_square = len(set(size.values())) == 1
        size = {"shortest_edge": max(size.values())} if is_square else size
        return {key: int(side / config["crop_pct"]) for key, side in size.items()}
    return dict(size)


def _to_sides(config: Settings, sides: list[int], crop: list[int] | None) -> Settings:
    step = config.get("ensure_multiple_of", 1)
    if config.get("keep_aspect_ratio"):
        if sides[0] != sides[1] or crop:
            raise UnknownSetting("has keep_aspect_ratio, which is served only for a square size.")
        return _unlimited(closest_side=sides[0], multiple_of=step)
    sides = [round(side / step) * step for side in sides]
    if crop and crop != sides:
        return _cropped("squash", sides, crop)
    return {"size": sides, "fit": "resize"}


def _cropped(fit: str, uncropped: list[int], crop: list[int]) -> Settings:
    is_padded = uncropped[0] < crop[0] or uncropped[1] < crop[1]
    return {"size": crop, "fit": fit, "crop_from": uncropped} | ({"fill": 0} if is_padded else {})


def _unlimited(**settings: Any) -> Settings:
    """Keeps the proportions. A picture past the profile is refused, as the library shrinks none."""
    if side := settings.get("short_side") or settings.get("closest_side"):
        settings["max_side"] = int(side * _MOST_OBLONG)
    return {"fit": "limit", **settings, "shrink": False}


def _refuse_padding(config: Settings, fit: Settings) -> None:
    """Refuses padding, which comes after the normalisation and so is no pixel's value."""
    if not config["do_pad"]:
        return
    if config["pad_size"] and _sides(config["pad_size"]) != fit.get("size"):
        raise UnknownSetting("pads pictures to its pad_size, which is not served.")
    if step := config.get("size_divisor"):
        sides = fit.get("size") or [fit.get("multiple_of", 1)]
        if any(side % step for side in sides):
            raise UnknownSetting("pads pictures to its size_divisor, which is not served.")


def _values(config: Settings, processor: str | None) -> Settings:
    """Returns the settings that make the graph's values of pixels."""
    scale = config["rescale_factor"] if config["do_rescale"] else 1
    means, stds = [0.0], [1.0]
    if config["do_normalize"] and config["image_mean"] is not None and processor != "MobileViT":
        means, stds = _each(config["image_mean"]), _each(config["image_std"])
    # EfficientNet's processor may subtract 1 first, and divide by std a second time.
    if config["do_rescale"] and config.get("rescale_offset"):
        means = [mean + 1 for mean in means]
    if config.get("include_top"):
        again = _each(config["image_std"])
        stds = again if stds == [1] else [round(std * std, 9) for std in again]
    settings: Settings = {"mean": means, "std": stds} if (means, stds) != ([0], [1]) else {}
    if abs(scale * 255 - 1) > 1e-6 or max(*means, *stds) > 1:
        settings["scale"] = scale
    return settings | ({"channels": "bgr"} if config.get("do_flip_channel_order") else {})


def _sides(size: Any) -> list[int]:
    if isinstance(size, dict):
        return [size["height"], size["width"]]
    return [size, size] if isinstance(size, int) else list(size)


def _each(numbers: Any) -> list[float]:
    return numbers if isinstance(numbers, list) else [numbers]
