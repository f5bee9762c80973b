"""Reads a detector's kind from the values of a test run, as many kinds share their shapes."""

from dataclasses import dataclass

import numpy as np

from enginesmith.core.tensors import Array, Arrays, is_float
from enginesmith.tasks.detection.build.clues import Clues
from enginesmith.tasks.detection.build.grid import grid_of
from enginesmith.tasks.detection.build.source import FINAL_COLUMNS
from enginesmith.tasks.detection.options import BoxLayout

_LOGIT_WORDS = ("logit", "score", "class", "label")
# Exports with NMS keep 300 boxes or fewer, unless they are told otherwise.
_MOST_FINAL_BOXES = 1000
# A share of the picture may overshoot it a little.
_LARGEST_SHARE = 1.5
# YOLOX's offsets and logarithms stay under this. Centres in pixels spread over the whole input.
_LARGEST_OFFSET = 12
# A model with sigmoid scores starts out with logits near -4.6, and idle queries stay there.
_IDLE_LOGIT, _SURE_LOGIT = -2, 2


@dataclass(frozen=True)
class ObservedRun:
    """One run of the model, on pictures of this size."""

    outputs: Arrays
    height: int
    width: int

    @property
    def tables(self) -> Arrays:
        return {n: a for n, a in self.outputs.items() if a.ndim == 3 and is_float(a.dtype)}

    def logits_and_boxes(self) -> tuple[str, str] | None:
        """Finds a DETR's two outputs. Some exports have hidden states too, so names break ties."""
        tables = self.tables
        pairs = [
            (logits, boxes)
            for boxes in tables
            for logits in tables
            if logits != boxes and tables[boxes].shape == (*tables[logits].shape[:2], 4)
        ]

        def likeness(pair: tuple[str, str]) -> tuple[int, int]:
            logits, boxes = (name.lower() for name in pair)
            by_name = any(word in logits for word in _LOGIT_WORDS) + ("box" in boxes)
            return by_name, are_shares(tables[pair[1]])

        return max(pairs, key=likeness, default=None)

    def evident_layout(self, clues: Clues) -> BoxLayout | None:
        """Returns the layout, if the values and the clues leave no doubt of it."""
        if pair := self.logits_and_boxes():
            return _evident_detr(self.tables[pair[0]], clues)
        table = next(iter(self.tables.values()), None)
        if table is None or table.shape[2] < 5:
            return None
        _, rows, columns = table.shape
        is_upright = rows > columns or clues.selects_rows or columns == FINAL_COLUMNS
        # Rows of padding are all zero, which fits every layout.
        boxes = table[..., :4]
        is_filled = rows > 0 and (boxes[..., 2:] != 0).all(-1).mean() > 0.9
        is_foreseen = clues.likely_layout() == "rtdetr"
        if is_filled and are_shares(boxes) and boxes[..., 2:].min() > 0 and is_foreseen:
            return "rtdetr"
        if is_filled and is_upright:
            is_small = (np.abs(boxes) < _LARGEST_OFFSET).mean() > 0.95
            has_offsets = (is_small or clues.gives_raw_boxes) and not has_class_column(table)
            if has_offsets and grid_of(rows, self.height, self.width):
                return "yolox"
            if are_shares(boxes) and rows <= _MOST_FINAL_BOXES:
                return "rtdetr"
        is_few = rows <= _MOST_FINAL_BOXES or clues.selects_rows
        if (clues.states_final_rows or (is_upright and is_few)) and has_class_column(table):
            return "yolo_nms"
        return None


def are_shares(boxes: Array) -> bool:
    return not (np.abs(boxes) > _LARGEST_SHARE).any()


def are_probabilities(scores: Array) -> bool:
    # A quantized sigmoid may end a step past its range.
    return not ((scores < -0.01) | (scores > 1.01)).any()


def has_class_column(table: Array) -> bool:
    """Tells whether each row has a score and then a whole number after its box."""
    if table.shape[2] < FINAL_COLUMNS:
        return False
    # Some exporters mark an unused row with -1.
    scores, classes = np.abs(table[..., 4]), table[..., 5]
    return are_probabilities(scores) and np.allclose(classes, classes.round(), 0, 1e-5)


def _evident_detr(logits: Array, clues: Clues) -> BoxLayout | None:
    """Tells a softmax from a sigmoid by a test run's logits, if they show it.

    Most queries find nothing: with a softmax as the last class, and with a sigmoid as none.
    """
    if clues.has_deformable_attention or clues.is_rf_detr or logits.shape[2] == 1:
        return "detr_sigmoid"
    best, last = np.median(logits.max(-1)), np.median(logits[..., -1])
    # Read with a sigmoid, that would be an object of the last class for most queries.
    if last > _SURE_LOGIT and np.median(logits[..., :-1].min(-1)) < last - _SURE_LOGIT:
        return "detr"
    if (logits.argmax(-1) == logits.shape[2] - 1).mean() > 0.5:
        return "detr" if best > 0 else None
    return "detr_sigmoid" if best < 0 and np.median(logits) < _IDLE_LOGIT else None
