"""Uploads as people really type and save them."""

import json

import onnx
import pytest

from tests.support import models
from tests.support.service import output, refusal, unique_name

RANGE = {"min": [1, 4], "opt": [2, 4], "max": [6, 4], "values": False}
PROFILES = json.dumps({"default": {"x": RANGE}}, indent=2)


def from_windows(text):
    return ("\ufeff" + text + "\n").replace("\n", "\r\n").encode()


def accepted(service, response):
    """What the upload was taken to mean. Its build is not needed."""
    assert response.status_code == 202, response.text
    build = response.json()["build"]
    service.http.delete(f"/models/{build['model']}")
    return build


@pytest.mark.parametrize(
    "form",
    [
        {"min_shapes": "x:1X4", "opt_shapes": " 'x' : 2 x 4 ,", "max_shapes": '"x:6x4"'},
        {"minShapes": "x:1x4", "Opt-Shapes": "x:2x4", "MAX_SHAPES": "x:6x4\r\n"},
        {"files": [("profiles", ("my profiles.json", from_windows(PROFILES)))]},
        {"files": [("profiles", (None, from_windows(PROFILES)))]},
    ],
    ids=["spelling", "option names", "as a file", "from a file"],
)
def test_profiles_as_people_give_them(service, form):
    build = accepted(service, service.upload(models.scale(), wait=False, **form))
    assert build["options"]["profiles"] == {"default": {"x": RANGE}}


def test_words_take_any_case_and_a_build_takes_its_own_options_back(service):
    first = service.deploy(
        models.scale(shape="1, 4"),
        Precision="FP16",
        backend=" OnnxRuntime ",
        dynamic_batch="True",
        refit="NO",
        tolerance=".05",
        workspace_mb="",
    )
    options, name = first["options"], first["model"]
    keys = ("precision", "backend", "dynamic_batch", "refit", "tolerance")
    assert [options[key] for key in keys] == ["fp16", "onnxruntime", True, False, 0.05]
    assert output(service.infer(name, {"x": [[1, 2, 3, 4]] * 2})).tolist() == [[2, 4, 6, 8]] * 2
    body = from_windows(json.dumps(options))
    again = service.http.post(f"/models/{name}/versions/1/builds?wait=true", content=body)
    assert again.json()["build"]["options"] == options


@pytest.mark.parametrize(
    ("file_name", "name"),
    [
        ("Modèle {} (v2).ONNX", "Modele-{}-v2"),
        ("C:\\Users\\Zoë\\{}.onnx", "{}"),
        ("模型 {}.onnx", "{}"),
    ],
)
def test_a_file_name_becomes_a_valid_name(service, file_name, name):
    unique = unique_name()
    file = (file_name.format(unique), models.scale().SerializeToString())
    build = accepted(service, service.http.post("/models", files={"file": file}))
    assert build["model"] == name.format(unique)


def test_weights_in_a_file_with_spaces_and_accents(service, tmp_path):
    model, weights = models.scale(3.0), "poids élevés.bin"
    factor = model.graph.initializer[0]
    factor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(factor), "k"))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location=weights, size_threshold=0)
    build = service.deploy(path, files=[("data", (weights, (tmp_path / weights).read_bytes()))])
    assert output(service.infer(build["model"], {"x": [[1, 2, 3, 4]]})).tolist() == [[3, 6, 9, 12]]


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"opt_shapes": "x:1,4"}, "Write it like input:1x3x224x224"),
        ({"dims": "N=1:2:4", "opt_shapes": "x:1x4"}, "both state profiles"),
        ({"profiles": "profiles.json"}, "put @ before"),
        ({"labels": "labels.txt"}, "put @ before"),
        ({"files": [("profiles", ("p.json", PROFILES.encode("utf-16")))]}, "not UTF-8"),
        ({"dims": "a\0=1"}, "NUL"),
    ],
)
def test_a_mistake_is_refused_at_once_with_its_cause(service, form, words):
    assert words in refusal(service.upload(models.scale(), wait=False, **form), 422)
