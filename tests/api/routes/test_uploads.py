"""POST /models: what is stored, what is refused, and the first cases of tests/cases."""

import hashlib
import io
import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.models import scale
from tests.support.operations import (
    begin_upload,
    factor_of,
    require_rtx,
    scratch_folders,
    stored_blobs,
    with_weights_at,
)
from tests.support.service import eventually, output, refusal, unique_name

CASES = Path(__file__).parents[2] / "cases"
FIRST_CASES = json.loads((CASES / "cases.json").read_text())[:8]


def test_an_upload_is_acknowledged_then_built(each_service):
    name, content = unique_name(), scale().SerializeToString()
    response = each_service.upload(content, name=name, wait=False)
    assert response.status_code == 202
    queued = response.json()["build"]
    assert response.headers["location"] == f"/builds/{queued['id']}"
    assert (response.json()["name"], response.json()["version"]) == (name, 1)
    assert (queued["state"], queued["engine"], queued["finished_at"]) == ("queued", None, None)

    build = each_service.finished(queued["id"])
    assert (build["state"], build["backend"], build["error"]) == ("succeeded", "onnxruntime", None)
    assert build["progress"] == {"phase": "done", "fraction": 1.0}
    assert build["verification"]["passed"] is True
    assert build["profiles"]["default"]["x"] == {"min": [1, 4], "opt": [8, 4], "max": [2048, 4]}
    times = [datetime.fromisoformat(build[f"{t}_at"]) for t in ("created", "started", "finished")]
    assert times == sorted(times)
    assert {time.utcoffset() for time in times} == {timedelta(0)}
    stored = each_service.http.get(f"/models/{name}/versions/1").json()["file"]
    assert stored == {"sha256": hashlib.sha256(content).hexdigest(), "bytes": len(content)}


def test_the_name_defaults_to_the_file_s_stem_made_valid(service):
    name = unique_name()
    files = {"file": (f"C:\\exports\\{name} (né).v2.onnx", scale().SerializeToString())}
    assert service.http.post("/models", files=files).json()["name"] == f"{name}-ne-.v2"


def test_external_weights_are_matched_by_file_name(each_service):
    weights = np.arange(4, dtype=np.float32)
    files = [("data", ("w.bin", weights.tobytes()))]
    build = each_service.deploy(with_weights_at("parts/w.bin"), files=files)
    assert output(each_service.infer(build["model"], {"x": [[1] * 4]})).tolist() == [[1, 2, 3, 4]]
    whole = onnx.load(io.BytesIO(each_service.http.get(f"/builds/{build['id']}/onnx").content))
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(whole.graph.initializer[0]), weights)


@pytest.mark.parametrize(
    ("model", "fields", "code", "words"),
    [
        (b"<!DOCTYPE html><html>Sign in</html>", {}, None, "web page"),
        (scale(), {"name": "../up"}, "invalid_name", "letters, digits"),
        (scale(), {"precison": "fp16"}, "invalid_option", "precision"),
        (scale(), {"dims": "N=1:2:4", "opt_shapes": "x:4x4"}, "invalid_option", "Keep one"),
        (with_weights_at("w.bin"), {}, "external_data_missing", "w.bin"),
        (
            with_weights_at("../w.bin"),
            {"files": [("data", ("w.bin", bytes(16)))]},
            "external_data_outside",
            "../w.bin",
        ),
    ],
    ids=["page", "name", "typo", "contradiction", "no weights", "weights outside"],
)
def test_a_refused_upload_stores_nothing(service, model, fields, code, words):
    name, before = unique_name(), stored_blobs(service)
    assert words in refusal(service.upload(model, **{"name": name} | fields), 422, code)
    refusal(service.http.get(f"/models/{name}"), 404, "unknown_model")
    assert stored_blobs(service) <= before
    assert not list(service.data_dir.glob("tmp/upload-*"))


def test_a_form_without_a_file_says_how_to_send_one(service):
    assert "curl -F file=@" in refusal(service.http.post("/models", json={}), 422)
    assert "@" in refusal(service.http.post("/models", files={"file": (None, "a.onnx")}), 422)


def test_a_dropped_upload_leaves_nothing(service):
    with begin_upload(service):
        eventually(lambda: list(service.data_dir.glob("tmp/upload-*/*")))
    eventually(lambda: not scratch_folders(service))


def test_a_failed_build_names_the_node_and_leaves_the_old_version_serving(each_service):
    name = each_service.deploy(scale())["model"]
    response = each_service.upload(CASES / "custom_op.onnx", name=name)
    error, build = refusal(response, 422, "build_failed"), response.json()["build"]
    assert (build["version"], build["state"], build["error"]) == (2, "failed", error)
    nodes = {node.name for node in onnx.load(CASES / "custom_op.onnx").graph.node}
    assert build["findings"][0]["node"] in nodes
    assert each_service.http.get(f"/models/{name}").json()["live_version"] == 1
    assert factor_of(each_service, name) == 2
    refusal(each_service.infer(name, {"x": [1]}, version=2), 409, "build_failed")
    refusal(each_service.http.get(f"/builds/{build['id']}/engine"), 409, "build_failed")
    pin = each_service.http.patch(f"/models/{name}", json={"live_version": 2})
    refusal(pin, 409, "not_built")


@pytest.mark.parametrize("case", FIRST_CASES, ids=lambda case: case["name"])
def test_the_first_cases_end_as_stated(service, case):
    require_rtx()
    profiles = json.dumps({"default": case["profile"]}) if "profile" in case else None
    response = service.upload(CASES / f"{case['name']}.onnx", backend="tensorrt", profiles=profiles)
    if case["expect"] == "refused" or (case["expect"] == "either" and response.is_error):
        error = refusal(response, 422)
        assert [word for word in case["mentions"] if word not in error] == []
        return
    assert response.status_code == 201, response.text
    build = response.json()["build"]
    assert [spec["name"] for spec in build["inputs"]] == list(case["shapes"])
    for name, shape in case["shapes"].items():
        bounds = build["profiles"]["default"][name]
        assert (np.clip(shape, bounds["min"], bounds["max"]) == shape).all()
    assert build["engine"]["bytes"] > 0
