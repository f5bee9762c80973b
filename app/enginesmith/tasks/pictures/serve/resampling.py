"""Scales pictures with SIMD, to the pixels that Pillow gives but for rounding."""

import math

import numpy as np
from cykooz_resizer import Algorithm, FilterType
from cykooz_resizer.rust_lib import PilImageWrapper, RustResizeOptions, RustResizer
from PIL import Image

from enginesmith.core.picture_choices import Resample
from enginesmith.core.tensors import Array
from enginesmith.tasks.pictures.serve.fitting import Size

# Left, top, right and bottom.
Box = tuple[float, float, float, float]

# An interpolation does not widen its filter to shrink a picture, and neither does OpenCV.
_FILTERS = {
    "bilinear": (Algorithm.convolution, FilterType.bilinear),
    "bicubic": (Algorithm.convolution, FilterType.catmull_rom),
    "lanczos": (Algorithm.convolution, FilterType.lanczos3),
    "linear": (Algorithm.interpolation, FilterType.bilinear),
}
# How many pixels the widest filter reads to each side.
_REACH = 3


def resized(picture: Image.Image, box: Box, size: Size, resample: Resample) -> Image.Image:
    """Scales the part of an 8-bit picture that lies in `box` to `size`.

    The picture is grey or RGB. A spare fourth band may be dropped.
    """
    if resample == "nearest":
        return picture.resize(size, Image.Resampling.NEAREST, box)
    if resample == "nearest-exact":
        columns, rows = (_nearest(box[axis], box[axis + 2], size[axis]) for axis in (0, 1))
        return Image.frombytes(
            picture.mode, size, np.asarray(picture)[np.ix_(rows, columns)].tobytes()
        )
    # Pillow and torchvision scale the rows first, and round. In one call, this library would take
    # the columns first, which changes a fifth of the pixels, and some by 20 of 255.
    left, top, right, bottom = box
    margin = _REACH * max((bottom - top) / size[1], 1)
    first, last = max(math.floor(top - margin), 0), min(math.ceil(bottom + margin), picture.height)
    narrow = _scaled(picture, (left, first, right, last), (size[0], last - first), resample)
    return _scaled(narrow, (0, top - first, size[0], bottom - first), size, resample)


def _nearest(start: float, end: float, count: int) -> Array:
    """Returns the places that PyTorch would read. Its float32 decides each tie."""
    step = (end - start) / count
    centres = np.arange(count) + round(start / step) + 0.5
    return (centres * np.float32(step)).astype(np.float32).astype(np.intp)


def _scaled(picture: Image.Image, box: Box, size: Size, resample: Resample) -> Image.Image:
    left, top, right, bottom = box
    algorithm, kind = _FILTERS[resample]
    options = RustResizeOptions().set_resize_alg(algorithm.value, kind.value, 2)
    options = options.set_crop_box(left, top, right - left, bottom - top).set_use_alpha(False)
    picture.load()
    result = Image.new("L" if picture.mode == "L" else "RGB", size, None)
    # The library's Python layer has no interpolation, and would convert a padded picture first.
    RustResizer().resize_pil(PilImageWrapper(picture), PilImageWrapper(result), options)
    return result
