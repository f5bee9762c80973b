"""Turns picture files into the uint8 NHWC pixels that an image input takes."""

import asyncio
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from enginesmith.core.base64_files import from_base64
from enginesmith.core.errors import InvalidInput, ServiceError, TooLarge, deadline_passed
from enginesmith.core.resizing import MOST_PIXELS, Resize
from enginesmith.core.signature import ImageInput
from enginesmith.core.tensors import Array
from enginesmith.system.threads import TURNS, off_loop
from enginesmith.tasks.pictures.formats import FORMAT_NAMES, MissingDecoder, open_picture
from enginesmith.tasks.pictures.pixels import mean_colour
from enginesmith.tasks.pictures.serve.colours import as_shown
from enginesmith.tasks.pictures.serve.fitting import Placement, WrongSize, place
from enginesmith.tasks.pictures.serve.jpegs import decoded_padded
from enginesmith.tasks.pictures.serve.resampling import resized
from enginesmith.tasks.serving import File, JpegDecoder

# JPEG's own limit. Resampling a longer line takes far more memory than its pixels do.
MAX_SIDE = 65_535

# A thread holds a few copies of its picture, so only a few work on large ones at once.
_TURNS_BY_PIXELS = ((2**24, threading.Semaphore(1)), (2**22, threading.Semaphore(4)))

# A damaged or oversized picture is its sender's business, not the log's.
warnings.filterwarnings("ignore", module=r"PIL\.")


class _ForGpu(NamedTuple):
    file: bytes | bytearray
    resize: Resize
    placement: Placement


async def read_pictures(
    name: str,
    files: Sequence[File],
    image: ImageInput,
    max_pixels: int,
    deadline: float,
    gpu: JpegDecoder | None,
) -> tuple[Array, list[Placement]]:
    """Decodes and fits pictures. Each fills the top left of a row of the largest size."""
    batch = np.empty((len(files), image.height, image.width, image.depth), np.uint8)
    placements: list[Placement] = []
    Image.MAX_IMAGE_PIXELS = max_pixels  # Some formats allocate while they open.

    async def fill(row: int) -> Placement:
        which = f"Picture {row + 1}" if len(files) > 1 else "The picture"
        arguments = f"{which} of input '{name}'", files[row], image, max_pixels, batch[row]
        done = await off_loop(_decode, *arguments, gpu is not None)
        if gpu and isinstance(done, _ForGpu):
            if (pixels := await gpu.decode(done.file, done.resize, deadline)) is not None:
                _draw(pixels, done.placement, image, batch[row])
                return done.placement
            done = await off_loop(_decode, *arguments, False)
        assert isinstance(done, Placement)
        return done

    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            if len(files) == 1:  # It needs no task of its own.
                return batch, [await fill(0)]
            for start in range(0, len(files), TURNS):
                rows = range(len(files))[start : start + TURNS]
                placements += await asyncio.gather(*map(fill, rows))
    except TimeoutError:
        raise deadline_passed() from None
    return batch, placements


def _decode(
    title: str, file: File, image: ImageInput, max_pixels: int, row: Array, has_gpu: bool
) -> Placement | _ForGpu:
    data = from_base64(title, file, "invalid_image") if isinstance(file, str) else file
    try:
        with open_picture(data) as picture:
            if picture.width * picture.height > max_pixels or max(picture.size) > MAX_SIDE:
                raise _too_large(title, max_pixels)
            if picture.mode in ("I", "F"):
                raise ValueError("its 32-bit or signed values have no set range")
            if has_gpu and (left := _for_gpu(picture, data, image)):
                return left
            with _turn_for(picture), closing(picture):
                part, placement = _fit_any(picture, data, image)
            _draw(part, placement, image, row)
            return placement
    except ServiceError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(title, max_pixels) from None
    except (WrongSize, MissingDecoder) as error:
        problem = str(error)
    except UnidentifiedImageError:
        problem = f"is damaged, or of another format. Send {FORMAT_NAMES} or .npy"
    except Exception as error:  # Its decoders raise many kinds.
        problem = f"cannot be read: {str(error)[:200]}"
    raise InvalidInput(f"{title} {problem}.", "invalid_image")


def _for_gpu(picture: Image.Image, file: bytes | bytearray, image: ImageInput) -> _ForGpu | None:
    """Plans a decoding on the GPU, for the JPEGs whose pixels are the same there."""
    resample = image.resample
    if (
        not isinstance(picture, JpegImageFile)
        or [layer[0] for layer in picture.layer] not in ([1], [1, 2, 3])
        or picture.info.get("adobe_transform") == 0
        or not file.endswith(b"\xff\xd9")
        or image.depth != 3
        or resample not in ("bilinear", "bicubic")
    ):
        return None
    stated = picture.getexif().get(ExifTags.Base.Orientation)
    orientation = next((known for known in range(2, 9) if known == stated), 1)
    width, height = picture.size
    placement = place((width, height) if orientation < 5 else (height, width), image)
    resize = Resize(placement.picture, orientation, placement.kept, placement.shown, resample)
    return _ForGpu(file, resize, placement) if resize.pixels <= MOST_PIXELS else None


def _turn_for(picture: Image.Image) -> AbstractContextManager[object]:
    pixels = picture.width * picture.height
    return next((turns for least, turns in _TURNS_BY_PIXELS if pixels > least), nullcontext())


def _fit_any(
    picture: Image.Image, file: bytes | bytearray, image: ImageInput
) -> tuple[Array, Placement]:
    padded = decoded_padded(picture, file) if image.depth == 3 else None
    picture = padded or picture
    ImageOps.exif_transpose(picture, in_place=True)
    placement = place(picture.size, image)
    whole = padded or as_shown(picture, image.depth)
    part = resized(whole, placement.kept, placement.shown, image.resample)
    return np.atleast_3d(np.asarray(part))[..., : image.depth], placement


def _draw(part: Array, placement: Placement, image: ImageInput, row: Array) -> None:
    (width, height), (left, top) = placement.shown, (max(edge, 0) for edge in placement.offset)
    if placement.shown != placement.canvas and image.fit == "border":
        row[:] = mean_colour(image)
    elif placement.shown != placement.canvas and image.fit != "limit":
        row.fill(image.fill)
    row[top : top + height, left : left + width] = part


def _too_large(title: str, max_pixels: int) -> TooLarge:
    return TooLarge(
        f"{title} has over {max_pixels} pixels (ENGINESMITH_MAX_IMAGE_PIXELS), or a side over "
        f"{MAX_SIDE}. Scale it down.",
        "image_too_large",
    )
