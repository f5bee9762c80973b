"""Draws seeded pages of text, as a scanner or a camera would give them."""

import io
import re
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")
FACES = ("DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral", "DejaVuSans-Bold")
A4 = (1240, 1754)  # At 150 dots an inch.


def sentences(rng):
    """Yields plain sentences of Python's own manual, without end."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,160}\.", text)))
    while True:
        yield from map(str, rng.permutation(found))


def draw(rng, size, columns=1, type_size=22, is_table=False):
    """Returns a page, and its lines of text."""
    page, lines, prose = Image.new("RGB", size, "white"), [], sentences(rng)
    pen, margin = ImageDraw.Draw(page), min(size) // 12
    font = ImageFont.truetype(FONTS / f"{rng.choice(FACES)}.ttf", type_size)
    width, words = (size[0] - margin) // columns - margin, []
    for column in range(columns):
        for top in range(margin, size[1] - margin - type_size, int(type_size * 1.8)):
            if is_table:
                price = f"{rng.integers(1, 9999) / 100:.2f}"
                words = [price] if column else next(prose).split()[: rng.integers(1, 4)]
            words = words or f"{next(prose)} {next(prose)} {next(prose)}".split()
            count = len(words)
            while count > 1 and font.getlength(" ".join(words[:count])) > width:
                count -= 1
            lines.append(" ".join(words[:count]))
            words = words[count:]
            pen.text((margin + column * (width + margin), top), lines[-1], (20, 20, 30), font)
    return page, lines


def scanned(rng, page, degrees=0.0):
    """Returns a JPEG of the page, a little askew, blurred and noisy."""
    page = page.rotate(degrees + rng.uniform(-1, 1), Image.BICUBIC, fillcolor="white")
    pixels = np.asarray(page.filter(ImageFilter.GaussianBlur(0.5))) * 0.94
    pixels = pixels + rng.normal(0, 3, (*pixels.shape[:2], 1))
    return saved(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "JPEG")


def saved(page, kind):
    stream = io.BytesIO()
    page.save(stream, kind, quality=85)
    return stream.getvalue()


def office_pages(seed, count):
    """Yields A4 scans of prose, two columns and tables in turn: a name, a file and its lines."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        columns, is_table = [(1, False), (2, False), (2, True)][index % 3]
        page, lines = draw(rng, A4, columns, int(rng.integers(20, 28)), is_table)
        yield f"office-{index}.jpg", scanned(rng, page), lines


def odd_pages(seed):
    """Yields pages of other sizes and directions, in the same form."""
    rng = np.random.default_rng(seed)
    for name, size, layout, degrees in [
        ("receipt", (480, 1100), {"columns": 2, "is_table": True}, 0),
        ("slanted", (1000, 760), {"type_size": 26}, 7),
        ("upside-down", (900, 640), {}, 180),
        ("sideways", (800, 800), {}, 90),
        ("300-dpi", (2480, 3508), {"type_size": 52}, 0),
    ]:
        page, lines = draw(rng, size, **layout)
        yield f"{name}.jpg", scanned(rng, page, degrees), lines
    for name, size, type_size in [("screen", (1280, 720), 18), ("strip", (640, 44), 24)]:
        page, lines = draw(rng, size, type_size=type_size)
        yield f"{name}.png", saved(page, "PNG"), lines
