"""Images in, labels out."""

import io
import json
import struct
import sys
import zlib

import numpy as np
import onnx
import onnxruntime
import pillow_heif
import pytest
from PIL import Image

from enginesmith.tasks.pictures.formats import MissingDecoder, open_picture
from tests.support import models
from tests.support.pictures import (
    MEAN,
    STD,
    best_labels,
    colour_classifier,
    echo,
    encoded,
    labels_file,
    noise,
    normalised,
    plain,
    send_pictures,
)
from tests.support.service import Service, npy, npz, output, refusal

PIXELS = noise(8, 12, 3)
GREY = PIXELS[..., 0]


@pytest.fixture(scope="module")
def mirror(shared_service):
    """Answers with the pixels that it was given, in NHWC."""
    return shared_service.deploy(echo("N, 8, 12, 3"), image='{"scale": 1}')["model"]


@pytest.fixture(scope="module")
def classifier(shared_service):
    labels = labels_file("\ufeffred \r\ngrün\r\nblue\r\n\r\n")
    return shared_service.deploy(colour_classifier(), image="imagenet", files=[labels])


def sample(**arrays):
    return ("sample", ("sample.npz", npz(**arrays)))


def test_pictures_make_a_batch_and_get_labels(service, classifier):
    assert [classifier["inputs"][0][key] for key in ("datatype", "shape")] == [
        "UINT8",
        [-1, 16, 16, 3],
    ]
    assert classifier["profiles"]["default"]["x"]["max"] == [32, 16, 16, 3]
    assert classifier["verification"]["passed"]
    pictures = [plain("blue"), plain("lime", (9, 70), "JPEG"), plain("red", kind="WEBP")]
    response = send_pictures(service, classifier["model"], *pictures, name="input", top_k=2)
    assert best_labels(response) == ["blue", "grün", "red"]
    answer = response.json()["outputs"]["y"]
    scores = (np.float32([0, 0, 1]) - MEAN) / STD
    assert (answer["score"], "data" in answer) == ("raw", False)
    assert answer["classes"][0] == [
        {"index": 2, "label": "blue", "score": pytest.approx(scores[2], abs=1e-4)},
        {"index": 1, "label": "grün", "score": pytest.approx(scores[1], abs=1e-4)},
    ]


def test_raw_pixels_work_over_both_apis(service, classifier):
    pixels, model = noise(2, 16, 16, 3), classifier["model"]
    scores = normalised(pixels).mean((2, 3))
    assert np.allclose(service.infer_arrays(model, {"x": pixels})[0]["y"], scores, atol=1e-5)
    tensor = {"name": "x", "datatype": "UINT8", "shape": pixels.shape, "data": pixels.tolist()}
    response = service.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]})
    assert np.allclose(response.json()["outputs"][0]["data"], scores.ravel(), atol=1e-5)

    response = service.infer(model, {"x": pixels}, top_k=9, score="softmax")
    shares = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    rows = response.json()["outputs"]["y"]["classes"]
    assert [[one["index"] for one in row] for row in rows] == np.argsort(-scores).tolist()
    assert np.allclose([[one["score"] for one in row] for row in rows], -np.sort(-shares))


