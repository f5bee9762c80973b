"""Gathers what a detector's metadata and graph say of its kind, before it has run."""

import re

from enginesmith.core.tensors import FREE, Shape
from enginesmith.doctor.diagnosis.metadata import read_literal
from enginesmith.doctor.graph.outline import Outline, shape_of
from enginesmith.tasks.detection.build.grid import grid_of
from enginesmith.tasks.detection.options import BoxLayout
from enginesmith.tasks.pictures.options import MAX_SIDE

# These nodes only move the values of their first input, or of all for Concat.
_MOVING = ("Identity", "Cast", "Transpose", "Reshape", "Flatten", "Concat")
_RT_DETR = re.compile(r"rt-?detr", re.IGNORECASE)
# The layers of RT-DETR's encoder, which D-FINE shares.
_HYBRID_ENCODER = re.compile(r"encoder[./](fpn_blocks|lateral_convs)")


class Clues:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._ops = {node.op for node in outline.nodes}
        self._outputs = [value.name for value in outline.model.graph.output]
        self.metadata = {entry.key: entry.value for entry in outline.model.metadata_props}
        # Ultralytics' word for it, such as detect, segment, pose, obb or classify.
        self.task = self.metadata.get("task", "").strip().lower()

    def numbers(self, key: str) -> tuple[int, int] | None:
        """Reads a pair of sizes from the metadata."""
        match read_literal(self.metadata.get(key, "")):
            case [int(first), int(second)] if min(first, second) > 0:
                return first, second
        return None

    @property
    def exported_size(self) -> tuple[int, int] | None:
        """The size that the metadata states, where the graph leaves both sides free."""
        shapes, _ = self._declared_shapes
        size = self.numbers("imgsz")
        is_free = any(shape[2:] == (FREE, FREE) for shape in shapes)
        return size if is_free and size and max(size) <= MAX_SIDE else None

    @property
    def states_final_rows(self) -> bool:
        """Tells whether the metadata says that the model picks its boxes and classes itself."""
        arguments = read_literal(self.metadata.get("args", ""))
        has_nms = isinstance(arguments, dict) and arguments.get("nms") is True
        return has_nms or self.metadata.get("end2end", "").lower() == "true"

    @property
    def selects_rows(self) -> bool:
        return not self._ops.isdisjoint(("TopK", "NonMaxSuppression"))

    @property
    def rotates(self) -> bool:
        """Tells whether it takes the sine and cosine of what a sigmoid gave, as for an angle."""
        outline = self._outline
        sigmoids = (node.proto.output[0] for node in outline.nodes if node.op == "Sigmoid")
        reached = outline.downstream(sigmoids) if {"Sin", "Cos"} <= self._ops else set()
        return any(node.op == "Cos" and node.input(0) in reached for node in outline.nodes)

    @property
    def has_deformable_attention(self) -> bool:
        """Tells whether it samples its features. Every DETR that does so scores with a sigmoid."""
        return "GridSample" in self._ops

    @property
    def is_rf_detr(self) -> bool:
        return {"dets", "labels"} <= set(self._outputs)

    @property
    def has_hybrid_encoder(self) -> bool:
        names = (*self._outline.constants, *self._outline.producers)
        return any(map(_HYBRID_ENCODER.search, names))

    @property
    def gives_raw_boxes(self) -> bool:
        """Tells whether its one output joins a convolution's own values to scores, as YOLOX's."""
        return len(self._outputs) == 1 and self._last_operations() == {"Conv", "Sigmoid"}

    @property
    def is_yolox(self) -> bool:
        """Tells whether it gives raw boxes, or decodes one for each cell with an exponent.

        Darknet's models have the exponent too, but three boxes for each cell.
        """
        outline = self._outline
        has_exponent = any(
            user.op == "Mul"
            for node in outline.nodes
            if node.op == "Exp"
            for user in outline.consumers.get(node.proto.output[0], ())
        )
        match self._declared_shapes:
            case [(_, _, height, width)], [(_, rows, _)] if has_exponent and not self.task:
                return bool(grid_of(rows, height, width))
        return self.gives_raw_boxes and not self.task

    def likely_layout(self) -> BoxLayout:
        """Foresees the layout as far as the pictures' settings depend on it."""
        shapes = {name: self._outline.shape(name) or () for name in self._outputs}
        has_boxes = any(shape[2:] == (4,) or "box" in name for name, shape in shapes.items())
        if self.is_rf_detr or (has_boxes and len(shapes) > 1):
            return "detr"
        # A description may end in the path of the training data, which tells nothing.
        described = self.metadata.get("description", "").partition(" trained on ")[0]
        head = self.metadata.get("head")
        # Some YOLOs sample their features too, to enlarge them.
        has_anchors = any(len(shape) == 3 and shape[2] > shape[1] > 0 for shape in shapes.values())
        may_attend = self.has_deformable_attention and not has_anchors and not head
        if may_attend or _RT_DETR.search(head or described):
            return "rtdetr"
        return "yolox" if self.is_yolox else "yolo"

    @property
    def _declared_shapes(self) -> tuple[list[Shape], list[Shape]]:
        """The shapes of the inputs that are no weights, and of the outputs."""
        graph, weights = self._outline.model.graph, self._outline.constants
        inputs = [shape_of(one.type) or () for one in graph.input if one.name not in weights]
        return inputs, [shape_of(one.type) or () for one in graph.output]

    def _last_operations(self) -> set[str]:
        """Returns the operations that work out the values of the first output."""
        pending, seen, ends = self._outputs[:1], set(), set()
        while pending:
            seen.add(name := pending.pop())
            if (node := self._outline.producers.get(name)) is None:
                continue
            if node.op in _MOVING:
                pending += set(node.proto.input[: None if node.op == "Concat" else 1]) - seen
            else:
                ends.add(node.op)
        return ends
