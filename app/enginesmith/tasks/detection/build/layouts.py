"""Settles how a detector lays out its boxes, or refuses it and names the choice."""

from dataclasses import replace

from enginesmith.core.fixes import Fix, advise, joined, offer
from enginesmith.core.tensors import Array
from enginesmith.doctor.refusal import Refusal, refusal
from enginesmith.tasks.detection.build.clues import Clues
from enginesmith.tasks.detection.build.extras import find_extras
from enginesmith.tasks.detection.build.grid import grid_of
from enginesmith.tasks.detection.build.observed_run import (
    ObservedRun,
    are_probabilities,
    are_shares,
    has_class_column,
)
from enginesmith.tasks.detection.build.source import (
    DETRS,
    FINAL_COLUMNS,
    SHAPES,
    BoxSource,
    Extras,
)
from enginesmith.tasks.detection.options import BoxLayout

# Ultralytics' tasks that find no boxes.
_OTHER_TASKS = ("classify", "semantic", "depth")
DROP_TASK = "Or drop task, and read the model's own outputs."
_ONLY_ULTRALYTICS = (
    "If they hold key points or an angle, upload the file with the metadata that Ultralytics "
    "exports: task, and for key points kpt_shape."
)


def find_boxes(
    observed: ObservedRun, clues: Clues, stated: BoxLayout | None, label_count: int
) -> BoxSource:
    """Raises Refusal where the model fits no layout, or several."""
    if clues.task in _OTHER_TASKS:
        message = f"The model is no detector: its metadata says that its task is {clues.task}."
        raise refusal("boxes_unknown", message, "Drop task, and state image to send it pictures.")
    evident = observed.evident_layout(clues)
    if stated and evident and stated != evident and not {stated, evident} <= {*DETRS}:
        raise refusal(
            "boxes_unknown",
            f"The model's outputs do not fit boxes={stated}: in a test run, they held "
            f"{evident}'s {SHAPES[evident]}.",
            offer("Use {}.", boxes=evident),
        )
    layout = stated or evident or _by_shape(observed, clues, label_count)
    source = read_as(layout, observed, clues, label_count, with_extras=True)
    check_values(source, observed, clues, is_stated=stated is not None)
    return source


def read_as(
    layout: BoxLayout, observed: ObservedRun, clues: Clues, label_count: int, with_extras: bool
) -> BoxSource:
    """Finds the rows and columns of a layout that is settled."""
    tables, pair = observed.tables, observed.logits_and_boxes()
    if layout in DETRS and pair:
        _, rows, columns = tables[pair[0]].shape
        source = BoxSource(layout, pair, rows, columns - (layout == "detr"))
    elif layout not in DETRS and tables:
        source = _one_table(layout, observed, clues, label_count, with_extras)
    else:
        raise _no_layout(observed, layout)
    if source.classes is not None and source.classes < 1:
        raise _no_layout(observed, layout)
    return source


def check_values(source: BoxSource, observed: ObservedRun, clues: Clues, is_stated: bool) -> None:
    """Refuses a reading that the run's values rule out."""
    name, table = source.outputs[0], observed.outputs[source.outputs[0]]
    table = table.transpose(0, 2, 1) if source.is_turned else table
    boxes = observed.outputs[source.outputs[1]] if source.layout in DETRS else table[..., :4]
    is_sized = bool(boxes.size and (boxes[..., 2:] > 0).all())
    # Whoever states the layout, or exported with Ultralytics, vouches for the scores.
    is_vouched = is_stated or bool(clues.task)
    fix = ""
    if source.layout in (*DETRS, "rtdetr") and not are_shares(boxes):
        problem = "its boxes would be shares of the picture, and they are larger"
    elif source.layout in ("yolo", "yolov5", "yolo_nms") and is_sized and are_shares(boxes):
        problem = "its boxes would be in pixels, and none is past the first"
        fix = "Export it with boxes in pixels."
    elif source.layout in DETRS:
        if is_stated or not are_probabilities(table) or not table.any():
            return
        problem = "it would hold logits, and all its values are between 0 and 1"
    elif is_vouched:
        return
    elif source.classes and not are_probabilities(table[..., 4 : source.first_extra]):
        problem = "the columns after a box would be scores, and not all are between 0 and 1"
        fix = _ONLY_ULTRALYTICS
    elif source.layout == "yolo" and clues.rotates:
        problem, fix = "its boxes would be upright, and the graph turns them", _ONLY_ULTRALYTICS
    else:
        return
    raise refusal(
        "boxes_unknown",
        f"The model is no detector of a known kind. Output '{name}' has the shape of "
        f"{source.layout}, but then {problem}.",
        f"{fix} {DROP_TASK}" if fix else "Drop task, and read the model's own outputs.",
    )


