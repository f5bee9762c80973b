"""Tells how a detector lays out its boxes, from what a run of it returned."""

from collections.abc import Mapping
from dataclasses import dataclass

from enginesmith.core.fixes import Fix, advise
from enginesmith.core.tensors import Array, Arrays, is_float
from enginesmith.doctor.refusal import Refusal, refusal
from enginesmith.tasks.detection.spec import BoxLayout

SHAPES: dict[BoxLayout, str] = {
    "yolo": "[N, 4 + classes, anchors]",
    "yolov5": "[N, anchors, 5 + classes]",
    "yolo_nms": "[N, boxes, 6]",
    "detr": "logits [N, queries, classes + 1] and boxes [N, queries, 4]",
    "detr_sigmoid": "logits [N, queries, classes] and boxes [N, queries, 4]",
}
# The columns that are no class.
_OTHER_COLUMNS: dict[BoxLayout, int] = {"yolo": 4, "yolov5": 5, "detr": 1, "detr_sigmoid": 0}
# Exports with NMS keep 300 boxes or fewer. A YOLOv5 of one class has six columns too.
_MOST_FINAL_BOXES = 1000
_LOGIT_WORDS = ("logit", "score", "class", "label")


@dataclass(frozen=True)
class BoxSource:
    """Where a model's outputs hold its boxes."""

    layout: BoxLayout
    # One output, or a DETR's logits and then its boxes.
    outputs: tuple[str, ...]
    # Anchors, queries or boxes, at the size that was run.
    rows: int
    # None where a column holds the class's index.
    classes: int | None
    # The output is [N, columns, rows].
    is_turned: bool = False


def find_boxes(
    outputs: Arrays, stated: BoxLayout | None, label_count: int, metadata: Mapping[str, str]
) -> BoxSource:
    """Raises Refusal where the shapes fit no layout, or several."""
    if metadata.get("task") == "obb":
        message = "The model's metadata says that its boxes are rotated, and task=detect's are not."
        raise refusal("boxes_unknown", message, "Drop task, and read the model's own output.")
    tables = {n: a for n, a in outputs.items() if a.ndim == 3 and is_float(a.dtype)}
    pair = _logits_and_boxes(tables)
    if pair and stated in (None, "detr", "detr_sigmoid"):
        logits = tables[pair[0]]
        layout = stated or _detr_kind(pair[0], logits, label_count)
        source = BoxSource(layout, pair, logits.shape[1], logits.shape[2] - _OTHER_COLUMNS[layout])
    elif tables and stated not in ("detr", "detr_sigmoid"):
        name, table = next(iter(tables.items()))
        source = _yolo(name, table, stated or _yolo_kind(name, table, label_count), label_count)
    else:
        raise _no_layout(outputs, stated)
    columns = tables[source.outputs[0]].shape[2]
    if columns != 6 if source.classes is None else source.classes < 1:
        raise _no_layout(outputs, stated)
    return source


def _logits_and_boxes(tables: Arrays) -> tuple[str, str] | None:
    """Some exports return hidden states too, so names break a tie."""
    pairs = [
        (logits, boxes)
        for boxes in tables
        for logits in tables
        if logits != boxes and tables[boxes].shape == (*tables[logits].shape[:2], 4)
    ]

    def likeness(pair: tuple[str, str]) -> int:
        return any(word in pair[0].lower() for word in _LOGIT_WORDS) + ("box" in pair[1].lower())

    return max(pairs, key=likeness, default=None)


def _detr_kind(name: str, logits: Array, label_count: int) -> BoxLayout:
    """Most of a DETR's queries find "no object", which is its last class."""
    ends_in_no_object = (logits.argmax(-1) == logits.shape[2] - 1).mean() > 0.5
    if label_count == logits.shape[2] and not ends_in_no_object:
        raise _ambiguous(
            name,
            logits,
            advise(
                'State {} if its last class is "no object", or {} for RT-DETR, Deformable DETR and '
                "their kin.",
                boxes=("detr", "detr_sigmoid"),
            ),
        )
    return "detr"


def _yolo_kind(name: str, table: Array, label_count: int) -> BoxLayout:
    _, rows, columns = table.shape
    if label_count and rows == 4 + label_count:
        return "yolo"
    if columns == 6 and rows <= _MOST_FINAL_BOXES:
        return "yolo_nms"
    if rows < columns:
        return "yolo"
    if label_count and columns == 5 + label_count:
        return "yolov5"
    raise _ambiguous(
        name,
        table,
        advise(
            "State {} if a column of objectness follows the box, {} if the classes do, or {} for "
            "corners, a score and a class.",
            boxes=("yolov5", "yolo", "yolo_nms"),
        ),
    )


def _yolo(name: str, table: Array, layout: BoxLayout, label_count: int) -> BoxSource:
    _, rows, columns = table.shape
    if layout == "yolo_nms":
        return BoxSource(layout, (name,), rows, None)
    # Some exporters swap the last two axes. Anchors far outnumber classes.
    others = _OTHER_COLUMNS[layout]
    is_turned = rows < columns or (label_count > 0 and rows == others + label_count)
    rows, columns = (columns, rows) if is_turned else (rows, columns)
    return BoxSource(layout, (name,), rows, columns - others, is_turned)


def _ambiguous(name: str, array: Array, choices: Fix) -> Refusal:
    message = f"The shape of output '{name}', {list(array.shape)}, does not tell its layout."
    return refusal("boxes_unknown", message, choices)


def _no_layout(outputs: Arrays, stated: BoxLayout | None) -> Refusal:
    has = ", ".join(f"'{name}' {list(array.shape)}" for name, array in list(outputs.items())[:8])
    wanted = f"boxes={stated}" if stated else "any layout that task=detect reads"
    known = "; ".join(f"{layout} is {shape}" for layout, shape in SHAPES.items())
    return refusal(
        "boxes_unknown",
        f"The model's outputs, {has}, do not fit {wanted}.",
        f"For the option boxes, {known}. For any other, drop task and read the outputs yourself.",
    )
