"""Turns an engine's candidate boxes into labelled boxes in each picture's own pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Array, Arrays
from enginesmith.system.threads import give_way, off_loop_if
from enginesmith.tasks.detection.spec import BOXES, CLASSES, SCORES, Detector
from enginesmith.tasks.pictures.serve.fitting import Placement

Detections = list[list[dict[str, object]]]

CANDIDATES = (BOXES, SCORES, CLASSES)
THRESHOLD, IOU = 0.25, 0.45
# Over the threshold, in one request. Each may become a Python object.
MAX_BOXES = 100_000
# More than this would hold up the event loop.
_FEW_BOXES = 256


@dataclass(frozen=True, slots=True)
class BoxFilter:
    """Holds what a request stated about the boxes that it wants."""

    threshold: float | None = None
    iou: float | None = None
    top_k: int | None = None


async def detect(
    detector: Detector, outputs: Arrays, placements: Sequence[Placement], wanted: BoxFilter
) -> Detections:
    threshold = THRESHOLD if wanted.threshold is None else wanted.threshold
    passing = (outputs[SCORES] > threshold) & np.isfinite(outputs[SCORES])
    if (count := np.count_nonzero(passing)) > MAX_BOXES:
        message = f"Over {MAX_BOXES} boxes pass the threshold. Raise it, or send fewer pictures."
        raise InvalidInput(message, "too_many_classes")

    def for_each() -> Detections:
        rows = zip(passing, *(outputs[name] for name in CANDIDATES), placements, strict=True)
        return [
            _of_picture(detector, boxes[kept], scores[kept], classes[kept], placement, wanted)
            for kept, boxes, scores, classes, placement in rows
        ]

    return await off_loop_if(int(count) + len(placements) > _FEW_BOXES, for_each)


def suppress_overlaps(boxes: Array, classes: Array, iou: float) -> list[int]:
    """Runs greedy NMS within each class, on boxes that come best first. Returns those kept."""
    starts, ends = boxes[:, :2], boxes[:, 2:]
    areas = (ends - starts).prod(1)
    kept: list[int] = []
    left = np.arange(len(boxes))
    while left.size:
        if len(kept) % _FEW_BOXES == 0:
            give_way()
        best, left = left[0], left[1:]
        kept.append(int(best))
        sides = np.minimum(ends[best], ends[left]) - np.maximum(starts[best], starts[left])
        shared = np.maximum(sides, 0).prod(1)
        overlaps = shared > iou * (areas[best] + areas[left] - shared)
        left = left[~overlaps | (classes[left] != classes[best])]
    return kept


def _of_picture(
    detector: Detector,
    boxes: Array,
    scores: Array,
    classes: Array,
    placement: Placement,
    wanted: BoxFilter,
) -> list[dict[str, object]]:
    order = np.argsort(-scores, kind="stable")
    order = order[np.isfinite(boxes[order]).all(1)]
    boxes = boxes[order].astype(np.float64)
    if wanted.iou is not None or detector.repeats_objects:
        kept = suppress_overlaps(boxes, classes[order], IOU if wanted.iou is None else wanted.iou)
        order, boxes = order[kept], boxes[kept]
    corners = boxes.reshape(-1, 2, 2) * (placement.canvas if detector.gives_fractions else 1)
    corners = ((corners - placement.offset) / placement.scale).clip(0, placement.picture)
    # A box that lies wholly in the padding shows nothing of the picture.
    shown = np.flatnonzero((corners[:, 1] > corners[:, 0]).all(1))[: wanted.top_k]
    labels, order = detector.labels, order[shown]
    found = zip(classes[order].tolist(), scores[order], corners[shown].round(2), strict=True)
    return [
        {
            "index": index,
            "label": labels[index] if 0 <= index < len(labels) else None,
            "score": score,
            "box": box.ravel().tolist(),
        }
        for index, score, box in found
    ]
