"""Opens a picture file, if it is of a format that the service reads."""

import io

from PIL import Image

FORMAT_NAMES = "JPEG, PNG, WebP, BMP, GIF, TIFF, HEIC"

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
# What follows the length at the start of such a file.
_HEIF_STARTS = {b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"mif1", b"msf1")}


class MissingDecoder(Exception):
    """A format needs an extra. The message completes "The picture ..."."""


def open_picture(file: bytes | bytearray) -> Image.Image:
    """Reads the header of a picture. Its pixels are decoded when they are first used."""
    if bytes(file[4:12]) not in _HEIF_STARTS:
        return Image.open(io.BytesIO(file), formats=_FORMATS)
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise MissingDecoder(
            "is HEIC, which needs an extra: pip install 'enginesmith[heic]'. Or send it as JPEG"
        ) from None
    register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return Image.open(io.BytesIO(file), formats=["HEIF"])