def turned(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(stored, exif=exif)


def palette_picture():
    picture = Image.fromarray(GREY % 2).convert("P")
    picture.putpalette([9, 9, 9, 200, 100, 0])
    return picture


def cmyk_picture():
    inks = np.dstack([255 - PIXELS, np.zeros_like(GREY)])
    return Image.frombytes("CMYK", (12, 8), inks.tobytes())


def on_white(colours, alpha):
    return colours * (alpha / 255) + (255 - alpha)


ODD, ALPHA = (GREY % 2)[..., None], noise(8, 12, 1, seed=1)
PICTURES = {
    "bmp": (encoded(PIXELS, "BMP"), PIXELS),
    "turned right": (turned(6, np.rot90(PIXELS)), PIXELS),
    "turned left": (turned(8, np.rot90(PIXELS, -1)), PIXELS),
    "mirrored": (turned(2, PIXELS[:, ::-1]), PIXELS),
    "grey": (encoded(GREY), GREY[..., None]),
    "one bit": (encoded(GREY % 2 == 1), ODD * 255),
    "16-bit grey": (encoded(GREY.astype(np.uint16) * 257), GREY[..., None]),
    "big-endian 16-bit": (
        encoded((GREY.astype(np.uint16) << 8).astype(">u2"), "TIFF"),
        GREY[..., None],
    ),
    "palette": (encoded(palette_picture(), "GIF"), np.where(ODD, [200, 100, 0], 9)),
    "see-through palette": (
        encoded(palette_picture(), transparency=0),
        np.where(ODD, [200, 100, 0], 255),
    ),
    "alpha": (encoded(np.dstack([PIXELS, ALPHA])), on_white(PIXELS, ALPHA)),
    "grey alpha": (encoded(np.dstack([GREY, ALPHA])), on_white(GREY[..., None], ALPHA)),
    "cmyk jpeg": (encoded(cmyk_picture(), "JPEG", quality=100), PIXELS),
    "cmyk, broken profile": (encoded(cmyk_picture(), "TIFF", icc_profile=b"no"), PIXELS),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_a_picture_arrives_as_a_viewer_shows_it(service, mirror, kind):
    picture, expected = PICTURES[kind]
    assert np.abs(output(send_pictures(service, mirror, picture))[0] - expected).max() <= 2


def test_the_preset_scales_the_shorter_side_and_crops_the_centre(service):
    build = service.deploy(echo("N, 3, H, W"), image="imagenet", dims="N=1:1:2")
    assert build["inputs"][0]["shape"] == [-1, 224, 224, 3]
    photo = Image.fromarray(noise(333, 500, 3))
    cropped = np.asarray(photo.resize((384, 256), Image.Resampling.BICUBIC))[16:240, 80:304]
    answer = output(send_pictures(service, build["model"], encoded(photo)))
    assert np.abs(answer - normalised(cropped[None])).max() < 1.1 / 255 / STD.min()


@pytest.mark.parametrize(
    ("model", "image", "expected"),
    [
        (
            echo(),
            {"x": {"channels": "BGR", "scale": 1, "mean": [1, 2, 3], "std": 2}},
            ((PIXELS[..., ::-1] - np.float32([1, 2, 3])) / 2).transpose(2, 0, 1),
        ),
        (
            echo("N, 1, H, W", "float16"),
            {"size": "8x12", "mean": 0.5},
            np.asarray(Image.fromarray(PIXELS).convert("L"))[None] / 255 - 0.5,
        ),
        (echo(kind="uint8"), {"preset": "imagenet", "fit": "resize"}, PIXELS.transpose(2, 0, 1)),
    ],
    ids=["bgr", "grey fp16", "uint8"],
)
def test_the_graph_gets_what_the_settings_say(service, model, image, expected):
    name = service.deploy(model, image=json.dumps(image))["model"]
    assert np.allclose(
        output(send_pictures(service, name, encoded(PIXELS)))[0], expected, atol=1e-3
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16", "dynamic_batch": "true"},
        {"precision": "int8", "dynamic_batch": "true", "files": [sample(x=noise(9, 16, 16, 3))]},
    ],
    ids=["fp16", "int8"],
)
def test_the_compiled_graph_takes_pixels(service, backend, options):
    if backend == "tensorrt":
        pytest.importorskip("tensorrt_rtx")
    model = colour_classifier("1, 3, 16, 16")
    build = service.deploy(model, image="imagenet", backend=backend, **options)
    assert build["profiles"]["default"]["x"]["max"] == [32, 16, 16, 3]
    compiled = service.http.get(f"/builds/{build['id']}/onnx").content
    nodes = onnx.load_from_string(compiled).graph.node
    assert [node.op_type for node in nodes if "x" in node.input] == ["Cast"]
    pixels = noise(3, 16, 16, 3) // np.uint8([1, 2, 4])
    (scores,) = onnxruntime.InferenceSession(compiled).run(None, {"x": pixels})
    assert np.allclose(scores, normalised(pixels).mean((2, 3)), atol=0.03)


def test_image_and_labels_survive_rebuilds_and_refits(service):
    first = service.deploy(
        colour_classifier("N, 3, H, W"),
        image='{"preset": "imagenet", "size": 16}',
        min_shapes="x:1x3x8x8",
        max_shapes="x:4x3x32x24",
        refit="true",
        files=[labels_file(), sample(x=normalised(noise(2, 16, 16, 3)))],
    )
    name = first["model"]
    assert first["profiles"]["default"]["x"]["max"] == [4, 32, 24, 3]
    again = service.http.post(
        f"/models/{name}/versions/1/builds?wait=true", json={"profiles": first["profiles"]}
    )
    assert again.status_code == 201, again.text
    assert again.json()["build"]["profiles"] == first["profiles"]
    assert best_labels(send_pictures(service, name, plain("blue"), top_k=1)) == ["blue"]
    assert output(service.infer(name, {"x": noise(1, 32, 8, 3)})).shape == (1, 3)

    service.deploy(colour_classifier("N, 3, H, W", gain=-1), path=f"/models/{name}/refit")
    assert service.http.delete(f"/models/{name}/versions/1").status_code == 204
    assert best_labels(send_pictures(service, name, plain("cyan"), top_k=1)) == ["red"]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (models.scale(), {}, "four dimensions"),
        (echo(), {"image": '{"photo": "imagenet"}'}, "Pictures fit 'x'"),
        (echo(), {"image": '{"size": 224}'}, "fixes the size at 8x12"),
        (echo(), {"image": '{"layout": "nhwc"}'}, "has 12 channels"),
        (echo("N, 3, H, W"), {"image": '{"mean": 0.5}'}, "size open"),
        (echo("N, 3, H, W"), {"opt_shapes": "x:1x3x8x8"}, "which no profile holds"),
        (echo(), {"files": [sample(x=noise(1, 3, 8, 12))]}, "not prepared as the option image"),
        (colour_classifier(), {"files": [labels_file("a\nb\n")]}, "2 labels, and no output"),
    ],
)
def test_a_declaration_that_does_not_fit_the_model_says_why(service, model, options, words):
    assert words in refusal(service.upload(model, **{"image": "imagenet"} | options), 422)


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"\r\n\r\n", 422, "is empty"),
        ("é".encode("latin-1"), 422, "UTF-8"),
        ("red".encode("utf-16-le"), 422, "UTF-8"),
        (b"a\n" * 2**22, 413, "limit"),
    ],
    ids=["empty", "latin-1", "utf-16", "huge"],
)
def test_an_unreadable_labels_file_is_refused_at_once(service, content, status, words):
    response = service.upload(colour_classifier(), wait=False, files=[labels_file(content)])
    assert words in refusal(response, status)


