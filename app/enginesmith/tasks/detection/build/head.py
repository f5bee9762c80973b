"""Ends a detector's graph with nodes that reduce its outputs to a few candidate boxes.

Every shape is fixed, as TensorRT-RTX builds neither NonZero nor NonMaxSuppression.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array, Arrays, TensorSpec
from enginesmith.doctor.graph.editing import Type
from enginesmith.tasks.detection.build.extras import add_extras, expected_extras, extra_shapes
from enginesmith.tasks.detection.build.grid import cells_of
from enginesmith.tasks.detection.build.nodes import HeadEditor
from enginesmith.tasks.detection.build.source import FINAL_COLUMNS, BoxSource
from enginesmith.tasks.detection.spec import (
    ALL_SCORES,
    BOXES,
    CLASS_SCORES,
    CLASSES,
    KEYPOINT_SCORES,
    MAX_CANDIDATES,
    SCORES,
)
from enginesmith.verification.comparison import Rule
from enginesmith.verification.detections import ANCHOR_SCORES, ANCHORS, PROTOTYPES

# GatherElements came with it.
OLDEST_OPSET = 11
# Where nothing is found, the scores say nothing of their range.
KNOWN_SCALES = {CLASS_SCORES: 1.0, ANCHOR_SCORES: 1.0}
_FLOAT = int(Type.FLOAT)


@dataclass(frozen=True)
class Head:
    source: BoxSource
    # Pictures reach the model in more than one size.
    is_free: bool = False
    # It gives the score of every class, and not only of each box's best.
    keeps_classes: bool = False

    @property
    def pads(self) -> bool:
        """Tells whether it adds empty anchors, as a small picture may have too few to pick from."""
        return self.is_free and self.source.layout in ("yolo", "yolov5")

    @property
    def selects(self) -> bool:
        return self.pads or (self.source.classes is not None and self.source.rows > MAX_CANDIDATES)

    @property
    def candidate_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of what each output holds for one candidate."""
        shapes: dict[str, tuple[int, ...]] = {BOXES: (4,), SCORES: (), CLASSES: ()}
        shapes |= {ANCHORS: ()} if self.selects else {}
        shapes |= {ALL_SCORES: (self.source.classes or 0,)} if self.keeps_classes else {}
        return shapes | extra_shapes(self.source.extras)

    @property
    def outputs(self) -> dict[str, str]:
        """The type of each output."""
        names = [*self.candidate_shapes, *[PROTOTYPES] * bool(self.source.extras.prototypes)]
        return {name: "INT32" if name in (CLASSES, ANCHORS) else "FP32" for name in names}

    def rules(self, rules: dict[str, Rule]) -> dict[str, Rule]:
        """Returns how each of its outputs may differ, given the rules for the upload's."""
        prototypes = self.source.extras.prototypes
        shared = {PROTOTYPES: rules[prototypes]} if prototypes else {}
        kinds = {rules[name].kind for name in self.source.outputs}
        for kind in ("random", "detections", "jumpy"):
            if kind in kinds:
                rule = Rule("jumpy" if self.selects and kind == "detections" else kind)
                unjudged = {ANCHORS: Rule("random")} if self.selects else {}
                return dict.fromkeys(self.candidate_shapes, rule) | unjudged | shared
        own = {
            name: Rule("sigmoid" if name in (SCORES, ALL_SCORES, KEYPOINT_SCORES) else "close")
            for name in self.candidate_shapes
        }
        own[CLASSES] = Rule("indices", CLASS_SCORES, 2) if self.source.classes else Rule("jumpy")
        own |= {ANCHORS: Rule("indices", ANCHOR_SCORES, 1)} if self.selects else {}
        return own | shared

    def specs(self, reported: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Describes its outputs. Exports often leave sizes open that only their own NMS varies."""
        found = {spec.name: spec.shape for spec in reported}
        batch, rows = found[SCORES]
        if self.source.classes is not None:
            rows = MAX_CANDIDATES if self.selects else self.source.rows
        shapes = {name: (batch, rows, *shape) for name, shape in self.candidate_shapes.items()}
        if (extras := self.source.extras).prototypes:
            sides = found[PROTOTYPES][2:] if self.is_free else extras.prototype_size
            shapes[PROTOTYPES] = (batch, extras.weights, *sides)
        return [TensorSpec(name, datatype, shapes[name]) for name, datatype in self.outputs.items()]


def add_head(model: ir.Model, head: Head) -> None:
    """Replaces the graph's outputs by the head's."""
    edit, extras, graph = HeadEditor(model), head.source.extras, model.graph
    uploaded = {value.name: value for value in graph.outputs}
    table, results = _add_candidates(edit, [uploaded[name] for name in head.source.outputs], head)
    width = FINAL_COLUMNS + extras.columns
    if head.pads:
        table = edit.op("Pad", table, edit.ints(0, 0, 0, 0, MAX_CANDIDATES, 0))
    if head.selects:
        operands = [edit.column(table, 4), edit.ints(MAX_CANDIDATES)]
        best, results[ANCHORS] = edit.many("TopK", operands, 2, axis=1)
        results[ANCHORS].name = f"{best.name}_indices"
        places = edit.op("Expand", edit.reshape(results[ANCHORS], 0, 0, 1), edit.ints(1, 1, width))
        table = edit.op("GatherElements", table, places, axis=1)
    results[BOXES] = edit.columns(table, 0, 4)
    results |= {SCORES: edit.column(table, 4), CLASSES: edit.column(table, 5)}
    if extras.columns:
        results |= add_extras(edit, edit.columns(table, FINAL_COLUMNS, width), extras)
    if extras.prototypes:
        results[PROTOTYPES] = uploaded[extras.prototypes]

    graph.outputs.clear()
    for value in uploaded.values():
        value.shape = value.shape if value.producer() is None else None  # It may be stale.
    for name, datatype in head.outputs.items():
        dtype = Type.FLOAT if datatype == "FP32" else Type.INT32
        (value,) = edit.insert(ir.node("Cast", [results[name]], {"to": int(dtype)}), name).outputs
        shape = ir.Shape([None, None, *head.candidate_shapes.get(name, (None, None))])
        value.name, value.dtype, value.shape = name, dtype, shape
        graph.outputs.append(value)


@np.errstate(invalid="ignore", over="ignore")  # A model may give infinite boxes.
def expected_outputs(outputs: Arrays, head: Head) -> Arrays:
    """Does in NumPy what the head does. It keeps every anchor, as near ties turn the picks."""
    source, extras = head.source, head.source.extras
    table, *rest = (outputs[name].astype(np.float32) for name in source.outputs)
    table = table.transpose(0, 2, 1) if source.is_turned else table
    if head.pads:
        table = np.pad(table, [(0, 0), (0, MAX_CANDIDATES), (0, 0)])
    expected = {BOXES: _expected_corners((rest[0] if rest else table)[..., :4], source)}
    if source.classes is None:
        expected |= {SCORES: table[..., 4], CLASSES: table[..., 5].astype(np.int32)}
    else:
        expected[CLASS_SCORES] = by_class = _expected_class_scores(table, source)
        expected |= {SCORES: by_class.max(-1), CLASSES: by_class.argmax(-1).astype(np.int32)}
        expected |= {ALL_SCORES: by_class} if head.keeps_classes else {}
    if extras.columns:
        expected |= expected_extras(table[..., source.first_extra :], extras)
    if extras.prototypes:
        expected[PROTOTYPES] = outputs[extras.prototypes].astype(np.float32)
    if head.selects:
        expected[ANCHOR_SCORES] = expected[SCORES]
        expected[ANCHORS] = np.argsort(-expected[SCORES])[:, :MAX_CANDIDATES].astype(np.int32)
    return expected


def _add_candidates(
    edit: HeadEditor, uploaded: list[ir.Value], head: Head
) -> tuple[ir.Value, dict[str, ir.Value]]:
    """Returns a table of corners, score, class and extras, and any output that it cannot hold."""
    source = head.source
    table, *rest = (edit.op("Cast", one, to=_FLOAT) for one in uploaded)
    table = edit.op("Transpose", table, perm=(0, 2, 1)) if source.is_turned else table
    start, end = source.first_extra, source.first_extra + source.extras.columns
    if source.gives_corners:
        return table, {}
    if source.classes is None:
        parts = [*_corners(edit, table, source), edit.columns(table, 4, end)]
        return edit.op("Concat", *parts, axis=2), {}
    by_class = _class_scores(edit, table, source)
    classes = edit.op("Cast", edit.op("ArgMax", by_class, axis=2), to=_FLOAT)
    parts = [
        *_corners(edit, rest[0] if rest else table, source),
        edit.along("ReduceMax", by_class, [2]),
        classes,
    ]
    parts += [edit.columns(table, start, end)] if source.extras.columns else []
    return edit.op("Concat", *parts, axis=2), {ALL_SCORES: by_class} if head.keeps_classes else {}


def _class_scores(edit: HeadEditor, table: ir.Value, source: BoxSource) -> ir.Value:
    match source.layout:
        case "yolo" | "rtdetr":
            return edit.columns(table, 4, source.first_extra)
        case "yolov5" | "yolox":
            by_class = edit.columns(table, 5, source.first_extra)
            return edit.op("Mul", by_class, edit.columns(table, 4, 5))
        case "detr":
            return edit.columns(edit.op("Softmax", table, axis=2), 0, source.classes or 0)
        case _:
            return edit.op("Sigmoid", table)


def _expected_class_scores(table: Array, source: BoxSource) -> Array:
    match source.layout:
        case "yolo" | "rtdetr":
            by_class = table[..., 4:]
        case "yolov5" | "yolox":
            by_class = table[..., 5:] * table[..., 4:5]
        case "detr":
            by_class = np.exp(table - np.logaddexp.reduce(table, -1, keepdims=True))
        case _:
            by_class = np.exp(-np.logaddexp(0, -table))
    return by_class[..., : source.classes]


def _corners(edit: HeadEditor, table: ir.Value, source: BoxSource) -> tuple[ir.Value, ir.Value]:
    centre, size = edit.columns(table, 0, 2), edit.columns(table, 2, 4)
    if source.grid:
        cells, strides = (edit.const(one[None]) for one in cells_of(source.grid))
        centre = edit.op("Mul", edit.op("Add", centre, cells), strides)
        size = edit.op("Mul", edit.op("Exp", size), strides)
    half = edit.op("Mul", size, edit.const(0.5, Type.FLOAT))
    return edit.op("Sub", centre, half), edit.op("Add", centre, half)


def _expected_corners(boxes: Array, source: BoxSource) -> Array:
    if source.gives_corners:
        return boxes
    centre, size = np.split(boxes, 2, -1)
    if source.grid:
        cells, strides = cells_of(source.grid)
        centre, size = (centre + cells) * strides, np.exp(size) * strides
    return np.concatenate([centre - size / 2, centre + size / 2], -1)
