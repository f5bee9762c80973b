"""Draws a detector's objects on their picture."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw

from enginesmith.tasks.detection.run_lengths import mask_pixels

Detection = Mapping[str, Any]

# A key point with a lower score is hidden, or outside the picture.
_SEEN = 0.5
_MASK_OPACITY = 110


def draw_objects(picture: Image.Image, found: Sequence[Detection]) -> None:
    pen, width = ImageDraw.Draw(picture), max(max(picture.size) // 400, 2)
    for one in (one for one in reversed(found) if "mask" in one):
        opacity = mask_pixels(one["mask"]).astype("uint8") * _MASK_OPACITY
        picture.paste(_colour(one), mask=Image.fromarray(opacity))
    for one in reversed(found):
        colour, corners = _colour(one), _corners(one)
        pen.line([*corners, *corners[:2]], colour, width, joint="curve")
        for x, y in seen_keypoints(one):
            pen.circle((x, y), 2 * width, fill=colour, outline="white")
        caption = f"{one['label'] or one['index']} {one['score']:.2f}"
        style: dict[str, Any] = {
            "font_size": 7 * width,
            "stroke_width": width,
            "stroke_fill": colour,
        }
        pen.text((corners[0][0] + width, corners[0][1]), caption, "white", **style)


def seen_keypoints(one: Detection) -> list[tuple[float, float]]:
    return [(x, y) for x, y, *score in one.get("keypoints", ()) if min(score, default=1) >= _SEEN]


def _colour(one: Detection) -> str:
    return f"hsl({one['index'] * 137 % 360}, 90%, 40%)"


def _corners(one: Detection) -> list[tuple[float, float]]:
    left, top, right, bottom = one["box"]
    x, y, angle = (left + right) / 2, (top + bottom) / 2, one.get("angle", 0)
    cos, sin = math.cos(angle), math.sin(angle)
    upright = ((left, top), (right, top), (right, bottom), (left, bottom))
    return [
        (x + (u - x) * cos - (v - y) * sin, y + (u - x) * sin + (v - y) * cos) for u, v in upright
    ]
