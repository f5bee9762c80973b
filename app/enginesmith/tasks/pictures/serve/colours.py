"""Converts a picture of any mode to the colours that a model takes."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms


def as_shown(picture: Image.Image, depth: int) -> Image.Image:
    """Converts to 8-bit RGB or grey, as a viewer would show it on a white page."""
    if picture.mode.startswith("I;16"):
        # Pillow's own conversion clips, which turns nearly everything white.
        levels = np.asarray(picture)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == picture.info.get("transparency", -1)] = 255
        picture = Image.fromarray(grey)
    elif picture.mode == "CMYK" and (inks := picture.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers pass over a broken profile too.
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(picture, io.BytesIO(inks), screen, outputMode="RGB")
            picture = shown or picture
    elif picture.has_transparency_data:
        page = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(page, picture.convert("RGBA"))
    mode = "L" if depth == 1 else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)
