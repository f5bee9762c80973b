"""Puts the CPU in the place of the GPU's JPEG decoder. It is no GPU run.

It gives negatives, which tell its work from the API process's, and obeys a file's comment.
"""

import io
import os
import sys
import time
from types import SimpleNamespace

import numpy as np
from PIL import Image


def _negative(file, resize):
    picture = Image.open(io.BytesIO(file))
    match picture.info.get("comment"):
        case b"refuse":
            return None
        case b"crash":
            os.abort()
        case b"hang":
            time.sleep(600)
    from enginesmith.tasks.pictures.serve.resampling import resized

    return ~np.asarray(resized(picture, resize.box, resize.size, resize.resample))


sys.modules["enginesmith.backends.cuda.jpeg"] = SimpleNamespace(
    JpegDecoder=lambda _: SimpleNamespace(decode=lambda *lists: list(map(_negative, *lists)))
)
