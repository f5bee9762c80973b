"""Strings as inputs and outputs, and scikit-learn's classifiers."""

import json
import struct

import numpy as np
import pytest

from tests.cli.test_commands import run_on
from tests.support import models
from tests.support.batches import together
from tests.support.service import npy, npz, output, refusal

TEXTS = ["", "a😀", "in\0side", "end\0", "NaN", '[1, "2"]']
DOUBLED = [text * 2 for text in TEXTS]


@pytest.fixture(scope="module")
def repeater(shared_service):
    sample = [("sample", ("sample.npz", npz(text=np.array(["one", "twö"]))))]
    build = shared_service.deploy(models.repeating(), dims="N=1:2:4", files=sample)
    assert build["verification"]["passed"]
    assert [one["datatype"] for one in (*build["inputs"], *build["outputs"])] == ["BYTES"] * 2
    return build["model"]


def strings(response, name="y"):
    assert response.status_code == 200, response.text
    return response.json()["outputs"][name]["data"]


def form(service, model, array, **options):
    files = [("text", ("text.npy", npy(array)))]
    return service.http.post("/infer", data={"model": model}, files=files, **options)


@pytest.mark.parametrize("more", ["", "x" * 40_000], ids=["small", "large"])
def test_any_text_comes_through_json_and_a_split(service, repeater, more):
    texts = [*TEXTS[:-1], more]
    assert strings(service.infer(repeater, {"text": texts})) == [text * 2 for text in texts]


def test_files_and_the_command_line(service, repeater):
    arrays, _ = service.infer_arrays(repeater, {"text": np.array(TEXTS[:3])})
    assert arrays["y"].tolist() == DOUBLED[:3]
    assert strings(form(service, repeater, np.array(["é".encode()]))) == ["éé"]
    assert "'[b][b]'" in run_on(service.url, "infer", repeater, '["[b]"]').stdout


def test_what_is_not_text_is_refused(service, repeater):
    for wrong in ([1], [None], ["a", True], [1] * 20_000):
        assert "strings" in refusal(service.infer(repeater, {"text": wrong}), 422, "wrong_type")
    for array in (np.array([b"\xff"]), np.array(["\ud800"]), np.array([2**30], "<u4").view("<U1")):
        assert "not valid Unicode" in refusal(form(service, repeater, array), 422, "wrong_type")
    for text in (b"\xff", rb"\ud800"):
        body = b'{"model": "%s", "inputs": {"text": ["%s"]}}' % (repeater.encode(), text)
        refusal(service.http.post("/infer", content=body), 422, "invalid_json")
    as_npz = {"Accept": "application/x-npz"}
    body = {"model": repeater, "inputs": {"text": ["end\0"]}}
    assert "NUL" in refusal(service.http.post("/infer", json=body, headers=as_npz), 422)


@pytest.mark.parametrize(
    ("count", "data", "words"),
    [
        (1, struct.pack("<I", 1) + b"\xff", "not valid Unicode"),
        (1, struct.pack("<I", 9) + b"a", "end within string 0"),
        (2, struct.pack("<I", 1) + b"a", "end within string 1"),
        (1, struct.pack("<I", 1) + b"ab", "1 bytes are left"),
        (2**30, b"", "Send fewer"),
    ],
)
def test_broken_binary_strings(service, repeater, count, data, words):
    tensor = {"name": "text", "datatype": "BYTES", "shape": [count]}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    headers = {"Inference-Header-Content-Length": str(len(head))}
    path = f"/v2/models/{repeater}/infer"
    reply = service.http.post(path, content=head.encode() + data, headers=headers)
    assert words in refusal(reply, 422)


def test_a_text_classifier_is_batched_and_names_its_classes(service):
    build = service.deploy(models.word_classifier())
    repairs = [one["code"] for one in build["findings"] if one["repaired"]]
    assert repairs == ["zipmap_removed", "locale_replaced"]
    assert build["labels"] == {"output_probability": 2}
    texts = ["GOOD, good and not bad", "bad", "", "😀"]
    replies = together(service, build["model"], [{"inputs": {"text": [text]}} for text in texts])
    assert [reply.json()["batch_size"] for reply in replies] == [4] * 4
    scores = [output(reply, "output_probability").tolist() for reply in replies]
    assert scores == [[[1, 2]], [[1, 0]], [[0, 0]], [[0, 0]]]
    assert [strings(reply, "output_label") for reply in replies[:2]] == [["glad"], ["sad"]]
    assert strings(service.infer(build["model"], {"text": [""]}), "output_probability") == [[0, 0]]
    ranked = service.infer(build["model"], {"text": ["good"]}, top_k=1).json()["outputs"]
    assert ranked["output_probability"]["classes"] == [[{"index": 1, "label": "glad", "score": 1}]]
