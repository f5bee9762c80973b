"""Builds a detector. Its engine gives candidate boxes in place of the upload's outputs."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property

import numpy as np
import onnx_ir as ir

from enginesmith.backends.interface import RunError
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, advise, joined, offer
from enginesmith.core.labels import read_labels
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays, TensorSpec
from enginesmith.doctor.diagnosis.boundary import output_types
from enginesmith.doctor.graph.outline import Outline, edited_copy
from enginesmith.doctor.profiles.signals import pictures
from enginesmith.doctor.profiles.space import Space
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.doctor.refusal import listed, refusal
from enginesmith.doctor.subject import Subject
from enginesmith.tasks.building import TaskJob
from enginesmith.tasks.detection.build.class_names import NAME_KEYS, parse_names
from enginesmith.tasks.detection.build.clues import Clues
from enginesmith.tasks.detection.build.head import (
    KNOWN_SCALES,
    OLDEST_OPSET,
    Head,
    add_head,
    expected_outputs,
)
from enginesmith.tasks.detection.build.layouts import DROP_TASK, find_boxes, read_as
from enginesmith.tasks.detection.build.misreadings import misreadings
from enginesmith.tasks.detection.build.nodes import PREFIX
from enginesmith.tasks.detection.build.observed_run import ObservedRun
from enginesmith.tasks.detection.build.pixel_mask import MASK, fill_mask
from enginesmith.tasks.detection.build.presets import usual_pictures
from enginesmith.tasks.detection.build.source import DETRS, LIBRARIES, SHAPES, BoxSource
from enginesmith.tasks.detection.spec import (
    BOXES,
    CLASSES,
    EXTRAS,
    FAMILY,
    MAX_CANDIDATES,
    SCORES,
    Detector,
)
from enginesmith.tasks.pictures.build.settings import AXES
from enginesmith.tasks.pictures.build.steps import PictureBuild
from enginesmith.tasks.pictures.options import ONLY_IMAGE, ImageOptions
from enginesmith.tasks.pictures.pixels import from_pixels
from enginesmith.verification.comparison import Rule
from enginesmith.verification.detections import ANCHORS, PROTOTYPES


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
        """Gives a detector with no settings those of its own library."""
        if stated := super().stated_images(outline):
            return stated
        if self.job.earlier and not self.job.earlier.reading_revision:
            is_detr = FAMILY.stored(self.job.earlier).layout in DETRS
            return {ONLY_IMAGE: ImageOptions("detr" if is_detr else "yolo")}
        return {ONLY_IMAGE: self._foreseen_pictures()}

    def settle(self, subject: Subject) -> None:
        super().settle(subject)
        base, space = self.job.recipe.base, subject.prober.space
        self._require_room_for_head(subject)
        assert base is not None
        case = subject.prober.case(base)
        observed = self._observed(case.inputs, case.outputs)
        labels, origin = self._labels()
        if earlier := self.job.earlier:
            has_extras = any(spec.name in EXTRAS for spec in earlier.outputs)
            layout = FAMILY.stored(earlier).layout
            source = read_as(layout, observed, self._clues, len(labels), has_extras)
        else:
            has_extras = True
            source = find_boxes(observed, self._clues, self.job.options.boxes, len(labels))
            self._require_foreseen(source)
        _require_label_count(source, len(labels), origin)
        sides = space.of_role("spatial")
        sizes = {
            tuple(p.spans[s][end] for s in sides)
            for p in self.job.recipe.profiles
            for end in (0, 2)
        }
        is_free = sizes != {tuple(base[place] for place in sides)}
        if is_free and source.grid:
            message = "YOLOX's grid is decoded for one size of picture, and this build has several."
            raise refusal("boxes_unknown", message, "State one size in image, and no other range.")
        keeps_classes = has_extras and source.layout == "detr_sigmoid"
        self._detector = Detector(source.layout, labels)
        self._head = Head(source, is_free, keeps_classes and source.rows <= MAX_CANDIDATES)
        self._note_reading(origin)

    def misreadings(self, stored: Signature) -> Iterator[tuple[str, Fix | str]]:
        """Runs the stored graph once, and reads its outputs as a new upload's would be read."""
        yield from super().misreadings(stored)
        if observed := self._observe_stored(stored):
            yield from misreadings(FAMILY.stored(stored), self.job.options, observed, self._clues)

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
        ours = (BOXES, SCORES, CLASSES, ANCHORS, PROTOTYPES, *EXTRAS)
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
        raise refusal("boxes_unknown", f"task=detect needs {problem}.", f"{fix} {DROP_TASK}")

    @cached_property
    def _clues(self) -> Clues:
        return Clues(self.job.upload)

    def _foreseen_pictures(self) -> ImageOptions:
        return usual_pictures(self.job.options.boxes or self._clues.likely_layout(), self._clues)

    def _require_foreseen(self, source: BoxSource) -> None:
        """Refuses a model that only its test run gave away, as that ran on other settings."""
        layout, options = source.layout, self.job.options
        if not options.image and usual_pictures(layout, self._clues) != self._foreseen_pictures():
            raise refusal(
                "boxes_unknown",
                f"In a test run, the model gave {layout}'s {SHAPES[layout]}. Neither its metadata "
                "nor its graph confirms that, and pictures must be prepared to suit.",
                joined(
                    offer(f"If it comes from {LIBRARIES[layout]}, use {{}}.", boxes=layout),
                    "Or state in image how it wants its pictures.",
                ),
            )

    def _observed(self, inputs: Arrays, outputs: Arrays) -> ObservedRun:
        ((name, image),) = self.images.items()
        height, width, _ = (inputs[name].shape[axis] for axis in AXES[image.layout])
        return ObservedRun(
            {one: outputs[one] for one in output_types(self.job.upload)}, height, width
        )

    def _observe_stored(self, stored: Signature) -> ObservedRun | None:
        """Runs the upload on made-up pictures. Returns None if it needs other inputs too."""
        ((name, image),) = stored.images.items()
        if any(spec.name != name and not spec.optional for spec in stored.inputs):
            return None
        (declared,) = (spec for spec in self.job.recipe.inputs if spec.name == name)
        shape = (max(declared.shape[0], 1), image.height, image.width, image.depth)
        pixels = pictures(shape, np.random.default_rng(0))
        inputs = {name: from_pixels(pixels, image).astype(declared.dtype)}
        graph = self.adapt_upload(self.job.upload, {}).path
        with closing(Reference()) as reference, suppress(RunError):
            return self._observed(inputs, reference.run(graph, inputs))
        return None

    def _note_reading(self, origin: str) -> None:
        head, source, labels = self._head, self._head.source, self._detector.labels
        message = f"Boxes are read from {listed(source.outputs)} as {source.layout}"
        message += f": {SHAPES[source.layout]}."
        message += f" Each has {extras}." if (extras := source.extras.describe()) else ""
        message += f" The engine keeps the best {MAX_CANDIDATES} for each picture." * head.selects
        message += (
            f" Its classes are named by {origin}." if labels else " Its classes have no names."
        )
        fix = advise("Name them with {}, one on each line.", labels="@labels.txt")
        self.job.note(Finding("info", "detector", message, None if labels else fix))

    def _labels(self) -> tuple[list[str], str]:
        """Returns the names of the classes, and where they come from."""
        if self.job.labels:
            return read_labels(self.job.labels), "the labels file"
        metadata = self._clues.metadata
        for key in (key for key in NAME_KEYS if key in metadata):
            if names := parse_names(metadata[key]):
                return names, f"the model's metadata '{key}'"
            message = (
                f"The model's metadata '{key}' is no list of names, or map from 0, 1, 2 to names."
            )
            self.job.note(Finding("warning", "names_unreadable", message, "Upload a labels file."))
        return [], ""


def _require_label_count(source: BoxSource, count: int, origin: str) -> None:
    # A DETR's last label may name "no object", and RF-DETR has a column that no label names.
    spare = {"detr": -1, "detr_sigmoid": 1}.get(source.layout, 0)
    if not count or source.classes in (None, count, count + spare):
        return
    raise refusal(
        "labels_mismatch",
        f"There are {count} labels in {origin}, but read as {source.layout}, output "
        f"'{source.outputs[0]}' has {source.classes} classes.",
        "Upload labels with one on each line, blank for an index that is unused. Or state "
        f"another layout as boxes: {', '.join(SHAPES)}.",
    )


BUILD = DetectorBuild
