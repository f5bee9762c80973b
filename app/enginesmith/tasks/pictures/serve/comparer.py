"""Says how two answers to pictures compare, and which pictures show a difference in fitting."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from enginesmith.core.signature import Signature
from enginesmith.tasks.comparing import TaskComparer

# Wide, tall, square and small, so that every way to crop, pad or stretch gives other pixels.
_SIZES = ((640, 480), (360, 640), (512, 512), (800, 300), (97, 131), (500, 375))
_SHAPES = 8


class PictureComparer(TaskComparer):
    # Libraries round a resized pixel in different ways.
    least_tolerance = 0.01
    vectors = ("embedding",)
    preparation_fields = ("pictures",)

    def varied_requests(self, signature: Signature) -> list[dict[str, Any]]:
        if any(not one.optional and one.name not in signature.images for one in signature.inputs):
            return []
        files = ({"b64": _drawn(size, seed)} for seed, size in enumerate(_SIZES))
        return [{"inputs": dict.fromkeys(signature.images, file)} for file in files]


def _drawn(size: tuple[int, int], seed: int) -> str:
    """Draws shapes on a smooth ground, and returns the PNG file in base64."""
    generator = np.random.default_rng(seed)
    ground = Image.fromarray(generator.integers(0, 256, (3, 3, 3), np.uint8))
    picture = ground.resize(size, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for number in range(_SHAPES):
        corners = np.sort(generator.integers(0, size, (2, 2)), axis=0).ravel().tolist()
        colour = tuple(generator.choice([0, 128, 255], 3).tolist())
        (pen.ellipse if number % 2 else pen.rectangle)(corners, fill=colour)
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
