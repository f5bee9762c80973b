"""Settles the option `image` against the inputs that the graph declares."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, advise
from enginesmith.core.picture_choices import Fit, Layout
from enginesmith.core.signature import ImageInput
from enginesmith.core.tensors import FREE, TensorSpec, is_float
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.tasks.pictures.options import ONLY_IMAGE, PRESETS, SERVED_FITS, ImageOptions

# Of the height, the width and the channels.
AXES: dict[Layout, tuple[int, int, int]] = {"nchw": (2, 3, 1), "nhwc": (1, 2, 3)}
_MAX_SIDE = 960


def settle_images(
    stated: Mapping[str, ImageOptions], specs: Sequence[TensorSpec]
) -> dict[str, ImageInput]:
    chosen = ((_input(name, specs), options) for name, options in stated.items())
    return {spec.name: _settle(spec, options) for spec, options in chosen}


def image_finding(name: str, image: ImageInput) -> Finding:
    size = f"{image.height}x{image.width}"
    short = f"a short side of {image.short_side} and " if image.short_side else ""
    if image.closest_side:
        short = f"a side of {image.closest_side} and "
    uncropped = "{}x{}".format(*image.uncropped)
    fitted = {
        "resize": f"stretched to {size}",
        "crop": f"scaled to cover {uncropped}, and cropped to their central {size}",
        "squash": f"stretched to {uncropped}, and cropped to their central {size}",
        "border": f"scaled to fit {uncropped}, and cropped or padded with the mean to {size}",
        "centre": f"not scaled, but cropped or padded with {image.fill} to {size}",
        "none": f"not scaled, and must be {size}",
        "corner": f"scaled to fit {size}, and padded right and below with {image.fill}",
        "letterbox": f"scaled to fit {size}, and padded with {image.fill}",
        "limit": f"scaled in proportion, to {short}no side over {image.max_side}",
    }
    message = (
        f"Input '{name}' takes pictures, which are {fitted[image.fit]} "
        f"({image.resample}), or uint8 NHWC pixels. The engine computes (pixel * {image.scale:.6g} "
        f"- {list(image.mean)}) / {list(image.std)}, as {image.channels.upper()} in "
        f"{image.layout.upper()}."
    )
    return Finding("info", "image_input", message, input=name)


def image_mismatch(name: str, problem: str, fix: Fix | str) -> Refusal:
    message = f"The option image does not fit input '{name}': {problem}."
    return refusal("image_mismatch", message, fix, input=name)


def _input(name: str, specs: Sequence[TensorSpec]) -> TensorSpec:
    alike = [spec for spec in specs if _is_image_like(spec)]
    found = alike if name == ONLY_IMAGE else [spec for spec in alike if spec.name == name]
    if len(found) == 1:
        return found[0]
    if not alike:
        takes = ", ".join(f"'{s.name}' ({s.datatype} {list(s.shape)})" for s in specs[:8])
        message = (
            "The option image needs a float or uint8 input of four dimensions, with 1 or 3 "
            f"channels. The model takes {takes}."
        )
        raise refusal("image_mismatch", message, "Drop image, or export with a batch axis.")
    problem = "does not name its input" if found else f"names '{name[:200]}'"
    message = f"The option image {problem}. Pictures fit {listed(s.name for s in alike)}."
    fix = advise("Name one: {}", image=f'{{"{alike[0].name}": SETTINGS}}')
    raise refusal("image_mismatch", message, fix)


def _is_image_like(spec: TensorSpec) -> bool:
    fits = len(spec.shape) == 4 and not {1, 3, FREE}.isdisjoint(spec.shape[1::2])
    return fits and (is_float(spec.dtype) or spec.datatype == "UINT8")


def _settle(spec: TensorSpec, stated: ImageOptions) -> ImageInput:
    preset = PRESETS[stated.preset] if stated.preset else ImageOptions()
    if spec.datatype == "UINT8":
        if stated.scale or stated.mean or stated.std:
            problem = "it takes uint8, so the model normalises its pixels itself"
            raise image_mismatch(spec.name, problem, "Drop scale, mean and std.")
        preset = replace(preset, scale=1.0, mean=None, std=None)
    layout = stated.layout or _layout(spec)
    *sides, depth = (spec.shape[axis] for axis in AXES[layout])
    shape = f"as {layout.upper()}, its shape {list(spec.shape)}"
    is_free = sides == [FREE, FREE]
    fit = _fit(stated, preset, is_free)
    if fit == "limit" and not is_free:
        problem = f"{shape} fixes the picture's size, and the fit 'limit' needs both sides free"
        fix = 'Use {"fit": "letterbox"}, or export with a dynamic height and width.'
        raise image_mismatch(spec.name, problem, fix)

    size = stated.size or preset.size or (FREE, FREE)
    if fit == "limit":
        wanted = stated.short_side or stated.closest_side or 0
        size = (stated.max_side or preset.max_side or max(_MAX_SIDE, wanted),) * 2
    height, width = (b if a == FREE else a for a, b in zip(sides, size, strict=True))
    if FREE in (height, width):
        problem = f"{shape} leaves the picture's size open"
        words = 'State it, as in {}, or add "fit": "limit".'
        raise image_mismatch(spec.name, problem, advise(words, image='{"size": [HEIGHT, WIDTH]}'))
    if stated.size not in (None, (height, width)):
        problem = f"{shape} fixes the size at {height}x{width}"
        raise image_mismatch(spec.name, problem, "Drop size, or check layout.")

    settings = {"channels": "grey" if depth == 1 else "rgb", "layout": layout}
    for source in (preset, stated):
        settings |= {key: value for key, value in asdict(source).items() if value is not None}
    unused = [name for name, fits in SERVED_FITS.items() if fit not in fits]
    for key in ("preset", "size", "max_side", *unused):
        settings.pop(key, None)
    image = ImageInput(height, width, **settings | {"fit": fit})  # type: ignore[arg-type]
    if depth not in (FREE, image.depth):
        problem = f"{shape} has {depth} channels, and {image.channels} has {image.depth}"
        raise image_mismatch(spec.name, problem, "Check layout and channels.")
    if max(len(image.mean), len(image.std)) > image.depth:
        problem = "it has one channel, but mean or std has three numbers"
        raise image_mismatch(spec.name, problem, 'State one each: {"mean": 0.5, "std": 0.5}')
    if image.multiple_of > image.max_side:
        problem = f"multiple_of is {image.multiple_of}, and no side may pass {image.max_side}"
        raise image_mismatch(spec.name, problem, "Raise max_side, or lower multiple_of.")
    return image


def _fit(stated: ImageOptions, preset: ImageOptions, is_free: bool) -> Fit:
    """Chooses how a picture is fitted.

    A preset keeps the proportions only where nothing fixes the size.
    """
    is_overruled = preset.fit == "limit" and (stated.size or not is_free)
    return stated.implied_fit or (None if is_overruled else preset.fit) or "resize"


def _layout(spec: TensorSpec) -> Layout:
    first, last = spec.shape[1], spec.shape[3]
    if first in (1, 3):
        return "nchw"
    named_last = "chan" in ((spec.dim_names and spec.dim_names[3]) or "").lower()
    return "nhwc" if last in (1, 3) or first != FREE or named_last else "nchw"
