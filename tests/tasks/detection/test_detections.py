"""Pictures in, boxes out."""

import base64
import io
import json

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from PIL import Image

from tests.support.detectors import NAMES, detr, found, scene, yolo
from tests.support.pictures import labels_file, send_pictures
from tests.support.service import Service, refusal

RED, BLUE = (32, 8, 96, 72), (160, 40, 240, 120)
WIDE, TALL = scene((256, 128), RED, BLUE), scene((32, 64), blue=(4, 10, 20, 50))


@pytest.fixture(scope="module")
def finder(shared_service):
    """Exported for one picture at a time, as Ultralytics does by default."""
    return shared_service.deploy(yolo("1, 3, 64, 64", names=NAMES), task="detect")


def b64(data):
    return base64.b64encode(data).decode()


def test_boxes_come_in_each_pictures_own_pixels(service, finder):
    assert finder["verification"]["passed"]
    assert finder["detector"] == {"layout": "yolo", "labels": ["red", "blue"]}
    assert [one["shape"] for one in finder["outputs"]][:2] == [[1, 2048, 4], [1, 2048]]
    reply = send_pictures(service, finder["model"], WIDE, TALL, scene((9, 9))).json()
    assert reply["outputs"] == {}
    assert reply["pictures"][:2] == [
        {"width": 256, "height": 128, "scale": [0.25, 0.25], "offset": [0, 16]},
        {"width": 32, "height": 64, "scale": [1, 1], "offset": [16, 0]},
    ]
    assert reply["detections"] == [
        [
            {"index": 0, "label": "red", "score": 0.9, "box": list(RED)},
            {"index": 1, "label": "blue", "score": 0.8, "box": list(BLUE)},
        ],
        [{"index": 1, "label": "blue", "score": 0.8, "box": [4, 10, 20, 50]}],
        [],
    ]


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({"threshold": 0.85}, [0.9]),
        ({"threshold": 0, "iou": 1}, [0.9, 0.8, 0.45, 0.4]),
        ({"threshold": " .42", "iou": "0.9 "}, [0.9, 0.8, 0.45]),
        ({"top_k": 1}, [0.9]),
    ],
)
def test_a_request_chooses_its_boxes(service, finder, options, scores):
    response = send_pictures(service, finder["model"], WIDE, **options)
    assert [one["score"] for one in response.json()["detections"][0]] == scores


@pytest.mark.parametrize(
    "options", [{"threshold": 25}, {"iou": -1}, {"iou": "nan"}, {"top_k": 1, "score": "softmax"}]
)
def test_a_wrong_filter_is_refused(service, finder, options):
    refusal(send_pictures(service, finder["model"], WIDE, **options), 422, "invalid_request")


def test_every_way_to_send_a_picture_gives_the_same_boxes(service, finder):
    model = finder["model"]
    expected = send_pictures(service, model, WIDE, TALL).json()
    spellings = [
        [b64(WIDE), b64(TALL)],
        [f"data:image/png;base64,{b64(WIDE)}", base64.encodebytes(TALL).decode()],
        [base64.urlsafe_b64encode(one).decode().rstrip("=") for one in (WIDE, TALL)],
    ]
    replies = [service.infer(model, {"x": [{"b64": t} for t in two]}).json() for two in spellings]
    tensor = {"name": "x", "datatype": "BYTES", "shape": [2], "data": spellings[0]}
    replies.append(service.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]}).json())
    with triton.InferenceServerClient(service.url.removeprefix("http://")) as client:
        for files in ([WIDE, TALL], [text.encode() for text in spellings[0]]):
            given = triton.InferInput("x", [2, 1], "BYTES")
            given.set_data_from_numpy(np.array(files, object)[:, None])
            replies.append(client.infer(model, [given]).get_response())
        result = client.infer(model, [given], parameters={"threshold": 0.85})
    for reply in replies:
        assert reply["pictures"] == expected["pictures"]
        assert reply["detections"] == expected["detections"]
    assert list(map(len, result.get_response()["detections"])) == [1, 0]
    assert result.as_numpy("detection_boxes")[0, 0].tolist() == [8, 18, 24, 34]