def png_of_size(width, height):
    """Its header claims the size."""
    data = plain("red")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("picture", "status", "words"),
    [
        (b"", 422, "Send JPEG, PNG"),
        (encoded(PIXELS, "PPM"), 422, "Send JPEG, PNG"),
        (encoded(noise(64, 64, 3), "JPEG")[:-900], 422, "truncated"),
        (encoded(GREY.astype(np.float32), "TIFF"), 422, "no set range"),
        (png_of_size(9000, 9000), 413, "ENGINESMITH_MAX_IMAGE_PIXELS"),
        (png_of_size(60_000, 60_000), 413, "ENGINESMITH_MAX_IMAGE_PIXELS"),
        (png_of_size(1, 70_000), 413, "a side over"),
    ],
    ids=["empty", "rare format", "truncated", "floats", "large", "huge", "long"],
)
def test_a_bad_picture_is_named(service, mirror, picture, status, words):
    message = refusal(send_pictures(service, mirror, plain("red"), picture), status)
    assert message.startswith("Picture 2 of input 'x'")
    assert words in message


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"subsampling": 0}, {"subsampling": 1}, {"keep_rgb": True}],
)
def test_a_jpeg_has_pillows_pixels_even_with_stray_bytes(service, mirror, options):
    file = encoded(PIXELS, "JPEG", **options)
    flawed = file[:-2] + bytes(40) + file[-2:]
    seen = output(send_pictures(service, mirror, file, flawed))
    assert np.array_equal(seen, [np.asarray(Image.open(io.BytesIO(file)))] * 2)


