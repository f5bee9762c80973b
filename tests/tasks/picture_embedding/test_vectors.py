"""With task=embed and an image input, each picture gets its model's own vector."""

import numpy as np
import pytest

from enginesmith.cli.exits import Failure
from tests.cli.test_commands import run_on
from tests.cli.test_published import chosen, write
from tests.support.pictures import embedder, plain, send_pictures
from tests.support.service import refusal, unique_name

PICTURES = {"red.png": plain((30, 0, 40)), "green.png": plain((0, 50, 0))}
COLOURS = np.float32([[30, 0, 40], [0, 50, 0]])
OPTIONS = {"task": "embed", "image": '{"scale": 1}'}
PROCESSOR = {"image_processor_type": "BitImageProcessor", "size": 8, "crop_size": 8}
PREPARED = {"preprocessor_config.json": PROCESSOR | {"do_normalize": False}}


def vectors(service, model):
    reply = send_pictures(service, model, *PICTURES.values()).raise_for_status().json()
    assert list(reply["outputs"]) == ["embedding"]
    return reply["outputs"]["embedding"]["data"]


@pytest.mark.parametrize(
    ("outputs", "options", "right"),
    [
        (["pooler_output", "image_embeds"], {}, -COLOURS / 50),
        (["last_hidden_state", "pooler_output"], {"normalize": "false"}, COLOURS),
    ],
    ids=["projected", "pooled"],
)
def test_the_models_own_vector_is_served(service, outputs, options, right):
    build = service.deploy(embedder(*outputs), **OPTIONS, **options)
    assert build["batching"]
    assert np.allclose(vectors(service, build["model"]), right, atol=1e-4)


def test_a_folder_is_uploaded_and_its_pictures_are_compared(service, tmp_path):
    files = {"model.onnx": embedder("last_hidden_state"), "config.json": {"model_type": "dinov2"}}
    name, folder = unique_name(), write(tmp_path, files | PREPARED | PICTURES)
    run_on(service.url, "upload", folder, "--name", name)
    assert np.allclose(vectors(service, name), COLOURS / 50, atol=1e-4)
    findings = service.http.get(f"/models/{name}").text
    assert "image_cropped" not in findings
    shown = run_on(service.url, "infer", name, *(folder / file for file in PICTURES)).stdout
    assert shown.split()[-4:] == ["1", "0.000", "1.000", "green.png"]


@pytest.mark.parametrize(
    ("output", "config", "task"),
    [
        ("image_embeds", {"model_type": "clip"}, "embed"),
        ("pooler_output", {"model_type": "vit"}, "embed"),
        ("logits", {"num_classes": 0, "pretrained_cfg": {}}, "embed"),
        ("logits", {"num_classes": 3, "pretrained_cfg": {}}, None),
        ("last_hidden_state", {"model_type": "vit"}, None),
    ],
)
def test_the_files_tell_an_embedder(tmp_path, output, config, task):
    files = {"model.onnx": embedder(output), "config.json": config}
    assert chosen(tmp_path, files | PREPARED).get("task") == task


def test_what_has_no_right_vector_is_refused(service, tmp_path):
    assert "pooling=cls" in refusal(service.upload(embedder("last_hidden_state"), **OPTIONS), 422)
    assert "only serves text" in refusal(
        service.upload(embedder("logits"), **OPTIONS, max_length=9), 422
    )
    assert "state image" in refusal(service.upload(embedder("logits"), task="embed"), 422)
    files = {"model.onnx": embedder("pooler_output"), "config.json": {"model_type": "clip"}}
    with pytest.raises(Failure, match="CLIPVisionModelWithProjection"):
        chosen(tmp_path, files | PREPARED)
