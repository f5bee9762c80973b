"""Builds a detector. Its engine gives candidate boxes in place of the upload's outputs."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise
from enginesmith.core.labels import read_labels
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays, TensorSpec
from enginesmith.doctor.diagnosis.boundary import output_types
from enginesmith.doctor.graph.outline import Outline, edited_copy
from enginesmith.doctor.profiles.space import Space
from enginesmith.doctor.refusal import listed, refusal
from enginesmith.doctor.subject import Subject
from enginesmith.tasks.building import TaskJob
from enginesmith.tasks.detection.build.class_names import NAME_KEYS, parse_names
from enginesmith.tasks.detection.build.head import (
    KNOWN_SCALES,
    OLDEST_OPSET,
    PREFIX,
    Head,
    add_head,
    expected_outputs,
)
from enginesmith.tasks.detection.build.layouts import SHAPES, BoxSource, find_boxes
from enginesmith.tasks.detection.build.pixel_mask import MASK, fill_mask
from enginesmith.tasks.detection.spec import (
    BOXES,
    CLASSES,
    FAMILY,
    MAX_CANDIDATES,
    SCORES,
    Detector,
)
from enginesmith.tasks.pictures.build.steps import PictureBuild
from enginesmith.tasks.pictures.options import ONLY_IMAGE, ImageOptions
from enginesmith.verification.comparison import Rule
from enginesmith.verification.detections import ANCHORS

_DROP_TASK = "Or drop task, and read the model's own outputs."


class DetectorBuild(PictureBuild):
    reads_labels = True
    # `settle` sets both.
    _detector: Detector
    _head: Head

    @staticmethod
    def claims(job: TaskJob) -> bool:
        return job.options.task == "detect"

    def adapt_upload(self, outline: Outline, defaults: Arrays) -> Outline:
        """Fills in the mask of real pixels that Hugging Face's detectors take."""
        ranks = {
            value.name: len(outline.shape(value.name) or ()) for value in outline.model.graph.input
        }
        if (ranks.get(MASK), ranks.get("pixel_values")) != (3, 4):
            return outline
        self.job.log(f"The engine fills input '{MASK}' with ones, so requests leave it out")
        work_dir = self.job.work_dir
        return Outline(edited_copy(outline.path, work_dir, lambda m: fill_mask(m, "pixel_values")))

    def stated_images(self, outline: Outline) -> dict[str, ImageOptions]:
        """Gives a detector with no settings those that are usual for its kind."""
        if stated := super().stated_images(outline):
            return stated
        names = {value.name for value in outline.model.graph.output}
        has_boxes = any((outline.shape(name) or ())[2:] == (4,) or "box" in name for name in names)
        layout = self.job.options.boxes or ("detr" if has_boxes and len(names) > 1 else "yolo")
        return {ONLY_IMAGE: ImageOptions("detr" if layout.startswith("detr") else "yolo")}

    def settle(self, subject: Subject) -> None:
        super().settle(subject)
        base, space = self.job.recipe.base, subject.prober.space
        self._require_room_for_head(subject)
        assert base is not None
        outputs = subject.prober.case(base).outputs
        outputs = {name: outputs[name] for name in output_types(subject.outline)}
        metadata = {entry.key: entry.value for entry in self.job.upload.model.metadata_props}
        labels, origin = self._labels(metadata)
        source = find_boxes(outputs, self.job.options.boxes, len(labels), metadata)
        source = _with_labels(source, len(labels), origin, metadata.get("task"))
        self._detector = detector = Detector(source.layout, labels)
        sides = space.of_role("spatial")
        sizes = {
            tuple(p.spans[s][end] for s in sides)
            for p in self.job.recipe.profiles
            for end in (0, 2)
        }
        is_free = sizes != {tuple(base[place] for place in sides)}
        self._head = head = Head(source, pads=detector.repeats_objects and is_free)

        message = f"Boxes are read from {listed(source.outputs)} as {source.layout}"
        message += f": {SHAPES[source.layout]}."
        message += f" The engine keeps the best {MAX_CANDIDATES} for each picture." * head.selects
        message += (
            f" Its classes are named by {origin}." if labels else " Its classes have no names."
        )
        fix = advise("Name them with {}, one on each line.", labels="@labels.txt")
        self.job.note(Finding("info", "detector", message, None if labels else fix))

    def edit_for_engine(self, model: ir.Model) -> None:
        super().edit_for_engine(model)
        add_head(model, self._head)

    def engine_outputs(self, outputs: Arrays) -> Arrays:
        return expected_outputs(outputs, self._head)

    def engine_rules(self, rules: dict[str, Rule]) -> dict[str, Rule]:
        return self._head.rules(rules)

    def known_scales(self) -> dict[str, float]:
        return KNOWN_SCALES

    def own_outputs(self, reported: Sequence[TensorSpec]) -> list[TensorSpec]:
        return self._head.specs(reported)

    def describe(self, signature: Signature, space: Space) -> Signature:
        return FAMILY.mark(super().describe(signature, space), self._detector)

    def _require_room_for_head(self, subject: Subject) -> None:
        outline, images = subject.outline, self.job.recipe.images
        ours = (BOXES, SCORES, CLASSES, ANCHORS)
        if self.job.recipe.base is None or not subject.prober.works(self.job.recipe.base):
            reason = subject.no_reference or "it ran on none of the inputs tried"
            problem = f"to run the model on ONNX Runtime, which fails: {reason}"
            fix = "Export it without NMS or plugins."
        elif len(images) != 1:
            problem, fix = f"one image input, not {listed(images)}", "Name only one in image."
        elif (outline.opset() or 0) < OLDEST_OPSET:
            problem = f"opset {OLDEST_OPSET} or later, and the model has {outline.opset()}"
            fix = "Export it again with a later one."
        elif taken := [n for n in outline.producers if n in ours or n.startswith(PREFIX)]:
            problem = f"the names {listed(taken)}, which the graph has taken"
            fix = "Upload the model as it was exported, or rename those."
        else:
            return
        raise refusal("boxes_unknown", f"task=detect needs {problem}.", f"{fix} {_DROP_TASK}")

    def _labels(self, metadata: dict[str, str]) -> tuple[list[str], str]:
        """Returns the names of the classes, and where they come from."""
        if self.job.labels:
            return read_labels(self.job.labels), "the labels file"
        for key in (key for key in NAME_KEYS if key in metadata):
            if names := parse_names(metadata[key]):
                return names, f"the model's metadata '{key}'"
            message = (
                f"The model's metadata '{key}' is no list of names, or map from 0, 1, 2 to names."
            )
            self.job.note(Finding("warning", "names_unreadable", message, "Upload a labels file."))
        return [], ""


def _with_labels(source: BoxSource, count: int, origin: str, task: str | None) -> BoxSource:
    if not count or source.classes in (None, count):
        return source
    assert source.classes is not None
    if source.layout == "detr" and count == source.classes + 1:
        return source  # The last names "no object".
    if task in ("segment", "pose") and count < source.classes:
        return replace(source, classes=count)  # Masks' weights or key points follow the classes.
    raise refusal(
        "labels_mismatch",
        f"There are {count} labels in {origin}, but read as {source.layout}, output "
        f"'{source.outputs[0]}' has {source.classes} classes.",
        "Upload labels with one on each line, blank for an index that is unused. Or state "
        f"another layout as boxes: {', '.join(SHAPES)}.",
    )


BUILD = DetectorBuild
