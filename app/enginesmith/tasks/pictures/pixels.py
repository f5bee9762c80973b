"""Converts between uint8 pixels and the values that an uploaded graph takes for them."""

import numpy as np

from enginesmith.core.signature import ImageInput
from enginesmith.core.tensors import Array

TO_NCHW = (0, 3, 1, 2)
TO_NHWC = (0, 2, 3, 1)


def from_pixels(pixels: Array, image: ImageInput) -> Array:
    """Normalises pixels. The nodes that do the same in the engine are checked against this."""
    ordered = pixels[..., ::-1] if image.channels == "bgr" else pixels
    mean, std = _figures(image)
    values = (ordered.astype(np.float32) * image.scale - mean) / std
    return np.ascontiguousarray(values.transpose(TO_NCHW) if image.layout == "nchw" else values)


def pixel_values(values: Array, image: ImageInput) -> Array:
    """Undoes `from_pixels`, without rounding."""
    values = values.astype(np.float32)
    values = values.transpose(TO_NHWC) if image.layout == "nchw" else values
    mean, std = _figures(image)
    pixels: Array = (values * std + mean) / image.scale
    return pixels[..., ::-1] if image.channels == "bgr" else pixels


def to_pixels(values: Array, image: ImageInput) -> Array:
    return np.ascontiguousarray(np.rint(pixel_values(values, image)).clip(0, 255), np.uint8)


def mean_colour(image: ImageInput) -> Array:
    """Returns the pixel for which the graph gets zeros, as nearly as any does."""
    colour: Array = np.rint(np.multiply(image.mean, 1 / image.scale)).clip(0, 255).astype(np.uint8)
    return colour[::-1] if image.channels == "bgr" else colour


def _figures(image: ImageInput) -> tuple[Array, Array]:
    return np.array(image.mean, np.float32), np.array(image.std, np.float32)
