"""The ways to prepare a picture. This imports no NumPy, so that options and flags can use it."""

from typing import Literal

Fit = Literal[
    "resize", "crop", "letterbox", "limit", "squash", "border", "centre", "none", "corner"
]
Resample = Literal["nearest", "bilinear", "bicubic", "lanczos", "linear", "nearest-exact"]
Rounding = Literal["down", "detr", "timm"]
Layout = Literal["nchw", "nhwc"]
Channels = Literal["rgb", "bgr", "grey"]
