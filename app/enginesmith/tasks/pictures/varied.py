"""Pictures that show any difference between two ways to fit them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

# Wide, tall, square and small, so that every way to crop, pad or stretch gives other pixels.
# None is so oblong that the fit "limit" refuses it by default.
_SIZES = ((640, 480), (360, 640), (512, 512), (720, 320), (97, 131), (500, 375))
_SHAPES = 8


def varied_pictures() -> list[Image.Image]:
    return [_drawn(size, seed) for seed, size in enumerate(_SIZES)]


def _drawn(size: tuple[int, int], seed: int) -> Image.Image:
    """Draws shapes on a smooth ground."""
    generator = np.random.default_rng(seed)
    ground = Image.fromarray(generator.integers(0, 256, (3, 3, 3), np.uint8))
    picture = ground.resize(size, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for number in range(_SHAPES):
        corners = np.sort(generator.integers(0, size, (2, 2)), axis=0).ravel().tolist()
        colour = tuple(generator.choice([0, 128, 255], 3).tolist())
        (pen.ellipse if number % 2 else pen.rectangle)(corners, fill=colour)
    return picture


def as_sent(picture: Image.Image) -> dict[str, str]:
    """Returns a picture as a JSON request holds it."""
    picture.save(file := io.BytesIO(), "PNG")
    return {"b64": base64.b64encode(file.getvalue()).decode()}