def test_a_phones_photo_of_fifty_megapixels_is_turned_and_taken(service, mirror):
    stored = Image.new("RGB", (8192, 6144), "red")
    stored.paste("blue", (0, 0, 4096, 6144))
    exif = Image.Exif()
    exif[0x0112] = 6
    seen = output(send_pictures(service, mirror, encoded(stored, "JPEG", exif=exif)))[0]
    assert np.abs(seen[[0, -1], 0] - [[0, 0, 255], [255, 0, 0]]).max() <= 2


def test_heic_is_read_or_its_extra_is_named(service, mirror, monkeypatch):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    stored = pillow_heif.from_pillow(Image.fromarray(np.rot90(PIXELS)))
    stored.save(file, quality=-1, chroma=444, exif=exif.tobytes())
    assert np.abs(output(send_pictures(service, mirror, file.getvalue()))[0] - PIXELS).max() <= 3
    refusal(send_pictures(service, mirror, file.getvalue()[:-200]), 422, "invalid_image")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MissingDecoder, match=r"pip install 'enginesmith\[heic\]'"):
        open_picture(file.getvalue())


def test_a_model_with_no_image_input_says_how_to_declare_one_and_still_ranks(service):
    model = service.deploy(models.scale())["model"]
    for name in ("x", "input"):
        response = send_pictures(service, model, plain("red"), name=name)
        assert "image=imagenet" in refusal(response, 422, "not_an_image_input")
    assert "image=imagenet" in refusal(service.infer(model, {"x": {"b64": ""}}), 422)
    assert "task=detect" in refusal(service.infer(model, {"x": [[1] * 4]}, iou=0.5), 422)
    response = service.infer(model, {"x": [[1, "NaN", 3, 3]]}, top_k=4)
    assert [tuple(one.values()) for one in response.json()["outputs"]["y"]["classes"][0]] == [
        (2, None, 6),
        (3, None, 6),
        (0, None, 2),
        (1, None, "NaN"),
    ]
    for options in ({"top_k": 0}, {"score": "softmax"}):
        refusal(service.infer(model, {"x": [[1, 2, 3, 4]]}, **options), 422, "invalid_request")
    row = npy(np.zeros((1, 4)))
    assert "given twice" in refusal(send_pictures(service, model, row, row), 422)


@pytest.mark.gpu
def test_pictures_on_tensorrt(tmp_path):
    image = '{"preset": "imagenet", "channels": "bgr"}'
    pixels = noise(3, 16, 16, 3) // np.uint8([1, 2, 4])
    scores = normalised(pixels[..., ::-1]).mean((2, 3))
    with Service(tmp_path) as service:
        options = {"backend": "tensorrt", "precision": "fp16", "refit": "true", "dims": "N=1:2:4"}
        labels = labels_file("blue\ngreen\nred")
        build = service.deploy(colour_classifier(), image=image, files=[labels], **options)
        name = build["model"]
        assert build["verification"]["passed"]
        assert np.allclose(service.infer_arrays(name, {"x": pixels})[0]["y"], scores, atol=0.02)
        response = send_pictures(service, name, plain("red"), plain("blue"), top_k=1)
        assert best_labels(response) == ["red", "blue"]
        service.deploy(colour_classifier(gain=-1), path=f"/models/{name}/refit")
        assert np.allclose(service.infer_arrays(name, {"x": pixels})[0]["y"], -scores, atol=0.02)
