"""Describes where a model's outputs hold its boxes, and what else they say of each."""

from dataclasses import dataclass

from enginesmith.tasks.detection.options import BoxLayout

SHAPES: dict[BoxLayout, str] = {
    "yolo": "[N, 4 + classes, anchors]",
    "yolov5": "[N, anchors, 5 + classes]",
    "yolox": "[N, cells, 5 + classes], with offsets in a grid",
    "yolo_nms": "[N, boxes, 6]",
    "rtdetr": "[N, queries, 6] or [N, queries, 4 + classes], in shares of the picture",
    "detr": "logits [N, queries, classes + 1] and boxes [N, queries, 4]",
    "detr_sigmoid": "logits [N, queries, classes] and boxes [N, queries, 4]",
}
LIBRARIES: dict[BoxLayout, str] = {
    "yolo": "YOLO",
    "yolov5": "YOLOv5",
    "yolox": "YOLOX",
    "yolo_nms": "YOLO",
    "rtdetr": "RT-DETR",
    "detr": "DETR",
    "detr_sigmoid": "DETR",
}
DETRS: tuple[BoxLayout, ...] = ("detr", "detr_sigmoid")
# A box, a score and a class.
FINAL_COLUMNS = 6

# For each level of a grid: its rows, its columns, and the pixels from one cell to the next.
Grid = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class Extras:
    """What follows the classes in each row. A model has at most one of the three kinds."""

    # The output that masks are mixed from, and the number of weights for it.
    prototypes: str | None = None
    weights: int = 0
    # Its height and width, at the size that was run.
    prototype_size: tuple[int, int] = (0, 0)
    # The number of key points, and of the values of each: x, y and perhaps a score.
    points: int = 0
    point_values: int = 0
    is_rotated: bool = False

    @property
    def columns(self) -> int:
        return self.weights + self.points * self.point_values + self.is_rotated

    def describe(self) -> str | None:
        if self.prototypes:
            return f"a mask, mixed from '{self.prototypes}'"
        if self.points:
            return f"{self.points} key points"
        return "an angle" if self.is_rotated else None


@dataclass(frozen=True)
class BoxSource:
    layout: BoxLayout
    # One output, or a DETR's logits and then its boxes.
    outputs: tuple[str, ...]
    # Anchors, queries or boxes, at the size that was run.
    rows: int
    # None where a column holds the class's index.
    classes: int | None
    # The output is [N, columns, rows].
    is_turned: bool = False
    extras: Extras = Extras()
    grid: Grid = ()

    @property
    def gives_corners(self) -> bool:
        """Tells whether a box is two corners, and not a centre and a size."""
        return self.layout == "yolo_nms" and not self.extras.is_rotated

    @property
    def first_extra(self) -> int:
        """The first column after the classes."""
        if self.classes is None:
            return FINAL_COLUMNS
        return self.classes + (5 if self.layout in ("yolov5", "yolox") else 4)
