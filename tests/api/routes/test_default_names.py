"""Unrelated files do not become one model because their names say nothing."""

import random

import onnx
import pytest

from enginesmith import Client
from enginesmith.client import Conflict
from enginesmith.core.default_names import default_name, is_vague
from tests.cli.test_commands import run_on
from tests.support.models import graph, scale
from tests.support.operations import factor_of
from tests.support.service import refusal


def vague_name():
    """Returns one that no other test has, as the service is shared."""
    return f"model_{random.randrange(10**12)}"


def upload(service, file_name, model, **fields):
    files = {"file": (file_name, model.SerializeToString())}
    return service.http.post("/models?wait=true", files=files, data=fields)


@pytest.mark.parametrize(
    ("stem", "name", "vague"),
    [
        ("Model", "Model", True),
        ("model (1)", "model-1", True),
        ("bestModel", "bestModel", True),
        ("modelV2", "modelV2", True),
        ("model_trt_fp16", "model_trt_fp16", True),
        ("Untitled", "Untitled", True),
        ("convnet", "convnet", False),
        ("box", "box", False),
        ("model_q4f16", "model_q4f16", True),
        ("decoder_model_merged", "decoder_model_merged", True),
        ("best", "best", True),
        ("v2", "v2", True),
        ("模型", "model", True),
        ("排序-bert", "bert", True),
        ("ranker" * 11, ("ranker" * 11)[:64], True),
        ("café", "cafe", False),
        ("classifier", "classifier", False),
        ("resnet50", "resnet50", False),
        ("t5", "t5", False),
        ("spam_model_fp16", "spam_model_fp16", False),
    ],
)
def test_which_names_say_nothing(stem, name, vague):
    assert (default_name(stem), is_vague(stem)) == (name, vague)


def test_another_file_under_a_vague_name_is_refused(each_service):
    service, name = each_service, vague_name()
    assert upload(service, f"ranker/{name}.onnx", scale(2)).json()["name"] == name
    for file_name in (f"spam/{name}.onnx", f"模型{name}.onnx"):
        assert f"'{name}'" in refusal(upload(service, file_name, scale(3)), 409, "name_needed")
    assert factor_of(service, name) == 2
    assert upload(service, f"{name}.onnx", scale(2), batching="off").json()["version"] == 2
    assert upload(service, f"{name}.onnx", scale(3), name=name).json()["version"] == 3


def test_a_telling_name_or_one_that_never_built_takes_another_file(service):
    telling, vague = f"ranker-{vague_name()}.onnx", f"{vague_name()}.onnx"
    upload(service, telling, scale(2))
    assert upload(service, telling, scale(3)).json()["version"] == 2
    unknown = graph("g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")
    unknown.graph.node[0].op_type = "Unheard"
    refusal(upload(service, vague, unknown), 422, "build_failed")
    assert upload(service, vague, scale(3)).status_code == 201


def test_the_client_and_the_command_are_refused_alike(service, tmp_path):
    name = vague_name()
    ranker, spam = tmp_path / "ranker" / name, tmp_path / "spam" / name
    for factor, folder in ((2, ranker), (3, spam)):
        folder.mkdir(parents=True)
        onnx.save(scale(factor), folder / f"{name}.onnx")
    for version in (1, 2):
        assert run_on(service.url, "upload", ranker, "--json")["version"] == version
    for source in (spam, spam / f"{name}.onnx"):
        assert "--name" in run_on(service.url, "upload", source, status=1).stderr
    with Client(service.url, trust_env=False) as client, pytest.raises(Conflict, match="name"):
        client.upload(spam / f"{name}.onnx")
    assert factor_of(service, name) == 2
