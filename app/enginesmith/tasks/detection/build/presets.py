"""Prepares a detector's pictures as its own library does, where the upload states no settings."""

from dataclasses import replace

from enginesmith.tasks.detection.build.clues import Clues
from enginesmith.tasks.detection.build.source import DETRS
from enginesmith.tasks.detection.options import BoxLayout
from enginesmith.tasks.pictures.options import ImageOptions

_STRETCHED = ImageOptions("yolo", fit="resize")
# transformers smooths a picture that it shrinks, and Ultralytics does not.
_RT_DETR = replace(_STRETCHED, resample="bilinear")
_YOLOX = ImageOptions("yolo", fit="corner", channels="bgr", scale=1.0)


def usual_pictures(layout: BoxLayout, clues: Clues) -> ImageOptions:
    if layout in DETRS:
        return _RT_DETR if clues.has_hybrid_encoder else ImageOptions("detr")
    # A YOLOX that decodes its own grid has YOLOv5's layout.
    if layout == "yolox" or (layout == "yolov5" and clues.is_yolox):
        return _YOLOX
    options = _STRETCHED if layout == "rtdetr" else ImageOptions("yolo")
    return replace(options, size=clues.exported_size)
