"""Ends a detector's graph with nodes that reduce its outputs to a few candidate boxes.

Every shape is fixed, as TensorRT-RTX builds neither NonZero nor NonMaxSuppression.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from enginesmith.core.tensors import Array, Arrays, TensorSpec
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
        """Their types, by name."""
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
        """Exports often leave the number of rows open, though only a model's own NMS varies it."""
        batch, rows = next(spec.shape for spec in reported if spec.name == SCORES)
        if self.source.classes is not None:
            rows = MAX_CANDIDATES if self.selects else self.source.rows
        return [
            TensorSpec(name, datatype, (batch, rows, 4) if name == BOXES else (batch, rows))
            for name, datatype in self.outputs.items()
        ]


def add_head(model: ModelProto, head: Head) -> None:
    nodes, source = _Nodes(model), head.source
    table, *rest = (nodes.add("Cast", name, to=TensorProto.FLOAT) for name in source.outputs)
    table = nodes.add("Transpose", table, perm=(0, 2, 1)) if source.is_turned else table
    if source.classes is not None:
        by_class = _class_scores(nodes, table, source)
        classes = nodes.add("Cast", nodes.add("ArgMax", by_class, axis=2), to=TensorProto.FLOAT)
        corners = _corners(nodes, rest[0] if rest else table)
        table = nodes.add("Concat", *corners, nodes.largest(by_class), classes, axis=2)
    results = {}
    if head.pads:
        table = nodes.add("Pad", table, _integers(0, 0, 0, 0, MAX_CANDIDATES, 0))
    if head.selects:
        results[ANCHORS] = nodes.top(nodes.column(table, 4), MAX_CANDIDATES)
        places = nodes.add("Reshape", results[ANCHORS], _integers(0, 0, 1))
        places = nodes.add("Expand", places, _integers(1, 1, 6))
        table = nodes.add("GatherElements", table, places, axis=1)
    results[BOXES] = nodes.columns(table, 0, 4)
    results |= {SCORES: nodes.column(table, 4), CLASSES: nodes.column(table, 5)}

    del model.graph.output[:]
    for name, datatype in head.outputs.items():
        kind = TensorProto.FLOAT if datatype == "FP32" else TensorProto.INT32
        model.graph.node.append(helper.make_node("Cast", [results[name]], [name], name, to=kind))
        shape = [None, None, 4] if name == BOXES else [None, None]
        model.graph.output.append(helper.make_tensor_value_info(name, kind, shape))


@np.errstate(invalid="ignore", over="ignore")  # A model may give infinite boxes.
def expected_outputs(outputs: Arrays, head: Head) -> Arrays:
    """Worked out apart from the nodes. Every anchor is kept, as near ties turn an engine's pick."""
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


def _class_scores(nodes: "_Nodes", table: str, source: BoxSource) -> str:
    count = source.classes or 0
    match source.layout:
        case "yolo":
            return nodes.columns(table, 4, 4 + count)
        case "yolov5":
            return nodes.add("Mul", nodes.columns(table, 5, 5 + count), nodes.columns(table, 4, 5))
        case "detr":
            return nodes.columns(nodes.add("Softmax", table, axis=2), 0, count)
        case _:
            return nodes.add("Sigmoid", table)


def _corners(nodes: "_Nodes", table: str) -> tuple[str, str]:
    centre = nodes.columns(table, 0, 2)
    half = nodes.add("Mul", nodes.columns(table, 2, 4), np.array(0.5, np.float32))
    return nodes.add("Sub", centre, half), nodes.add("Add", centre, half)


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


class _Nodes:
    """Appends to a graph. Tables are [N, rows, columns]."""

    def __init__(self, model: ModelProto) -> None:
        self._graph = model.graph
        self._opset = max(o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
        self._count = 0

    def add(self, op: str, *operands: str | Array, **attributes: object) -> str:
        inputs = [one if isinstance(one, str) else self._constant(one) for one in operands]
        self._count += 1
        name = f"{PREFIX}{self._count}_{op}"
        node = helper.make_node(op, inputs, [f"{name}_output"], name)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self._graph.node.append(node)
        return node.output[0]

    def columns(self, table: str, start: int, end: int) -> str:
        return self.add("Slice", table, _integers(start), _integers(end), _integers(2))

    def column(self, table: str, index: int) -> str:
        return self.add("Gather", table, np.array(index, np.int64), axis=2)

    def largest(self, table: str) -> str:
        if self._opset < 18:
            return self.add("ReduceMax", table, axes=[2])
        return self.add("ReduceMax", table, _integers(2))

    def top(self, scores: str, count: int) -> str:
        indices = f"{self.add('TopK', scores, _integers(count), axis=1)}_indices"
        self._graph.node[-1].output.append(indices)
        return indices

    def _constant(self, array: Array) -> str:
        return self.add("Constant", value=numpy_helper.from_array(array))
