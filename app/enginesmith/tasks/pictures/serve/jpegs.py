"""Decodes colour JPEGs to Pillow's pixels, without its copy of each line, which costs a fifth."""

import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

# Four bytes to a pixel, which Pillow takes with no copy, and the resizer does not interpret.
_PADDED = "CMYK"


def decoded_padded(picture: Image.Image, file: bytes | bytearray) -> Image.Image | None:
    """Returns red, green, blue and a spare band. None leaves the file to Pillow."""
    if not isinstance(picture, JpegImageFile) or picture.mode != "RGB":
        return None
    try:
        # Only the size that Pillow read has been checked against the limit.
        if simplejpeg.decode_jpeg_header(file)[:2] != (picture.height, picture.width):
            return None
        # In full: to shrink it in the decoder is faster, but changes a classifier's top five.
        pixels = simplejpeg.decode_jpeg(file, "RGBX", strict=True)
    except (ValueError, KeyError):  # Pillow takes some flaws, and names the others.
        return None
    padded = Image.frombuffer(_PADDED, picture.size, pixels, "raw", _PADDED, 0, 1)
    padded.info = picture.info
    return padded
