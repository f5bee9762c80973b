"""Ends a detector's graph with nodes that reduce its outputs to a few candidate boxes.

Every shape is fixed, as TensorRT-RTX builds neither NonZero nor NonMaxSuppression.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Arrays, TensorSpec
from enginesmith.doctor.graph.editing import Editor, Type
from enginesmith.tasks.detection.build.layouts import BoxSource
from enginesmith.tasks.detection.spec import (
    BOXES,
    CLASS_SCORES,
    CLASSES,
    MAX_CANDIDATES,
    SCORES,
)
from enginesmith.verification.comparison import Rule
from enginesmith.verification.detections import ANCHOR_SCORES, ANCHORS

# GatherElements came with it.
OLDEST_OPSET = 11
PREFIX = "detection_head/"
# Where nothing is found, the scores say nothing of their range.
KNOWN_SCALES = {CLASS_SCORES: 1.0, ANCHOR_SCORES: 1.0}
_FLOAT = int(Type.FLOAT)


@dataclass(frozen=True)
class Head:
    source: BoxSource
    # The anchors grow with the picture, so empty ones are added, lest there be too few.
    pads: bool = False

    @property
    def selects(self) -> bool:
        return self.pads or (self.source.classes is not None and self.source.rows > MAX_CANDIDATES)

    @property
    def outputs(self) -> dict[str, str]:
        """The type of each output, by its name."""
        always = {BOXES: "FP32", SCORES: "FP32", CLASSES: "INT32"}
        return always | ({ANCHORS: "INT32"} if self.selects else {})

    def rules(self, rules: dict[str, Rule]) -> dict[str, Rule]:
        """Returns how each of its outputs may differ, given the rules for the upload's."""
        kinds = {rules[name].kind for name in self.source.outputs}
        for kind in ("random", "detections", "jumpy"):
            if kind in kinds:
                rule = Rule("jumpy" if self.selects and kind == "detections" else kind)
                unjudged = {ANCHORS: Rule("random")} if self.selects else {}
                return dict.fromkeys(self.outputs, rule) | unjudged
        rules = {BOXES: Rule("close"), SCORES: Rule("sigmoid"), CLASSES: Rule("jumpy")}
        if self.source.classes is not None:
            rules[CLASSES] = Rule("indices", CLASS_SCORES, 2)
        return rules | ({ANCHORS: Rule("indices", ANCHOR_SCORES, 1)} if self.selects else {})

    def specs(self, reported: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Describes its outputs. Only a model's own NMS varies the rows, whatever is declared."""
        batch, rows = next(spec.shape for spec in reported if spec.name == SCORES)
        if self.source.classes is not None:
            rows = MAX_CANDIDATES if self.selects else self.source.rows
        return [
            TensorSpec(name, datatype, (batch, rows, 4) if name == BOXES else (batch, rows))
            for name, datatype in self.outputs.items()
        ]


def add_head(model: ir.Model, head: Head) -> None:
    """Replaces the graph's outputs by the head's. Each table here is [N, rows, columns]."""
    edit, source, graph = _HeadEditor(model), head.source, model.graph
    uploaded = {value.name: value for value in graph.outputs}
    table, *rest = (edit.op("Cast", uploaded[name], to=_FLOAT) for name in source.outputs)
    table = edit.op("Transpose", table, perm=(0, 2, 1)) if source.is_turned else table
    if source.classes is not None:
        by_class = _class_scores(edit, table, source)
        classes = edit.op("Cast", edit.op("ArgMax", by_class, axis=2), to=_FLOAT)
        corners = _corners(edit, rest[0] if rest else table)
        table = edit.op("Concat", *corners, edit.along("ReduceMax", by_class, [2]), classes, axis=2)
    results = {}
    if head.pads:
        table = edit.op("Pad", table, edit.ints(0, 0, 0, 0, MAX_CANDIDATES, 0))
    if head.selects:
        operands = [_column(edit, table, 4), edit.ints(MAX_CANDIDATES)]
        best, results[ANCHORS] = edit.many("TopK", operands, 2, axis=1)
        results[ANCHORS].name = f"{best.name}_indices"
        places = edit.op("Expand", edit.reshape(results[ANCHORS], 0, 0, 1), edit.ints(1, 1, 6))
        table = edit.op("GatherElements", table, places, axis=1)
    results[BOXES] = edit.slice(table, 2, 0, 4)
    results |= {SCORES: _column(edit, table, 4), CLASSES: _column(edit, table, 5)}

    graph.outputs.clear()
    for value in uploaded.values():
        value.shape = value.shape if value.producer() is None else None  # It may be stale.
    for name, datatype in head.outputs.items():
        dtype = Type.FLOAT if datatype == "FP32" else Type.INT32
        (value,) = edit.insert(ir.node("Cast", [results[name]], {"to": int(dtype)}), name).outputs
        shape = ir.Shape([None, None, 4] if name == BOXES else [None, None])
        value.name, value.dtype, value.shape = name, dtype, shape
        graph.outputs.append(value)


@np.errstate(invalid="ignore", over="ignore")  # A model may give infinite boxes.
def expected_outputs(outputs: Arrays, head: Head) -> Arrays:
    """Does the head's work in numpy. It keeps every anchor, as near ties turn an engine's pick."""
    source = head.source
    table, *rest = (outputs[name].astype(np.float32) for name in source.outputs)
    table = table.transpose(0, 2, 1) if source.is_turned else table
    if source.classes is None:
        classes = table[..., 5].astype(np.int32)
        return {BOXES: table[..., :4], SCORES: table[..., 4], CLASSES: classes}
    if head.pads:
        table = np.pad(table, [(0, 0), (0, MAX_CANDIDATES), (0, 0)])
    match source.layout:
        case "yolo":
            by_class = table[..., 4:]
        case "yolov5":
            by_class = table[..., 5:] * table[..., 4:5]
        case "detr":
            by_class = np.exp(table - np.logaddexp.reduce(table, -1, keepdims=True))
        case _:
            by_class = np.exp(-np.logaddexp(0, -table))
    by_class = by_class[..., : source.classes]
    centre, size = np.split((rest[0] if rest else table)[..., :4], 2, -1)
    expected = {
        BOXES: np.concatenate([centre - size / 2, centre + size / 2], -1),
        SCORES: by_class.max(-1),
        CLASSES: by_class.argmax(-1).astype(np.int32),
        CLASS_SCORES: by_class,
    }
    if head.selects:
        expected[ANCHOR_SCORES] = expected[SCORES]
        expected[ANCHORS] = np.argsort(-expected[SCORES])[:, :MAX_CANDIDATES].astype(np.int32)
    return expected


def _class_scores(edit: Editor, table: ir.Value, source: BoxSource) -> ir.Value:
    count = source.classes or 0
    match source.layout:
        case "yolo":
            return edit.slice(table, 2, 4, 4 + count)
        case "yolov5":
            return edit.op("Mul", edit.slice(table, 2, 5, 5 + count), edit.slice(table, 2, 4, 5))
        case "detr":
            return edit.slice(edit.op("Softmax", table, axis=2), 2, 0, count)
        case _:
            return edit.op("Sigmoid", table)


def _corners(edit: Editor, table: ir.Value) -> tuple[ir.Value, ir.Value]:
    centre = edit.slice(table, 2, 0, 2)
    half = edit.op("Mul", edit.slice(table, 2, 2, 4), edit.const(0.5, Type.FLOAT))
    return edit.op("Sub", centre, half), edit.op("Add", centre, half)


def _column(edit: Editor, table: ir.Value, index: int) -> ir.Value:
    return edit.op("Gather", table, edit.const(index, Type.INT64), axis=2)


class _HeadEditor(Editor):
    """Numbers its nodes and constants. A stored engine is refitted by those names."""

    _count = 0

    def insert(self, node: ir.Node, name: str | None = None) -> ir.Node:
        self._count += 1
        return super().insert(node, name or f"{PREFIX}{self._count}_{node.op_type}")

    def const(self, data: Any, dtype: Type | None = None, name: str | None = None) -> ir.Value:
        tensor = ir.tensor(np.array(data, dtype.numpy() if dtype else None))
        return self.insert(ir.node("Constant", [], {"value": tensor}), name).outputs[0]
