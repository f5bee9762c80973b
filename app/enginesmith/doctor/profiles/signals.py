"""Made-up pictures, sounds and tokens. Trained models answer noise with nothing, or with chaos."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from enginesmith.core.tensors import Array, Shape

_SAMPLE_RATE = 16_000


def picture(height: int, width: int, generator: np.random.Generator) -> Array:
    """RGB pixels: shaded ground, shapes with sharp edges, lines of text, and some grain."""

    def colour(low: int, high: int) -> tuple[int, ...]:
        return tuple(generator.integers(low, high, 3).tolist())

    ground = Image.fromarray(generator.integers(110, 256, (3, 3, 3), np.uint8))
    canvas = ground.resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(canvas)
    for draw in (pen.rectangle, pen.ellipse) * 3:
        corners = np.sort(generator.uniform(0, 1, (2, 2)), 0) * (width, height)
        draw(corners.ravel().tolist(), fill=colour(40, 256))
    size = int(np.clip(height // 8, 24, 48))
    font = ImageFont.load_default(size)
    for top in range(size // 4, height - size, 3 * size):
        letters = generator.choice(list(string.ascii_lowercase + "  EH17"), 2 * width // size)
        pen.rectangle((0, top, width * 7 // 8, top + size * 5 // 4), fill=colour(215, 256))
        pen.text((size // 4, top), "".join(letters[: len(letters) * 3 // 4]), colour(0, 60), font)
    grain = generator.integers(-4, 5, (height, width, 3))
    return np.asarray((np.asarray(canvas) + grain).clip(0, 255), np.uint8)


def pictures(shape: Shape, generator: np.random.Generator) -> Array:
    """As NHWC."""
    count, height, width, depth = shape
    rows = [picture(height, width, generator)[..., :depth] for _ in range(count)]
    return np.array(rows, np.uint8).reshape(shape)


def tones(shape: Shape, generator: np.random.Generator) -> Array:
    """Along the last axis: a voice-like pitch with its harmonics, which swells and fades."""
    seconds = np.arange(shape[-1]) / _SAMPLE_RATE
    pitch, phase = (generator.uniform(*span, (*shape[:-1], 1)) for span in ((90, 260), (0, 6)))
    angle = 2 * np.pi * pitch * seconds + 8 * np.sin(9 * seconds + phase)
    voice = sum(np.sin(harmonic * angle) / harmonic for harmonic in range(1, 9))
    swell = 0.6 + 0.4 * np.sin(25 * seconds + phase)
    return np.asarray(0.2 * voice * swell + generator.normal(0, 0.005, shape))


def tokens(shape: Shape, highest: int, generator: np.random.Generator) -> Array:
    """Half from the start of the table, where common words are. Rare ones make larger values."""
    rare = generator.integers(0, highest, shape, endpoint=True)
    common = generator.integers(
        0, highest // 8 if highest > 1000 else highest, shape, endpoint=True
    )
    return np.where(generator.random(shape) < 0.5, common, rare)
