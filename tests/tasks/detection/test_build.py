"""A detector's layout, its head, and how an engine with that head is judged."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.refusal import Refusal
from enginesmith.tasks.detection.build.class_names import parse_names
from enginesmith.tasks.detection.build.clues import Clues
from enginesmith.tasks.detection.build.head import KNOWN_SCALES, Head, add_head, expected_outputs
from enginesmith.tasks.detection.build.layouts import find_boxes
from enginesmith.tasks.detection.build.observed_run import ObservedRun
from enginesmith.tasks.detection.serve.boxes import suppress_overlaps
from enginesmith.tasks.detection.spec import (
    ANGLES,
    BOXES,
    CLASSES,
    KEYPOINT_SCORES,
    KEYPOINTS,
    MASK_WEIGHTS,
    SCORES,
)
from enginesmith.verification.cases import Case
from enginesmith.verification.comparison import Comparer, Rule
from enginesmith.verification.detections import ANCHORS, PROTOTYPES
from tests.support.detectors import NAMES, yolo
from tests.support.models import graph, scale
from tests.support.pictures import colour_classifier, labels_file
from tests.support.service import refusal


def tables(*shapes, layout="yolo"):
    """Returns random outputs, with values such as a model of that layout gives."""
    generator = np.random.default_rng(0)
    arrays = [generator.random((2, *shape), np.float32) for shape in shapes]
    table = next((one for one in arrays if one.shape[2] != 4), arrays[0])
    table = table.transpose(0, 2, 1) if shapes[0] == (9, 6) or table.shape[2] > 1000 else table
    if layout.startswith("detr"):
        table -= 5
        table[..., -1] += 10 * (layout == "detr")
    elif layout not in ("yolox", "rtdetr"):
        table[..., :4] *= 64
    if layout == "yolo_nms" or (layout, table.shape[2]) == ("rtdetr", 6):
        table[..., 5] = generator.integers(0, 3, table.shape[:2])
    return {f"t{n}": array for n, array in enumerate(arrays)}


@pytest.fixture
def read(tmp_path):
    """Reads the layout of some outputs, of a graph that gives no clue but its metadata."""

    def read(outputs, stated=None, labels=0, **metadata):
        model = scale()
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, tmp_path / "model.onnx")
        clues = Clues(Outline(tmp_path / "model.onnx"))
        return find_boxes(ObservedRun(outputs, 64, 64), clues, stated, labels)

    return read


def run_head(outputs, head, opset):
    declared = [f"float{list(array.shape)} {name}" for name, array in outputs.items()]
    inputs = ", ".join(f"{one}_given" for one in declared)
    nodes = " ".join(f"{name} = Identity({name}_given)" for name in outputs)
    model = graph(f"g ({inputs}) => ({', '.join(declared)}) {{ {nodes} }}", opset)
    add_head(edited := ir.from_proto(model), head)
    session = onnxruntime.InferenceSession(ir.to_proto(edited).SerializeToString())
    results = session.run(None, {f"{name}_given": array for name, array in outputs.items()})
    return dict(zip(head.outputs, results, strict=True))


def flaw(outputs, head, actual):
    expected = expected_outputs(outputs, head)
    comparer = Comparer(head.rules(dict.fromkeys(outputs, Rule())), 1e-4, [expected])
    comparer.scales |= KNOWN_SCALES
    return comparer.first_flaw([Case({}, expected).against(actual)])


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("shapes", "stated", "labels", "layout", "classes"),
    [
        ([(9, 2100)], None, 0, "yolo", 5),
        ([(9, 6)], None, 5, "yolo", 5),
        ([(2100, 9)], "yolo", 0, "yolo", 5),
        ([(2100, 9)], None, 4, "yolov5", 4),
        ([(300, 6)], None, 80, "yolo_nms", None),
        ([(10, 4), (10, 7)], None, 6, "detr", 6),
        ([(10, 4), (10, 7)], None, 0, "detr", 6),
        ([(10, 7), (10, 4)], None, 6, "detr_sigmoid", 7),
        ([(84, 8)], None, 0, "yolox", 3),
        ([(300, 6)], None, 80, "rtdetr", None),
        ([(300, 7)], None, 3, "rtdetr", 3),
    ],
)
def test_each_layout_gives_its_candidates(shapes, stated, labels, layout, classes, opset, read):
    outputs = tables(*shapes, layout=layout)
    source = read(outputs, stated, labels)
    assert (source.layout, source.classes) == (layout, classes)
    for head in {Head(source), Head(source, True, layout == "detr_sigmoid")}:
        assert flaw(outputs, head, run_head(outputs, head, opset)) is None


@pytest.mark.parametrize(
    ("outputs", "stated", "labels", "words"),
    [
        (tables((2100, 85)), None, 0, "boxes=yolov5"),
        (tables((30, 80), (30, 4), layout="rtdetr"), None, 80, "boxes=detr_sigmoid"),
        (tables((30, 80), (30, 4), layout="rtdetr"), None, 0, "boxes=detr_sigmoid"),
        (tables((30, 80), (30, 4), layout="rtdetr"), None, 79, "would hold logits"),
        ({"boxes": np.full((1, 9, 4), 50.0), "s": np.ones((1, 9, 2))}, "detr", 0, "are larger"),
        (tables((9, 2100)), "detr", 0, "do not fit boxes=detr"),
        (tables((9, 2100)), "yolo_nms", 0, "do not fit boxes=yolo_nms"),
        (tables((4, 2100)), None, 0, "4 \\+ classes"),
        (tables((84, 8), layout="yolox"), "yolov5", 3, "Use boxes=yolox"),
        (tables((300, 6), layout="rtdetr"), "yolo_nms", 3, "Use boxes=rtdetr"),
        (tables((9, 2100), layout="rtdetr"), None, 5, "boxes in pixels"),
        (tables((300, 38), layout="yolo_nms"), None, 3, "do not fit boxes=yolo_nms"),
        ({"hidden": tables((197, 768))["t0"] * 9 - 4}, None, 0, "no detector"),
    ],
)
def test_a_layout_is_never_guessed(read, outputs, stated, labels, words):
    with pytest.raises(Refusal, match=words):
        read(outputs, stated, labels)


def test_a_classifier_is_told_by_its_metadata(read):
    with pytest.raises(Refusal, match="no detector: its metadata says that its task is classify"):
        read(tables((9, 2100)), task="classify")


@pytest.mark.parametrize(
    ("shapes", "layout", "metadata", "output"),
    [
        ([(12, 2100), (5, 16, 16)], "yolo", {}, MASK_WEIGHTS),
        ([(2100, 13), (5, 16, 16)], "yolov5", {}, PROTOTYPES),
        ([(300, 11), (5, 16, 16)], "yolo_nms", {"task": "segment"}, PROTOTYPES),
        ([(13, 2100)], "yolo", {"task": "pose", "kpt_shape": "[2, 3]"}, KEYPOINT_SCORES),
        ([(11, 2100)], "yolo", {"task": "pose", "kpt_shape": "[2, 2]"}, KEYPOINTS),
        ([(8, 2100)], "yolo", {"task": "obb"}, ANGLES),
        ([(300, 7)], "yolo_nms", {"task": "obb"}, ANGLES),
    ],
)
def test_masks_points_and_angles_are_verified_like_boxes(read, shapes, layout, metadata, output):
    outputs = tables(*shapes, layout=layout)
    head = Head(read(outputs, None, 3, **metadata))
    assert (head.source.layout, head.source.classes or 3) == (layout, 3)
    actual = run_head(outputs, head, 17)
    assert flaw(outputs, head, actual) is None
    actual[output].flat[-1] += 0.05
    assert output in flaw(outputs, head, actual)


@pytest.mark.parametrize("layout", ["yolo", "yolov5"])
def test_infinite_boxes_are_expected_as_the_head_gives_them(layout, read):
    outputs = tables((9, 1100))
    outputs["t0"][:, :4, 7] = np.inf
    head = Head(read(outputs, layout))
    assert flaw(outputs, head, run_head(outputs, head, 17)) is None


def test_ties_may_fall_either_way_but_a_wrong_candidate_is_caught(read):
    outputs = tables((9, 2100))
    head = Head(read(outputs))
    right = run_head(outputs, head, 17)
    for name, change in ((BOXES, 0.01), (SCORES, -0.01), (CLASSES, 1), (ANCHORS, 5000)):
        wrong = right | {name: right[name].copy()}
        wrong[name][1, 2000] += change
        assert flaw(outputs, head, wrong), name
    outputs["t0"][:, 4:] = 0.5
    tied = {name: array[:, ::-1] for name, array in run_head(outputs, head, 17).items()}
    assert flaw(outputs, head, tied) is None


@pytest.mark.parametrize("iou", [0.0, 0.45, 0.8])
def test_nms_keeps_what_onnx_runtimes_does(iou):
    generator = np.random.default_rng(0)
    starts = generator.uniform(0, 60, (400, 2))
    boxes = np.float32(np.hstack([starts, starts + generator.uniform(5, 40, (400, 2))]))
    classes = generator.integers(0, 3, 400)
    scores = np.float32(np.linspace(1, 0.1, 400) * (classes == np.arange(3)[:, None]))
    model = graph(f"""g (float[1, 400, 4] b, float[1, 3, 400] s) => (int64[K, 3] kept)
        <int64[1] most = {{400}}, float[1] iou = {{{iou}}}, float[1] least = {{0.01}}>
        {{ kept = NonMaxSuppression(b, s, most, iou, least) }}""")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (kept,) = session.run(None, {"b": boxes[None], "s": scores[None]})
    assert suppress_overlaps(boxes, classes, iou) == sorted(kept[:, 2])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("{1: \"dog's bed\", 0: 'cat'}", ["cat", "dog's bed"]),
        ('\ufeff {"0": "a\\/b", "1": "\\ud83d\\ude00"}\r\n', ["a/b", "😀"]),
        ("['a\\0', '\\ud800', 7]", ["a", "?", "7"]),
        ("{0: str(1)}", None),
        ("{5: 'gap'}", None),
        ("{[]: 1}", None),
        pytest.param("[" * 100_000, None, id="deep"),
    ],
)
def test_names_are_read_as_data(text, names):
    assert parse_names(text) == names


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (colour_classifier(), {}, "any layout that task=detect reads"),
        (yolo(names=NAMES), {"files": [labels_file()]}, "3 labels in the labels file"),
        (yolo(), {"image": '{"fit": "limit"}'}, "needs both sides free"),
        (yolo(), {"boxes": "ssd"}, "yolo, yolov5, yolo_nms, detr"),
        (yolo(), {"boxes": "yolo", "task": None}, "only serves task=detect"),
    ],
)
def test_a_detector_that_does_not_fit_says_why(service, model, options, words):
    assert words in refusal(service.upload(model, **{"task": "detect"} | options), 422)
