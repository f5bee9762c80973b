"""What a build with task=detect tells serving: its engine gives candidate boxes."""

from dataclasses import dataclass, field
from typing import Literal

BoxLayout = Literal["yolo", "yolov5", "yolo_nms", "detr", "detr_sigmoid"]

# The engine's outputs, in place of the model's: [N, candidates, 4] as corners, and [N, candidates].
BOXES, SCORES, CLASSES = "detection_boxes", "detection_scores", "detection_classes"
# Only a reference's answers have it. It judges the engine's choice of a class.
CLASS_SCORES = "detection_head/class_scores"
# A YOLO finds each object about ten times. TensorRT's TopK ends at 3,840.
MAX_CANDIDATES = 2048


@dataclass(frozen=True)
class Detector:
    layout: BoxLayout
    labels: list[str] = field(default_factory=list)

    @property
    def gives_fractions(self) -> bool:
        """Its boxes are in shares of the input's width and height, not in pixels."""
        return self.layout in ("detr", "detr_sigmoid")

    @property
    def repeats_objects(self) -> bool:
        """So it needs NMS."""
        return self.layout in ("yolo", "yolov5")
