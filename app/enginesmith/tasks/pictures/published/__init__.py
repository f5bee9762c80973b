"""Makes the option `image` of the settings that transformers and timm publish."""

import json
from collections.abc import Iterator

from enginesmith.tasks.pictures.published.processors import Settings, UnknownSetting
from enginesmith.tasks.pictures.published.timm_config import from_timm
from enginesmith.tasks.pictures.published.transformers_config import from_preprocessor
from enginesmith.tasks.published import Choice, PublishedModel, unservable

# Those that a graph of one size has no use for.
_SIZING = ("size", "fit", "crop_from", "short_side", "closest_side", "max_side", "multiple_of")


def task_of(model: PublishedModel) -> None:
    """Names no task, as image inputs need none."""


def choices(model: PublishedModel, task: str | None) -> Iterator[Choice]:
    shapes = [shape for shape in model.inputs.values() if len(shape) == 4]
    if len(shapes) != 1:
        return
    if stated := model.stated.get("image"):
        yield Choice.of("image", stated, None)
        return
    sides = shapes[0][1:3] if shapes[0][3] in (1, 3) else shapes[0][2:]
    fixed = sides if all(isinstance(side, int) for side in sides) else None
    path, config = _preprocessor(model)
    try:
        if timm := config.get("data_config"):
            settings = from_timm(timm, fixed)
        elif config:
            settings = _at_size(from_preprocessor(config, model.config.get("model_type")), fixed)
        elif timm := model.config.get("pretrained_cfg"):
            path = model.config_path
            settings = from_timm(timm, fixed)
        else:
            return
    except UnknownSetting as error:
        raise unservable(f"{path} {error}") from None
    yield Choice.of("image", json.dumps(settings), path)


def _preprocessor(model: PublishedModel) -> tuple[str | None, Settings]:
    """Finds the image processor's settings. A processor for text too keeps them inside its own."""
    path, config = model.read("processor_config.json")
    if nested := config.get("image_processor"):
        return path, nested
    return model.read("preprocessor_config.json")


def _at_size(settings: Settings, fixed: list[int | str] | None) -> Settings:
    """Refuses a graph that takes only one size, if the processor gives others."""
    if not fixed or settings.get("size") == fixed:
        return settings
    rest = {key: value for key, value in settings.items() if key not in (*_SIZING, "shrink")}
    if settings["fit"] == "limit" and not settings.keys() & {"short_side", "closest_side"}:
        return rest | {"fit": "none"}
    size = settings.get("size")
    given = "a size of {}x{}".format(*size) if size else "sizes in their own proportions"
    raise UnknownSetting(
        f"gives pictures {given}, but the graph takes only {fixed[0]}x{fixed[1]}.",
        "Export it with a free height and width, or stretch pictures to that size with "
        f"--image '{json.dumps(rest | {'fit': 'resize'})}'",
    )
