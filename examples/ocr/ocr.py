"""Reads the lines of text in a picture, with PaddleOCR's three models."""

import asyncio
import io
import math
from pathlib import Path

import cv2
import numpy as np
import pyclipper
from PIL import Image, ImageOps

from enginesmith.pipeline import BadRequest

INPUTS = {"page": "FILE"}
OUTPUTS = {"text": "BYTES[-1]", "scores": "FP32[-1]", "boxes": "INT32[-1,4,2]"}

# Class 0 stands for no character.
KNOWN = Path(__file__).with_name("characters.txt").read_text(encoding="utf-8").splitlines()
CHARACTERS = ["", *KNOWN, " "]
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
SHORT_SIDE, LONG_SIDE = 736, 2000
LINE_HEIGHT, CLASSIFIER_WIDTH = 48, 192
# Lines of one width share batches, across pages too, and a GPU keeps these few shapes warm.
LINE_WIDTHS = (320, 576, 1024, 1792, 3200)

cv2.setNumThreads(1)  # Replicas use the other cores.


async def infer(inputs, models):
    page, original_size = await asyncio.to_thread(read_page, inputs["page"])
    boxes = await detect(page, models["ocr-detector"])
    if not len(boxes):
        return {"text": [], "scores": [], "boxes": boxes}

    lines = await asyncio.to_thread(lambda: [cut_out(page, box) for box in boxes])
    pixels = await asyncio.to_thread(stacked, lines, CLASSIFIER_WIDTH)
    turned = await models["ocr-classifier"](pixels=pixels)
    for index in np.flatnonzero(turned["directions"][:, 1] > 0.9):
        lines[index] = cv2.rotate(lines[index], cv2.ROTATE_180)

    recognizer = models["ocr-recognizer"]
    text, scores = await recognize(lines, recognizer)
    # The classifier turns some long lines the wrong way, so doubtful ones are read both ways.
    doubtful = np.flatnonzero(scores < 0.9)
    lines = [cv2.rotate(lines[index], cv2.ROTATE_180) for index in doubtful]
    for index, line, score in zip(doubtful, *await recognize(lines, recognizer), strict=True):
        if score >= 0.9:
            text[index], scores[index] = line, score

    kept = [index for index, line in enumerate(text) if line.strip() and scores[index] >= 0.5]
    boxes = (boxes * original_size / page.shape[1::-1]).round().astype(np.int32)
    return {"text": text[kept], "scores": scores[kept], "boxes": boxes[kept]}


async def detect(page, detector):
    short, long = sorted(page.shape[:2])
    factor = min(max(SHORT_SIDE / short, 1), LONG_SIDE / long)
    pixels = await asyncio.to_thread(scaled, page, factor)
    found = await detector(pixels=pixels[None])
    return await asyncio.to_thread(find_boxes, found["text_map"][0, 0], page)


async def recognize(lines, recognizer):
    """Returns each line's text and score. It makes one call for each width, all at once."""
    widths = np.array([padded_width(line) for line in lines])
    text, scores = np.empty(len(lines), object), np.zeros(len(lines), np.float32)

    async def read_lines_of(width):
        indices = np.flatnonzero(widths == width)
        pixels = await asyncio.to_thread(stacked, [lines[index] for index in indices], width)
        read = await recognizer(pixels=pixels)
        for index, classes, odds in zip(indices, read["characters"], read["scores"], strict=True):
            # A character lasts for one step or several.
            begins = (classes != 0) & (np.diff(classes, prepend=0) != 0)
            text[index] = "".join(CHARACTERS[number] for number in classes[begins])
            scores[index] = odds[begins].mean() if begins.any() else 0

    await asyncio.gather(*map(read_lines_of, set(widths)))
    return text, scores


