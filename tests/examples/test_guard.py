"""Examples guard a version: on real builds, through HTTP."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

from enginesmith.client import Client
from enginesmith.client.examples import examples_json
from enginesmith.core.errors import InvalidInput
from tests.support import detectors, pictures, text
from tests.support.models import graph, scale
from tests.support.service import refusal, unique_name

TEXTS = ["the cat sat on the road", "a big dog", "🐈 is fast"]
SWAPPED = [*text.VOCABULARY[:4], *reversed(text.VOCABULARY[4:])]


def part(*examples):
    return ("examples", ("examples.json", json.dumps(examples).encode()))


def example(inputs, outputs, **request):
    data = {name: {"data": np.asarray(array).tolist()} for name, array in outputs.items()}
    return {"request": {"inputs": inputs, **request}, "reply": {"outputs": data}}


def b64(content):
    return {"b64": base64.b64encode(content).decode()}


def difference(response):
    assert response.status_code == 422, response.text
    build = response.json()["build"]
    assert (build["state"], build["findings"][0]["code"]) == ("failed", "example_differs")
    return build["findings"][0]["message"]


def embeddings():
    return part(*(example({"text": [t]}, {"embedding": text.unit(text.means([t]))}) for t in TEXTS))


def test_the_right_tokenizer_passes_in_fp16_and_a_wrong_one_never_goes_live(service):
    name, fields = unique_name(), {"task": "embed", "precision": "fp16"}
    files = [text.tokenizer_part(), embeddings()]
    verification = service.deploy(text.encoder(), name=name, files=files, **fields)["verification"]
    assert (verification["end_to_end"], verification["examples"]) == (True, 3)
    kept = service.http.get(f"/models/{name}/versions/1/examples")
    assert kept.content == embeddings()[1][1]

    files[0] = text.tokenizer_part(text.tokenizer_json(SWAPPED))
    message = difference(service.upload(text.encoder(), name=name, files=files, **fields))
    assert '3 of 3 examples did not get the right reply. Example 1 ("the cat sat on' in message
    assert "row 0 of output 'embedding' has a cosine of" in message
    assert service.http.get(f"/models/{name}").json()["live_version"] == 1


def test_a_rebuild_with_the_wrong_crop_fails(service):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:, :16, 0] = pixels[:, 16:48, 1] = pixels[:, 48:, 0] = 255
    squashed = np.asarray(Image.fromarray(pixels).resize((16, 16), Image.Resampling.BILINEAR))
    sent = {"x": b64(pictures.encoded(pixels))}
    files = [part(example(sent, {"y": [squashed.mean((0, 1)) / 255]}))]
    build = service.deploy(pictures.colour_classifier(), image='{"fit": "resize"}', files=files)
    assert build["verification"]["end_to_end"]
    path = f"/models/{build['model']}/versions/1/builds?wait=true"
    message = difference(service.http.post(path, json={"image": {"fit": "crop"}}))
    assert "output 'y' is off by" in message
    assert "At [0, " in message


def test_a_reused_engine_and_a_refit_do_not_skip_them(service):
    name, x = unique_name(), np.arange(400, dtype=np.float32).reshape(100, 4)
    fields = {"name": name, "refit": True, "backend": "onnxruntime"}
    fields |= {"min_shapes": "x:1x4", "opt_shapes": "x:2x4", "max_shapes": "x:8x4"}
    assert not service.deploy(scale(2), **fields)["verification"]["end_to_end"]
    double, triple = (part(example({"x": x.tolist()}, {"y": x * n})) for n in (2, 3))
    message = difference(service.upload(scale(2), files=[triple], **fields))
    assert "At [99, 3] it is 798.0, not 1197.0" in message
    for _ in range(2):
        build = service.deploy(scale(2), files=[double], **fields)
        assert build["verification"]["end_to_end"]
    assert "Reusing" in service.http.get(f"/builds/{build['id']}/logs").text

    refit = f"/models/{name}/refit"
    difference(service.upload(scale(3), path=refit))
    assert service.deploy(scale(3), path=refit, files=[triple])["verification"]["end_to_end"]


def test_detections_are_held_to_their_boxes(service):
    scene = b64(detectors.scene((128, 64), red=(8, 8, 40, 40), blue=(64, 16, 120, 48)))
    red = {"label": "red", "score": 0.9, "box": [8, 8, 40, 40]}
    blue = {"label": "blue", "box": [64, 16, 120, 48]}
    right, wrong = (
        {"request": {"inputs": {"x": scene}, "threshold": 0.5}, "reply": {"detections": [found]}}
        for found in ([blue, red], [blue | {"label": "red"}, red])
    )
    model = detectors.yolo(names=detectors.NAMES)
    message = difference(service.upload(model, task="detect", files=[part(right, wrong)]))
    assert message.startswith("1 of 2 examples did not get the right reply. Example 2: in row 0")
    assert '{"label": "red", "box": [64, 16, 120, 48]} is missing' in message


def test_a_folder_of_pictures_calibrates_int8(service, tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(pictures.colour_classifier().SerializeToString())
    for number, colour in enumerate(["red", "lime", "blue", "white"]):
        (tmp_path / f"{number}.PNG").write_bytes(pictures.plain(colour))
    options = {"name": unique_name(), "image": "imagenet", "precision": "int8"}
    with Client(service.url) as client:
        verification = client.upload(model, examples=tmp_path, **options)["build"]["verification"]
    assert (verification["passed"], verification["examples"]) == (True, 4)
    assert not verification["end_to_end"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a cat\n", "not a JSON list"),
        (b"[]", "there are 0"),
        (b'[{"request": {"model": "m", "inputs": {}}}]', "unknown field 'model'"),
        (b'[{"request": {"inputs": {}}, "reply": {"outputs": {"y": [1]}}}]', "number 1"),
    ],
)
def test_a_malformed_file_is_refused_at_once(service, content, cause):
    model = graph("g (float[1] x) => (float[1] y) { y = Identity(x) }")
    response = service.upload(model, files=[("examples", ("examples.json", content))])
    assert cause in refusal(response, 422, "examples_invalid")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_gives_a_request_for_each_line(tmp_path, encoding):
    (file := tmp_path / "texts.txt").write_bytes(" a cat \r\n\r\nwho?\ta dog\r\n".encode(encoding))
    texts = [one["request"]["inputs"]["text"] for one in json.loads(examples_json(file, file))]
    assert texts == [["a cat"], [["who?", "a dog"]]]
    with pytest.raises(InvalidInput, match="holds no pictures"):
        examples_json(tmp_path, file)
