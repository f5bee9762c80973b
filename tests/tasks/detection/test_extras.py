"""A YOLO's masks, key points and rotated boxes."""

import json

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image

from enginesmith.core.errors import TooLarge
from enginesmith.tasks.detection.run_lengths import decode_runs, encode_runs, mask_pixels
from enginesmith.tasks.detection.serve.masks import MaskWriter
from enginesmith.tasks.detection.serve.rotation import place_rotated, suppress_rotated
from enginesmith.tasks.pictures.serve.fitting import Placement
from tests.support.detectors import scene, yolo_with
from tests.support.operations import NO_GPU
from tests.support.pictures import send_pictures
from tests.support.service import GRPC_DIRECT, Service

RED, BLUE = (32, 8, 96, 72), (160, 40, 240, 120)
WIDE = scene((256, 128), RED, BLUE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extras")
    with Service(folder, "--grpc-port", "0", environment=NO_GPU) as running:
        yield running
        assert "Traceback" not in running.log


def check_answers(service, task, build):
    assert build["verification"]["passed"]
    response = send_pictures(service, build["model"], WIDE, scene((9, 9)))
    (red, blue), nothing = response.json()["detections"]
    assert (red["label"], red["box"], blue["box"], nothing) == ("red", list(RED), list(BLUE), [])
    if task == "segment":
        for one, (left, top, right, bottom) in ((red, RED), (blue, BLUE)):
            pixels = mask_pixels(one["mask"])
            inside = pixels[top:bottom, left:right]
            assert pixels.shape == (128, 256)
            # Only the corners are rounded off.
            assert pixels.sum() == inside.sum() > 0.99 * inside.size
    elif task == "pose":
        assert red["keypoints"] == [[64, 40, 1], [96, 72, 0.5]]
    else:
        assert red["angle"] == 0.5
    return [[red, blue]]


@pytest.mark.parametrize("is_final", [False, True], ids=["anchors", "end to end"])
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_each_comes_in_the_pictures_own_pixels_on_every_protocol(server, task, is_final):
    build = server.deploy(yolo_with(task, is_final), task="detect")
    expected = check_answers(server, task, build)
    given = triton.InferInput("x", [1], "BYTES")
    given.set_data_from_numpy(np.array([WIDE], object))
    with triton.InferenceServerClient(server.grpc, channel_args=GRPC_DIRECT) as client:
        reply = client.infer(build["model"], [given]).get_response()
    assert json.loads(reply.parameters["detections"].string_param) == expected
    assert not [output.name for output in reply.outputs if "mask" in output.name]


def test_tensorrt_builds_masks(service):
    pytest.importorskip("tensorrt_rtx")
    model = yolo_with("segment", shape="N, 3, 64, 64")
    build = service.deploy(model, task="detect", backend="tensorrt")
    assert build["batching"]
    assert build["outputs"][-1]["shape"] == [-1, 2, 32, 32]


@pytest.mark.gpu
def test_each_on_tensorrt(tmp_path):
    with Service(tmp_path) as service:
        for task in ("segment", "pose", "obb"):
            build = service.deploy(yolo_with(task), task="detect", backend="tensorrt")
            check_answers(service, task, build)


def test_runs_are_written_as_coco_writes_them():
    # 100 takes two characters, and the last two runs are stored as differences of -95 and 16.
    assert encode_runs(np.array([0, 100, 15, 5, 31])) == "0T3?QM`0"
    generator = np.random.default_rng(0)
    for count in range(1, 60):
        runs = generator.integers(0, 2 ** generator.integers(1, 32, count))
        assert decode_runs(encode_runs(runs)).tolist() == runs.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_a_mask_is_the_enlarged_mix_within_its_box(seed):
    generator = np.random.default_rng(seed)
    size = tuple(generator.integers(12, 1500 if seed % 5 == 0 else 90, 2).tolist())
    prototypes = np.float32(generator.normal(size=(3, 8, 12)))
    weights = np.float32(generator.normal(size=3))
    box = np.sort(generator.uniform(-0.3, 1.3, (2, 2)).clip(0, 1), 0).ravel() * [*size, *size]
    mask = MaskWriter().mask(weights, prototypes, box, Placement(size, (48, 32), (48, 32)))
    mix = Image.fromarray(np.tensordot(weights, prototypes, 1))
    enlarged = np.asarray(mix.resize(size, Image.Resampling.BILINEAR))
    y, x = np.indices(enlarged.shape)
    inside = (x >= box[0]) & (y >= box[1]) & (x < box[2]) & (y < box[3])
    differs = mask_pixels(mask) != (enlarged > 0) & inside
    assert (np.abs(enlarged[differs]) < 1e-5).all()


def test_masks_past_the_limit_are_refused():
    stripes = np.float32(np.resize([1, -1], (1, 160, 1)) * np.ones(160))
    placement = Placement((60_000, 800), (640, 640), (640, 640))
    with pytest.raises(TooLarge, match="Raise threshold"):
        MaskWriter().mask(np.ones(1), stripes, np.array([0, 0, 60_000, 800]), placement)


def test_rotated_boxes_overlap_by_their_angles():
    boxes = np.tile([0.0, 45, 100, 55], (300, 1))
    angles = np.array([0.7, 0.72, -0.7, 0.7] + [0.7 + np.pi] * 296)
    classes = np.array([0, 0, 0, 1] + [0] * 296)
    assert suppress_rotated(boxes, angles, classes, 0.45).tolist() == [0, 2, 3]


def test_a_rotated_box_follows_a_stretched_picture():
    boxes, angles = np.array([[10.0, 20, 50, 40]] * 2), np.array([np.pi / 2, np.pi / 4])
    placed, turned, _ = place_rotated(boxes, angles, Placement((128, 64), (64, 64), (64, 64)))
    np.testing.assert_allclose(placed[0], [40, 10, 80, 50])
    np.testing.assert_allclose(turned, [np.pi / 2, np.arctan(0.5)])
