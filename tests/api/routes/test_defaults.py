"""Inputs with a stored default can be sent, or left out."""

import numpy as np
import pytest

from tests.cli.test_commands import run_on
from tests.support import models
from tests.support.batches import together
from tests.support.service import npz, output, refusal

X = [[1, 2], [3, 4]]


@pytest.fixture(scope="module")
def built(shared_service):
    return shared_service.deploy(models.with_defaults())


def test_the_build_and_the_configuration_say_what_is_optional(service, built):
    described = [(one["name"], one["optional"], one["batch_axis"]) for one in built["inputs"]]
    assert described == [("x", False, 0), ("gain", True, None), ("state", True, 0)]
    assert built["verification"]["passed"]
    config = service.http.get(f"/v2/models/{built['model']}/config").json()
    assert [one["optional"] for one in config["input"]] == [False, True, True]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({}, [[12, 24], [16, 28]]),
        ({"gain": -1}, [[9, 18], [7, 16]]),
        ({"state": [[0, 0], [1, 1]]}, [[2, 4], [7, 9]]),
    ],
)
def test_each_way_to_ask(service, built, sent, expected):
    name, inputs = built["model"], {"x": X, **sent}
    arrays = {key: np.array(value, np.float32) for key, value in inputs.items()}
    assert output(service.infer(name, inputs)).tolist() == expected
    assert service.infer_arrays(name, arrays)[0]["y"].tolist() == expected
    tensors = [
        {"name": key, "datatype": "FP32", "shape": array.shape, "data": array.ravel().tolist()}
        for key, array in arrays.items()
    ]
    reply = service.http.post(f"/v2/models/{name}/infer", json={"inputs": tensors}).json()
    assert reply["outputs"][0]["data"] == np.ravel(expected).tolist()
    words = [str(X), *(f"{key}={value}" for key, value in sent.items())]
    assert run_on(service.url, "infer", name, *words, "--json")["outputs"]["y"]["data"] == expected


def test_a_required_input_is_still_required(service, built):
    message = refusal(service.infer(built["model"], {"gain": 1}), 422, "missing_input")
    assert message.startswith("Input 'x' is missing")
    assert "'gain' (optional, FP32 [])" in message


def test_only_requests_with_one_value_share_a_run(service, built):
    extras = [{}, {"gain": 3}, {"gain": 2, "state": [[0, 0]]}, {"gain": 3}, {"gain": 5}]
    requests = [{"inputs": {"x": [[1, 1]], **extra}} for extra in extras]
    replies = together(service, built["model"], requests)
    answers = [output(reply)[0].tolist() for reply in replies]
    assert answers == [[12, 22], [13, 23], [2, 2], [13, 23], [15, 25]]
    assert [reply.json()["batch_size"] for reply in replies] == [2, 2, 2, 2, 1]


def test_a_sample_may_lack_them_and_a_refit_brings_new_ones(service):
    sample = [("sample", ("sample.npz", npz(x=np.ones((5, 2), np.float32))))]
    name = service.deploy(models.with_defaults(), refit="true", files=sample)["model"]
    service.deploy(models.with_defaults(gain=7), path=f"/models/{name}/refit")
    assert output(service.infer(name, {"x": [[1, 1]]})).tolist() == [[17, 27]]
