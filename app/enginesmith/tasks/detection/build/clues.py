"""Gathers what a detector's metadata and graph say of its kind, before it has run."""

import re

from enginesmith.core.tensors import FREE
from enginesmith.doctor.diagnosis.metadata import read_literal
from enginesmith.doctor.graph.outline import Outline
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
        shapes = (self._outline.shape(one.name) or () for one in self._outline.model.graph.input)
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
    def is_yolox(self) -> bool:
        """Tells whether its rows join a convolution's raw values, or their exponent, to scores."""
        ends = self._last_operations()
        has_exponent = any(
            user.op == "Mul"
            for node in self._outline.nodes
            if node.op == "Exp"
            for user in self._outline.consumers.get(node.proto.output[0], ())
        )
        is_raw = ends == {"Conv", "Sigmoid"}
        return not self.task and len(self._outputs) == 1 and (is_raw or has_exponent)

    def likely_layout(self) -> BoxLayout:
        """Foresees the layout as far as the pictures' settings depend on it."""
        shapes = {name: self._outline.shape(name) or () for name in self._outputs}
        has_boxes = any(shape[2:] == (4,) or "box" in name for name, shape in shapes.items())
        if self.is_rf_detr or (has_boxes and len(shapes) > 1):
            return "detr"
        named = " ".join(self.metadata.get(key, "") for key in ("head", "description"))
        # A description may end in the path of the training data, which tells nothing.
        if _RT_DETR.search(named.partition(" trained on ")[0]) or self.has_deformable_attention:
            return "rtdetr"
        return "yolox" if self.is_yolox else "yolo"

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
