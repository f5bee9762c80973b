"""Turns an engine's candidate boxes into labelled boxes in each picture's own pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Array, Arrays
from enginesmith.system.threads import give_way, off_loop_if
from enginesmith.tasks.detection.serve.keypoints import place_keypoints
from enginesmith.tasks.detection.serve.masks import MaskWriter
from enginesmith.tasks.detection.serve.rotation import place_rotated, suppress_rotated
from enginesmith.tasks.detection.spec import (
    ALL_SCORES,
    ANGLES,
    BOXES,
    CLASSES,
    EXTRAS,
    KEYPOINT_SCORES,
    KEYPOINTS,
    MASK_WEIGHTS,
    SCORES,
    Detection,
    Detections,
    Detector,
)
from enginesmith.tasks.pictures.serve.fitting import Placement
from enginesmith.verification.detections import PROTOTYPES

# The outputs that detections are made of, as far as an engine has them.
CANDIDATES = (BOXES, SCORES, CLASSES, PROTOTYPES, *EXTRAS)
THRESHOLD, IOU = 0.25, 0.45
# Over the threshold, in one request. Each may become a Python object.
MAX_BOXES, MAX_KEYPOINTS = 100_000, 1_000_000
# More than this would hold up the event loop.
_FEW_BOXES = 256


@dataclass(frozen=True, slots=True)
class BoxFilter:
    """Holds what a request stated about the boxes that it wants."""

    threshold: float | None = None
    iou: float | None = None
    top_k: int | None = None


class _Found(NamedTuple):
    """Some of a picture's candidates. Each array has a row for each."""

    # Their places in the engine's outputs.
    rows: Array
    classes: Array
    scores: Array
    boxes: Array
    angles: Array

    def only(self, places: Array) -> "_Found":
        return _Found(*(array[places] for array in self))


async def detect(
    detector: Detector, outputs: Arrays, placements: Sequence[Placement], wanted: BoxFilter
) -> Detections:
    threshold = THRESHOLD if wanted.threshold is None else wanted.threshold
    scores = outputs.get(ALL_SCORES, outputs[SCORES])
    passing = (scores > threshold) & np.isfinite(scores)
    # No more objects come out of a picture than it has boxes.
    count = int(np.minimum(passing.reshape(len(passing), -1).sum(1), passing.shape[1]).sum())
    points = count * outputs[KEYPOINTS].shape[2] if KEYPOINTS in outputs else 0
    if count > MAX_BOXES or points > MAX_KEYPOINTS:
        many = f"{MAX_BOXES} boxes" if count > MAX_BOXES else f"{MAX_KEYPOINTS} key points"
        message = f"Over {many} pass the threshold. Raise it, or send fewer pictures."
        raise InvalidInput(message, "too_many_classes")

    def for_each() -> Detections:
        masks, detections = MaskWriter(), []
        for row, placement in enumerate(placements):
            own = {name: outputs[name][row] for name in CANDIDATES if name in outputs}
            found = _choose(detector, own, _best_first(own, passing[row]), placement, wanted)
            detections.append(_describe(detector, own, found, placement, masks))
        return detections

    has_masks = count > 0 and PROTOTYPES in outputs
    is_slow = has_masks or count + points // 8 + len(placements) > _FEW_BOXES
    return await off_loop_if(is_slow, for_each)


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


def _best_first(outputs: Arrays, passing: Array) -> _Found:
    """Lists the candidates that pass. With all scores at hand, a box may be listed for several."""
    rows, *columns = np.nonzero(passing)
    classes = columns[0] if columns else outputs[CLASSES][rows]
    scores = outputs[ALL_SCORES if columns else SCORES][passing]
    boxes = outputs[BOXES][rows].astype(np.float64)
    angles = outputs[ANGLES][rows].astype(np.float64) if ANGLES in outputs else np.zeros(len(rows))
    order = np.argsort(-scores, kind="stable")[: len(passing)]
    order = order[np.isfinite(boxes[order]).all(1) & np.isfinite(angles[order])]
    return _Found(rows, classes, scores, boxes, angles).only(order)


def _choose(
    detector: Detector, outputs: Arrays, found: _Found, placement: Placement, wanted: BoxFilter
) -> _Found:
    """Keeps one box for each object, and puts it in the picture's pixels."""
    is_rotated = ANGLES in outputs
    if wanted.iou is not None or detector.repeats_objects:
        iou = IOU if wanted.iou is None else wanted.iou
        if is_rotated:
            found = found.only(suppress_rotated(found.boxes, found.angles, found.classes, iou))
        else:
            found = found.only(np.array(suppress_overlaps(found.boxes, found.classes, iou), int))
    corners = found.boxes.reshape(-1, 2, 2) * (placement.canvas if detector.gives_fractions else 1)
    if is_rotated:
        boxes, angles, is_shown = place_rotated(corners.reshape(-1, 4), found.angles, placement)
    else:
        corners = ((corners - placement.offset) / placement.scale).clip(0, placement.picture)
        boxes, angles = corners.reshape(-1, 4), found.angles
        # A box that lies wholly in the padding shows nothing of the picture.
        is_shown = np.asarray((corners[:, 1] > corners[:, 0]).all(1))
    return found._replace(boxes=boxes, angles=angles).only(np.flatnonzero(is_shown)[: wanted.top_k])


def _describe(
    detector: Detector, outputs: Arrays, found: _Found, placement: Placement, masks: MaskWriter
) -> list[Detection]:
    labels, indices = detector.labels, found.classes.tolist()
    fields: dict[str, Iterable[object]] = {
        "index": indices,
        "label": [labels[index] if 0 <= index < len(labels) else None for index in indices],
        "score": found.scores,
        "box": found.boxes.round(2).tolist(),
    }
    if ANGLES in outputs:
        fields["angle"] = found.angles.round(5).tolist()
    if KEYPOINTS in outputs:
        scores = outputs[KEYPOINT_SCORES][found.rows] if KEYPOINT_SCORES in outputs else None
        fields["keypoints"] = place_keypoints(outputs[KEYPOINTS][found.rows], scores, placement)
    if PROTOTYPES in outputs:
        fields["mask"] = [
            masks.mask(outputs[MASK_WEIGHTS][row], outputs[PROTOTYPES], box, placement)
            for row, box in zip(found.rows, found.boxes, strict=True)
        ]
    rows = zip(*fields.values(), strict=True)
    return cast(list[Detection], [dict(zip(fields, one, strict=True)) for one in rows])