def test_pixels_get_boxes_too_and_the_candidates_can_be_asked_for(service, finder):
    pixels = np.asarray(Image.open(io.BytesIO(scene((64, 64), (1, 2, 30, 40)))))[None]
    response = service.infer(finder["model"], {"x": pixels}, outputs=["detection_scores"])
    assert found(response)[0][1].tolist() == [[1, 2, 30, 40]]
    assert response.json()["outputs"]["detection_scores"]["data"][0][:3] == [0.9, 0.45, 0]
    assert "pictures" not in response.json()
    response = service.http.post(
        "/infer",
        json={"model": finder["model"], "inputs": {"x": {"b64": b64(WIDE)}}},
        headers={"Accept": "application/x-npz"},
    )
    assert json.loads(response.headers["Enginesmith-Pictures"])[0]["offset"] == [0, 16]
    assert np.load(io.BytesIO(response.content))["detection_classes"][0, :2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"b64": "/home/me/cat.jpg"}, "is not base64"),
        ({"b64": "é"}, "is not base64"),
        ({"b64": b64(b"no picture")}, "Send JPEG"),
        ([{"b64": b64(WIDE)}, {"b64": None}], '{"b64": "BASE64"}'),
        (b64(WIDE), '{"b64": "BASE64"}'),
    ],
    ids=["path", "accent", "no picture", "null", "bare"],
)
def test_wrong_base64_is_explained(service, finder, value, words):
    assert words in refusal(service.infer(finder["model"], {"x": value}), 422, "invalid_image")


@pytest.mark.parametrize(
    ("shape", "data"), [([3], [b64(WIDE)]), ([0], []), ([1, 2], [b64(WIDE)] * 2), ([1], [7])]
)
def test_a_wrong_tensor_of_pictures_is_refused(service, finder, shape, data):
    tensor = {"name": "x", "datatype": "BYTES", "shape": shape, "data": data}
    response = service.http.post(f"/v2/models/{finder['model']}/infer", json={"inputs": [tensor]})
    assert "Input 'x'" in refusal(response, 422)


def test_a_detr_keeps_proportions_and_runs_each_size_apart(service):
    image = '{"fit": "limit", "max_side": 64}'
    labels = labels_file("red\nblue")
    build = service.deploy(detr(), task="detect", image=image, files=[labels])
    assert [one["name"] for one in build["inputs"]] == ["pixel_values"]
    assert build["batching"]
    response = send_pictures(service, build["model"], WIDE, TALL, TALL, name="input")
    wide, tall, again = found(response)
    assert (wide[0], tall[0]) == (["red", "blue"], ["blue"])
    assert wide[1].tolist() == [list(RED), list(BLUE)]
    assert tall[1].tolist() == again[1].tolist() == [[4, 10, 20, 50]]
    assert [one["scale"] for one in response.json()["pictures"]] == [[0.25, 0.25], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (yolo("1, 3, 64, 64"), {"precision": "fp16", "dynamic_batch": "true"}),
        (detr(), {"image": '{"max_side": 64}'}),
    ],
    ids=["yolo", "detr"],
)
def test_tensorrt_builds_the_detection_graph(service, model, options):
    pytest.importorskip("tensorrt_rtx")
    build = service.deploy(model, task="detect", backend="tensorrt", **options)
    assert build["batching"]
    assert not [one for one in build["findings"] if one["severity"] != "info"]
    session = onnxruntime.InferenceSession(service.http.get(f"/builds/{build['id']}/onnx").content)
    pixels = np.asarray(Image.open(io.BytesIO(scene((64, 64), (16, 8, 32, 48)))))
    boxes, *_ = session.run(None, {session.get_inputs()[0].name: np.stack([pixels] * 2)})
    side = 64 if build["detector"]["layout"] == "detr" else 1
    assert (boxes[:, 0] * side).tolist() == [[16, 8, 32, 48]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_detection_on_tensorrt(tmp_path, precision):
    with Service(tmp_path) as service:
        options = {"task": "detect", "backend": "tensorrt", "precision": precision}
        for model, image in ((yolo(), None), (detr(), '{"max_side": 64}')):
            build = service.deploy(model, image=image, **options)
            assert build["verification"]["passed"]
            ((_, boxes),) = found(send_pictures(service, build["model"], WIDE, name="input"))
            assert np.allclose(boxes, [RED, BLUE], atol=1)
