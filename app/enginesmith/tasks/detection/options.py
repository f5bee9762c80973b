"""The options of a model that finds objects in pictures."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from enginesmith.core.options.declaration import OptionGroup, option

BoxLayout = Literal["yolo", "yolov5", "yolo_nms", "detr", "detr_sigmoid", "yolox", "rtdetr"]


@dataclass(frozen=True)
class DetectionOptions(OptionGroup):
    TASKS: ClassVar = {"detect": "Detect objects"}

    boxes: BoxLayout | None = option(
        "Layout of the boxes",
        "How the model's outputs hold its boxes, where the model does not tell.",
        tasks=("detect",),
        shown_as={"": "From the model"},
    )


OPTIONS = DetectionOptions