def read_page(file):
    """Returns the picture's RGB pixels, made smaller if they are too many, and its own size."""
    try:
        picture = Image.open(io.BytesIO(file), formats=FORMATS)
        ImageOps.exif_transpose(picture, in_place=True)
    except Image.DecompressionBombError as error:
        raise BadRequest("'page' has too many pixels. Scale it down.") from error
    except (OSError, SyntaxError) as error:
        raise BadRequest("'page' must be a picture, such as a JPEG or a PNG, and whole.") from error
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    page = np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))
    if max(picture.size) > LONG_SIDE:
        page = scaled(page, LONG_SIDE / max(picture.size))
    return page, picture.size


def scaled(page, factor):
    """Scales a page to sides that are multiples of 32, as the detector needs them."""
    height, width = (max(round(int(side * factor) / 32), 1) * 32 for side in page.shape[:2])
    return cv2.resize(page, (width, height))


def find_boxes(text_map, page):
    """Returns the four corners of each line on the page, in reading order."""
    mask = cv2.dilate((text_map > 0.3).view(np.uint8), np.ones((2, 2), np.uint8))
    outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    size, boxes = np.array(page.shape[1::-1]), []
    for outline in outlines[:1000]:
        core = cv2.minAreaRect(outline)
        corners, (width, height) = cv2.boxPoints(core), core[1]
        if min(width, height) < 3 or mean_within(text_map, corners) < 0.5:
            continue
        # The detector marks only the core of a line. The rest is in proportion to it.
        grower = pyclipper.PyclipperOffset()
        grower.AddPath(corners, pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
        (grown,) = grower.Execute(0.8 * width * height / (width + height))
        corners = cv2.boxPoints(cv2.minAreaRect(np.array(grown, np.int32)))
        box = clockwise((corners / text_map.shape[::-1] * size).round()).clip(0, size - 1)
        if min(math.dist(box[0], box[1]), math.dist(box[0], box[3])) >= 4:
            boxes.append(box)
    boxes = np.array(sorted(boxes, key=lambda box: box[0, 1]), np.float32).reshape(-1, 4, 2)
    rows = np.cumsum(np.diff(boxes[:, 0, 1], prepend=0) >= 10)
    return boxes[np.lexsort((boxes[:, 0, 0], rows))]


def mean_within(text_map, corners):
    corners = corners.astype(np.int32)
    left, top = corners.min(0).clip(0)
    right, bottom = corners.max(0) + 1
    area = text_map[top:bottom, left:right]
    inside = cv2.fillPoly(np.zeros(area.shape, np.uint8), [corners - (left, top)], 1)
    return cv2.mean(area, inside)[0]


def clockwise(corners):
    """Orders four corners clockwise, from the top left."""
    from_left = sorted(corners.tolist())
    left, right = (sorted(pair, key=lambda xy: xy[1]) for pair in (from_left[:2], from_left[2:]))
    return np.array([left[0], *right, left[1]])


def cut_out(page, box):
    """Returns the pixels in a box, turned so that its text runs across."""
    top, right, bottom, left = np.linalg.norm(box - np.roll(box, -1, axis=0), axis=1)
    width, height = int(max(top, bottom)), int(max(left, right))
    upright = np.float32([[0, 0], [width, 0], [width, height], [0, height]])
    warp = cv2.getPerspectiveTransform(box, upright)
    line = cv2.warpPerspective(
        page, warp, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    return cv2.rotate(line, cv2.ROTATE_90_COUNTERCLOCKWISE) if height >= 1.5 * width else line


def natural_width(line):
    return math.ceil(LINE_HEIGHT * line.shape[1] / line.shape[0])


def padded_width(line):
    return next((width for width in LINE_WIDTHS if width >= natural_width(line)), LINE_WIDTHS[-1])


def stacked(lines, width):
    """Returns the lines as one batch. Each is padded with grey, or squeezed, to that width."""
    batch = np.full((len(lines), LINE_HEIGHT, width, 3), 128, np.uint8)
    for row, line in zip(batch, lines, strict=True):
        filled = min(natural_width(line), width)
        row[:, :filled] = cv2.resize(line, (filled, LINE_HEIGHT))
    return batch
