"""From picture files to the uint8 NHWC pixels that an image input takes."""

import asyncio
import io
import os
import re
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from enginesmith.api.inference.runner_client import deadline_passed
from enginesmith.core.errors import InvalidInput, ServiceError, TooLarge
from enginesmith.core.signature import ImageInput
from enginesmith.core.tensors import Array

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
# JPEG's own limit. Resampling a longer line takes far more memory than its pixels do.
MAX_SIDE = 65_535

_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM|GIF8|II\*\0|MM\0\*", re.DOTALL)
# Pillow lets go of the GIL. Each thread may hold a few copies of the largest picture.
_THREADS = min(os.cpu_count() or 1, 4)
_DECODERS = ThreadPoolExecutor(_THREADS, thread_name_prefix="pictures")

# A damaged or oversized picture is its sender's business, not the log's.
warnings.filterwarnings("ignore", module=r"PIL\.")


def is_picture(data: bytes | bytearray) -> bool:
    return _MAGIC.match(data) is not None


async def read_pictures(
    name: str, files: Sequence[bytearray], image: ImageInput, max_pixels: int, deadline: float
) -> Array:
    """One row for each file. A large batch takes turns with other requests."""
    batch = np.empty((len(files), image.height, image.width, image.depth), np.uint8)
    Image.MAX_IMAGE_PIXELS = max_pixels  # Some formats allocate while they open.

    def fill(row: int) -> None:
        which = f"Picture {row + 1}" if len(files) > 1 else "The picture"
        pixels = _decode(f"{which} of input '{name}'", files[row], image, max_pixels)
        batch[row] = pixels.reshape(batch.shape[1:])

    run = asyncio.get_running_loop().run_in_executor
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            for start in range(0, len(files), _THREADS):
                rows = range(len(files))[start : start + _THREADS]
                await asyncio.gather(*(run(_DECODERS, fill, row) for row in rows))
    except TimeoutError:
        raise deadline_passed() from None
    return batch


def _decode(title: str, data: bytearray, image: ImageInput, max_pixels: int) -> Array:
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as picture:
            if picture.width * picture.height > max_pixels or max(picture.size) > MAX_SIDE:
                raise _too_large(title, max_pixels)
            if picture.mode in ("I", "F"):
                raise ValueError("its 32-bit or signed values have no set range")
            ImageOps.exif_transpose(picture, in_place=True)
            return np.asarray(_fitted(_plain(picture, image.depth), image))
    except ServiceError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(title, max_pixels) from None
    except UnidentifiedImageError:
        problem = "is damaged, or of another format. Send JPEG, PNG, WebP, BMP, GIF, TIFF or .npy"
    except Exception as error:  # Its decoders raise many kinds.
        problem = f"cannot be read: {str(error)[:200]}"
    raise InvalidInput(f"{title} {problem}.", "invalid_image")


def _plain(picture: Image.Image, depth: int) -> Image.Image:
    """8-bit RGB or grey, as a viewer would show it on a white page."""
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


def _fitted(picture: Image.Image, image: ImageInput) -> Image.Image:
    size, resample = (image.width, image.height), Image.Resampling[image.resample.upper()]
    if image.fit == "resize":
        return picture.resize(size, resample)
    # Sizes round down, as in the training libraries. Only the part that is kept is resampled.
    cover_width, cover_height = (int(side / image.crop_fraction) for side in size)
    width = max(cover_width, picture.width * cover_height // picture.height)
    height = max(cover_height, picture.height * cover_width // picture.width)
    left, top = (width - image.width) // 2, (height - image.height) // 2
    box = (
        left * picture.width / width,
        top * picture.height / height,
        (left + image.width) * picture.width / width,
        (top + image.height) * picture.height / height,
    )
    return picture.resize(size, resample, box)


def _too_large(title: str, max_pixels: int) -> TooLarge:
    return TooLarge(
        f"{title} has over {max_pixels} pixels (ENGINESMITH_MAX_IMAGE_PIXELS), or a side over "
        f"{MAX_SIDE}. Scale it down.",
        "image_too_large",
    )
