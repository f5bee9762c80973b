"""task=detect in a build. Every check runs on the upload's own outputs; only the engine and its
reference cases have the candidate boxes."""

from collections.abc import Sequence
from dataclasses import replace

from enginesmith.builder.steps.context import BuildContext, Subject
from enginesmith.core.findings import Finding
from enginesmith.core.labels import read_labels
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays, TensorSpec
from enginesmith.doctor.diagnosis.boundary import output_types
from enginesmith.doctor.graph.outline import Outline, edited_copy
from enginesmith.doctor.refusal import listed, refusal
from enginesmith.tasks.detection.build.class_names import NAME_KEYS, parse_names
from enginesmith.tasks.detection.build.head import (
    OLDEST_OPSET,
    PREFIX,
    Head,
    expected_outputs,
)
from enginesmith.tasks.detection.build.layouts import SHAPES, BoxSource, find_boxes
from enginesmith.tasks.detection.build.pixel_mask import MASK, fill_mask
from enginesmith.tasks.detection.spec import (
    ANCHOR_SCORES,
    ANCHORS,
    BOXES,
    CLASS_SCORES,
    CLASSES,
    MAX_CANDIDATES,
    SCORES,
    Detector,
)
from enginesmith.verification.comparison import Comparer, Rule

_DROP_TASK = "Or drop task, and read the model's own outputs."


def without_pixel_mask(build: BuildContext, outline: Outline) -> Outline:
    ranks = {
        value.name: len(outline.shape(value.name) or ()) for value in outline.model.graph.input
    }
    if build.job.options.task != "detect" or (ranks.get(MASK), ranks.get("pixel_values")) != (3, 4):
        return outline
    build.reporter.log(f"The engine fills input '{MASK}' with ones, so requests leave it out")
    work_dir = build.job.work_dir
    return Outline(edited_copy(outline.path, work_dir, lambda m: fill_mask(m, "pixel_values")))


def settle_detector(build: BuildContext, subject: Subject) -> None:
    """Runs before anything compiles, so that a wrong layout or labels file costs seconds."""
    base, space = build.recipe.base, subject.prober.space
    _require_room_for_head(build, subject)
    assert base is not None
    outputs = subject.prober.case(base).outputs
    outputs = {name: outputs[name] for name in output_types(subject.outline)}
    metadata = {entry.key: entry.value for entry in build.upload.model.metadata_props}
    labels, origin = _labels(build, metadata)
    source = find_boxes(outputs, build.job.options.boxes, len(labels), metadata)
    source = _with_labels(source, len(labels), origin, metadata.get("task"))
    build.detector = detector = Detector(source.layout, labels)
    sides = space.of_role("spatial")
    sizes = {tuple(p.spans[s][end] for s in sides) for p in build.recipe.profiles for end in (0, 2)}
    is_free = sizes != {tuple(base[place] for place in sides)}
    build.head = head = Head(source, pads=detector.repeats_objects and is_free)

    message = f"Boxes are read from {listed(source.outputs)} as {source.layout}"
    message += f": {SHAPES[source.layout]}."
    message += f" The engine keeps the best {MAX_CANDIDATES} for each picture." * head.selects
    message += f" Its classes are named by {origin}." if labels else " Its classes have no names."
    fix = None if labels else "Name them with -F labels=@labels.txt, one on each line."
    build.note(Finding("info", "detector", message, fix))


def with_candidates(
    build: BuildContext, signature: Signature, reported: Sequence[TensorSpec]
) -> Signature:
    if build.head is None:
        return signature
    outputs = build.head.specs(reported)
    return replace(signature, outputs=outputs, padding=None, detector=build.detector)


def engine_outputs(build: BuildContext, outputs: Arrays) -> Arrays:
    """What to expect of the engine, where the upload gave `outputs`."""
    return expected_outputs(outputs, build.head) if build.head else outputs


def engine_comparer(
    build: BuildContext, subject: Subject, tolerance: float, expected: Sequence[Arrays]
) -> Comparer:
    comparer = Comparer(engine_rules(build, subject), tolerance, expected)
    if build.head:  # Where nothing is found, the scores say nothing of their range.
        comparer.scales |= {CLASS_SCORES: 1.0, ANCHOR_SCORES: 1.0}
    return comparer


def engine_rules(build: BuildContext, subject: Subject) -> dict[str, Rule]:
    if (head := build.head) is None:
        return subject.rules
    kinds = {subject.rules[name].kind for name in head.source.outputs}
    for kind in ("random", "detections", "jumpy"):
        if kind in kinds:
            rule = Rule("jumpy" if head.selects and kind == "detections" else kind)
            unjudged = {ANCHORS: Rule("random")} if head.selects else {}
            return dict.fromkeys(head.outputs, rule) | unjudged
    rules = {BOXES: Rule("close"), SCORES: Rule("sigmoid"), CLASSES: Rule("jumpy")}
    if head.source.classes is not None:
        rules[CLASSES] = Rule("indices", CLASS_SCORES, 2)
    return rules | ({ANCHORS: Rule("indices", ANCHOR_SCORES, 1)} if head.selects else {})


def _require_room_for_head(build: BuildContext, subject: Subject) -> None:
    outline, images = subject.outline, build.recipe.images
    ours = (BOXES, SCORES, CLASSES, ANCHORS)
    if build.recipe.base is None or not subject.prober.works(build.recipe.base):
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


def _labels(build: BuildContext, metadata: dict[str, str]) -> tuple[list[str], str]:
    """And where they come from."""
    if build.job.labels:
        return read_labels(build.job.labels), "the labels file"
    for key in (key for key in NAME_KEYS if key in metadata):
        if names := parse_names(metadata[key]):
            return names, f"the model's metadata '{key}'"
        message = f"The model's metadata '{key}' is no list of names, or map from 0, 1, 2 to names."
        build.note(Finding("warning", "names_unreadable", message, "Upload a labels file."))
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
