"""The family of detectors. Their engines give candidate boxes, from which serving picks."""

from dataclasses import dataclass, field
from typing import Annotated, NotRequired, TypedDict

from msgspec import Meta, Struct

from enginesmith.tasks.detection.options import BoxLayout
from enginesmith.tasks.family import Family

# The engine's outputs, in place of the model's: [N, candidates, 4] as corners, and [N, candidates].
BOXES, SCORES, CLASSES = "detection_boxes", "detection_scores", "detection_classes"
# Some models say more of each candidate. These are [N, candidates] in radians,
# [N, candidates, points, 2] and [N, candidates, points], and [N, candidates, prototypes].
ANGLES = "detection_angles"
KEYPOINTS, KEYPOINT_SCORES = "detection_keypoints", "detection_keypoint_scores"
MASK_WEIGHTS = "detection_mask_weights"
# [N, candidates, classes], where one box may be an object of several classes.
ALL_SCORES = "detection_class_scores"
EXTRAS = (ANGLES, KEYPOINTS, KEYPOINT_SCORES, MASK_WEIGHTS, ALL_SCORES)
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
        """Tells whether its boxes are shares of the input's width and height, not in pixels."""
        return self.layout in ("detr", "detr_sigmoid", "rtdetr")

    @property
    def repeats_objects(self) -> bool:
        """Tells whether it finds each object many times, and so needs NMS."""
        return self.layout in ("yolo", "yolov5", "yolox")


class DetectionParameters(Struct):
    threshold: (
        Annotated[float, Meta(ge=0, le=1, description="For a detector: the least score of a box.")]
        | None
    ) = None
    iou: (
        Annotated[
            float,
            Meta(ge=0, le=1, description="For a detector: boxes that overlap more are one object."),
        ]
        | None
    ) = None


class Mask(TypedDict):
    size: Annotated[list[int], Meta(description="The picture's height and width.")]
    counts: Annotated[str, Meta(description="The runs, in COCO's compressed form.")]


class Detection(TypedDict):
    index: int
    label: str | None
    score: float
    box: Annotated[list[float], Meta(description="x0, y0, x1, y1, in the picture's own pixels.")]
    angle: NotRequired[Annotated[float, Meta(description="The box's clockwise turn, in radians.")]]
    keypoints: NotRequired[Annotated[list[list[float]], Meta(description="x, y, and any score.")]]
    mask: NotRequired[Mask]


# For each picture, best first.
Detections = list[list[Detection]]

FAMILY = Family(
    "detection",
    "was built with task=detect",
    Detector,
    DetectionParameters,
    shown_as="detector",
    answers={"detections": Detections},
)
