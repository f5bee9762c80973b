"""Detectors whose outputs have the shapes of other kinds."""

import numpy as np
import onnx
import pytest

from enginesmith.doctor.graph.outline import Outline
from enginesmith.tasks.detection.build.clues import Clues
from tests.support.detectors import answering, found, rt_detr, scene
from tests.support.models import graph
from tests.support.pictures import labels_file, send_pictures
from tests.support.service import refusal


def detections(service, build, size):
    response = send_pictures(service, build["model"], scene(size))
    ((labels, boxes),) = found(response)
    scores = [round(one["score"], 3) for one in response.json()["detections"][0]]
    return labels, scores, boxes.round(1).tolist()


def test_ultralytics_rt_detr_has_its_pictures_stretched(service):
    model = rt_detr(description="Ultralytics rtdetr-l model", names="['cat', 'dog', 'boat']")
    build = service.deploy(model, task="detect")
    assert build["images"]["x"]["fit"] == "resize"
    boxes = [[180, 60, 300, 140], [20, 10, 140, 90]]
    assert detections(service, build, (400, 200)) == (["dog", "boat"], [0.9, 0.7], boxes)


def test_sigmoid_scores_may_give_one_box_two_classes(service):
    logits = np.random.default_rng(0).normal(-5, 0.7, (60, 4))
    logits[3, :2] = 0, 2
    model = answering(56, dets=np.tile([0.5, 0.5, 0.2, 0.4], (60, 1)), labels=logits)
    build = service.deploy(model, task="detect", files=[labels_file("cat\ndog\nboat")])
    boxes = [[120, 60, 180, 140]] * 2
    assert detections(service, build, (300, 200)) == (["dog", "cat"], [0.881, 0.5], boxes)


def test_a_yolox_is_decoded_once_the_upload_confirms_it(service):
    table = np.random.default_rng(0).uniform(0, 0.1, (336, 7))
    # The cell at x = 3, y = 3 of the level with a stride of 16.
    table[283] = 0.5, 0.25, np.log(3), np.log(2), 0.9, 0, 0.5
    model = answering(128, y=table)
    assert "boxes=yolox" in refusal(service.upload(model, task="detect"), 422)
    build = service.deploy(model, task="detect", boxes="yolox")
    assert (build["images"]["x"]["channels"], build["images"]["x"]["scale"]) == ("bgr", 1)
    assert detections(service, build, (256, 160)) == ([None], [0.45], [[64, 72, 160, 136]])


@pytest.mark.parametrize(
    ("nodes", "shape", "layout"),
    [
        ("s = Sigmoid(raw) y = Concat <axis = 1> (raw, s)", "1, 84, 7", "yolox"),
        ("size = Exp(raw) y = Mul(size, w)", "1, 84, 7", "yolox"),
        ("size = Exp(raw) y = Mul(size, w)", "1, 252, 7", "yolo"),
        ("y = GridSample(raw, x)", "1, 300, 6", "rtdetr"),
        ("box = Mul(raw, w) s = Sigmoid(raw) y = Concat <axis = 1> (box, s)", "1, 84, 7", "yolo"),
    ],
)
def test_a_graph_with_no_metadata_tells_its_kind(tmp_path, nodes, shape, layout):
    head = f"g (float[1, 1, 64, 64] x) => (float[{shape}] y) <float[1, 1, 1, 1] w = {{2}}>"
    onnx.save(graph(f"{head} {{ raw = Conv(x, w) {nodes} }}"), tmp_path / "model.onnx")
    assert Clues(Outline(tmp_path / "model.onnx")).likely_layout() == layout