def _by_shape(observed: ObservedRun, clues: Clues, label_count: int) -> BoxLayout:
    """Chooses among the layouts whose values look alike, by the number of labels."""
    if pair := observed.logits_and_boxes():
        logits = observed.outputs[pair[0]]
        if label_count and label_count != logits.shape[2]:
            return "detr"
        words = (
            'State {} if its last class is "no object", or {} for RT-DETR, RF-DETR, Deformable '
            "DETR and their kin."
        )
        raise _ambiguous(pair[0], logits, advise(words, boxes=DETRS))
    name, table = next(iter(observed.tables.items()), ("", None))
    if table is None or min(table.shape[1:]) < 5:
        raise _no_layout(observed, None)
    _, rows, columns = table.shape
    if rows < columns or (label_count and rows == 4 + label_count):
        return "yolo"
    extras = find_extras(observed, clues, columns - 5, label_count)
    if label_count and columns == 5 + label_count + extras.columns:
        return "yolov5"
    words = (
        "State {} if a column of objectness follows the box, {} if the classes do, or {} for "
        "corners, a score and a class."
    )
    raise _ambiguous(name, table, advise(words, boxes=("yolov5", "yolo", "yolo_nms")))


def _one_table(
    layout: BoxLayout, observed: ObservedRun, clues: Clues, label_count: int, with_extras: bool
) -> BoxSource:
    name, table = next(iter(observed.tables.items()))
    _, rows, columns = table.shape

    def extras_within(spare: int, labelled: int) -> Extras:
        return find_extras(observed, clues, spare, labelled) if with_extras else Extras()

    has_final_shape = columns == FINAL_COLUMNS and has_class_column(table)
    if layout == "yolo_nms" or (layout == "rtdetr" and has_final_shape):
        # The column of the class counts as one class.
        extras = extras_within(columns - 5, 1)
        if columns != FINAL_COLUMNS + extras.columns:
            raise _no_layout(observed, layout)
        return BoxSource(layout, (name,), rows, None, extras=extras)
    others = 5 if layout in ("yolov5", "yolox") else 4
    # Some exporters swap the last two axes. Anchors far outnumber classes.
    is_turned = rows < columns or (label_count > 0 and rows == others + label_count)
    is_turned &= layout in ("yolo", "yolov5")
    rows, columns = (columns, rows) if is_turned else (rows, columns)
    extras = extras_within(columns - others, label_count)
    classes = columns - others - extras.columns
    if clues.task in ("segment", "pose") and not extras.columns and 0 < label_count < classes:
        classes = label_count  # Only its boxes are served.
    source = BoxSource(layout, (name,), rows, classes, is_turned, extras)
    if layout != "yolox":
        return source
    if not (grid := grid_of(rows, observed.height, observed.width)):
        raise _no_layout(observed, layout)
    return replace(source, grid=grid)


def _ambiguous(name: str, array: Array, choices: Fix) -> Refusal:
    message = (
        f"Neither the shape of output '{name}', {list(array.shape)}, nor its values in a test "
        "run tell its layout."
    )
    return refusal("boxes_unknown", message, joined(choices, DROP_TASK))


def _no_layout(observed: ObservedRun, layout: BoxLayout | None) -> Refusal:
    has = ", ".join(f"'{name}' {list(a.shape)}" for name, a in list(observed.outputs.items())[:8])
    message = f"The model's outputs, {has}, do not fit boxes={layout}."
    if layout is None:
        message = (
            f"The model is no detector of a known kind: its outputs, {has}, do not fit any layout "
            "that task=detect reads."
        )
    known = "; ".join(f"{layout} is {shape}" for layout, shape in SHAPES.items())
    fix = f"For the option boxes, {known}. For any other, drop task and read the outputs yourself."
    return refusal("boxes_unknown", message, fix)
