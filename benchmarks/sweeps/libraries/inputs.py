"""The texts and pictures of the sweep. None is among an upload's examples."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_SENTENCES = [
    "The ferry leaves the harbour at seven.",
    "Angela Moreau of Airbus met Kenji Sato in Toulouse, then flew to Buenos Aires.",
    "Why won't my PRINTER connect to the wifi?",
    "Let the dough rise for about an hour, and then bake it at 220 degrees.",
    "naïve façade, Ærø, Łódź: 東京は晴れです 🙂",
    "  Invoice 4821\tis overdue.\n",
    "no",
]
# The last is longer than any of the models reads.
TEXTS = [*_SENTENCES, " ".join(f"{_SENTENCES[n % 4]} Part {n}." for n in range(40))]
QUERY = "When does the boat leave?"

_SIZES = ((612, 408), (333, 500), (256, 256), (701, 311), (150, 110))


def pictures():
    return [_scene(size, np.random.default_rng(100 + seed)) for seed, size in enumerate(_SIZES)]


def _scene(size, generator):
    """Draws triangles and lines on a cloudy ground."""
    ground = Image.fromarray(generator.integers(0, 256, (5, 6, 3), np.uint8))
    picture = ground.resize(size, Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    for number in range(12):
        points = generator.integers(0, size, (3, 2)).ravel().tolist()
        colour = tuple(generator.integers(0, 256, 3).tolist())
        pen.polygon(points, fill=colour) if number % 2 else pen.line(points, colour, width=5)
    return picture.filter(ImageFilter.GaussianBlur(0.7))


def encoded(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return {"b64": base64.b64encode(file.getvalue()).decode()}
