"""How pictures are fitted to a model's input."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import ImageInput
from enginesmith.tasks.pictures.options import parse_image
from enginesmith.tasks.pictures.serve.fitting import place
from tests.support.models import graph
from tests.support.pictures import echo, plain, send_pictures
from tests.support.service import output, refusal

SIDES = st.integers(1, 5000)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(SIDES, SIDES, st.sampled_from([1, 14, 32]), st.sampled_from([None, 100, 800]))
def test_every_picture_fits(width, height, step, short_side):
    boxed = place((width, height), ImageInput(48, 64, "letterbox"))
    margins = np.subtract(boxed.canvas, boxed.scaled) - np.multiply(boxed.offset, 2)
    assert set(margins) <= {0, 1}
    assert boxed.scaled[0] == 64 or boxed.scaled[1] == 48
    assert min(boxed.offset) == 0
    image = ImageInput(448, 448, "limit", short_side=short_side, multiple_of=step, min_side=step)
    sides = np.array(place((width, height), image).canvas)
    assert (sides % step == 0).all()
    assert step <= sides.min() <= sides.max() <= 448
    scale = min(
        max(short_side or min(width, height), step) / min(width, height), 448 / max(width, height)
    )
    assert np.abs(sides - np.multiply((width, height), scale)).max() <= step


@pytest.mark.parametrize(
    ("picture", "expected"),
    [((640, 480), (1066, 800)), ((300, 451), (800, 1202)), ((1920, 1080), (1333, 750))],
)
def test_a_short_side_rounds_as_detrs_own_processor_does(picture, expected):
    assert place(picture, ImageInput(1333, 1333, "limit", short_side=800)).canvas == expected


def test_a_letterbox_is_padded_evenly(service):
    image = '{"fit": " Letterbox", "fill": 7, "scale": 1}'
    model = service.deploy(echo("N, 8, 12, 3"), image=image)["model"]
    response = send_pictures(service, model, plain("red", (6, 2)), plain("blue", (30, 80)))
    expected = np.full((2, 8, 12, 3), 7)
    expected[0, 2:6], expected[1, :, 4:7] = (255, 0, 0), (0, 0, 255)
    assert np.array_equal(output(response), expected)
    assert response.json()["pictures"] == [
        {"width": 6, "height": 2, "scale": [2, 2], "offset": [0, 2]},
        {"width": 30, "height": 80, "scale": [0.1, 0.1], "offset": [4, 0]},
    ]


def test_a_limit_keeps_proportions_at_sizes_that_the_model_takes(service):
    needs_fours = graph("""
        g (float[N, 3, H, W] x) => (float[N, 3, H, W] y) {
            packed = SpaceToDepth <blocksize = 4> (x)
            y = DepthToSpace <blocksize = 4> (packed)
        }""")
    response = send_pictures(service, (model := service.deploy(needs_fours)["model"]), plain("red"))
    advice = refusal(response, 422, "not_an_image_input")
    assert ("imagenet" in advice, "crop" in advice, "letterbox" in advice) == (False, False, True)

    image = json.dumps({"fit": "limit", "max_side": 50, "scale": 1})
    build = service.deploy(needs_fours, name=model, image=image)
    assert build["profiles"]["default"]["x"]["max"] == [32, 48, 48, 3]
    sizes = {(480, 200): (48, 20), (21, 30): (20, 32), (1, 1): (4, 4), (900, 2): (48, 4)}
    for size, (width, height) in sizes.items():
        assert output(send_pictures(service, model, plain("red", size))).shape[2:] == (
            height,
            width,
        )
    greens = output(send_pictures(service, model, plain("red", (8, 4)), plain("red", (4, 8))))[:, 1]
    assert greens[0].tolist() == greens[1].T.tolist() == [[0] * 8] * 4 + [[114] * 8] * 4


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("coco", "imagenet for a classifier, yolo or detr"),
        ('{"fit": "pad"}', "resize, crop, letterbox, limit"),
        ('{"resample": "area"}', "nearest, bilinear, bicubic, lanczos"),
        ('{"channels": ["rgb"]}', "rgb, bgr, grey"),
        ('{"maxside": 9}', "short_side, multiple_of"),
        ('{"fit": "letterbox", "max_side": 9}', "only serves the fit 'limit'"),
        ('{"fit": "limit", "size": 9}', "Drop 'size'"),
        ('{"fill": 256}', "255"),
    ],
)
def test_a_wrong_setting_lists_the_valid_ones(image, words):
    with pytest.raises(InvalidInput, match=words):
        parse_image(image)
