"""Triton's own HTTP client, unchanged."""

import numpy as np
import pytest

from enginesmith.core.tensors import DATATYPES
from tests.support import models
from tests.support.packages import require
from tests.support.service import eventually, output

ROWS = np.array([[1, 4, 2, 3], [8, 5, 6, 8]], np.float32)


@pytest.fixture(scope="module")
def triton():
    return require("tritonclient.http")


@pytest.fixture
def client(triton, service):
    with triton.InferenceServerClient(f"127.0.0.1:{service.port}", concurrency=4) as connected:
        yield connected


@pytest.fixture(scope="module")
def doubler(shared_service):
    labels = [("labels", ("labels.txt", "ant\nbee\ncafé: au lait\ndog\n".encode()))]
    profiles = '{"one": {"x": {"min": [1, 4], "opt": [1, 4], "max": [1, 4]}},'
    profiles += '"many": {"x": {"min": [1, 4], "opt": [8, 4], "max": [16, 4]}}}'
    return shared_service.deploy(models.scale(), files=labels, profiles=profiles)["model"]


@pytest.fixture
def tensor(triton):
    def make(array, name="x", binary=True):
        made = triton.InferInput(name, array.shape, DATATYPES[array.dtype])
        return made.set_data_from_numpy(array, binary_data=binary)

    return make


def test_health_and_metadata(client, doubler):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(doubler)
    assert client.is_model_ready(doubler, "1")
    assert not client.is_model_ready(doubler, "2")
    assert not client.is_model_ready("absent")
    assert {"statistics", "classification"} < set(client.get_server_metadata()["extensions"])
    assert client.get_model_metadata(doubler) == {
        "name": doubler,
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 4]}],
    }
    config = client.get_model_config(doubler, "1")
    assert config["max_batch_size"] == 16
    assert (config["input"][0]["data_type"], config["input"][0]["dims"]) == ("TYPE_FP32", [4])
    assert config["instance_group"][0]["profile"] == ["one", "many"]
    assert "dynamic_batching" in config


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_json_and_binary_tensors(triton, client, tensor, doubler, binary_in, binary_out):
    wanted = [triton.InferRequestedOutput("y", binary_data=binary_out)]
    result = client.infer(doubler, [tensor(ROWS, binary=binary_in)], "1", wanted, request_id="é7")
    np.testing.assert_array_equal(result.as_numpy("y"), ROWS * 2, strict=True)
    assert result.get_response()["id"] == "é7"
    assert ("parameters" in result.get_output("y")) == binary_out


def test_mixed_tensors_in_any_order(triton, service, client, tensor):
    model = service.deploy(models.masked_sum())["model"]
    mask = np.array([[1, 0, 0, 1], [0, 1, 0, 0]])
    wanted = [triton.InferRequestedOutput("total"), triton.InferRequestedOutput("y", False)]
    for binary in (True, False):
        result = client.infer(model, [tensor(mask, "mask", binary), tensor(ROWS)], outputs=wanted)
        assert result.as_numpy("total").tolist() == [[8], [10]]
        assert result.as_numpy("y").tolist() == (ROWS * 2).tolist()


@pytest.mark.parametrize("sent", [None, "gzip", "deflate"])
@pytest.mark.parametrize("received", [None, "gzip", "deflate"])
def test_compression(client, tensor, doubler, sent, received):
    rows = np.random.default_rng(0).random((2500, 4), np.float32)
    result = client.infer(
        doubler,
        [tensor(rows)],
        request_compression_algorithm=sent,
        response_compression_algorithm=received,
    )
    np.testing.assert_array_equal(result.as_numpy("y"), rows * 2)


@pytest.mark.parametrize("binary", [True, False])
def test_classification_has_labels(triton, client, tensor, doubler, binary):
    wanted = [triton.InferRequestedOutput("y", binary_data=binary, class_count=3)]
    found = client.infer(doubler, [tensor(ROWS)], outputs=wanted).as_numpy("y")
    assert [[item.decode() if binary else item for item in row] for row in found] == [
        ["8.000000:1:bee", "6.000000:3:dog", "4.000000:2:café: au lait"],
        ["16.000000:0:ant", "16.000000:3:dog", "12.000000:2:café: au lait"],
    ]


def test_profile_priority_and_timeout(triton, client, tensor, doubler):
    inputs = [tensor(ROWS[:1])]
    for profile in ("one", "many"):
        result = client.infer(
            doubler, inputs, priority=1, timeout=60_000_000, parameters={"profile": profile}
        )
        assert result.get_response()["parameters"]["profile"] == profile
    with pytest.raises(triton.InferenceServerException, match=r"504.*not answered in time"):
        client.infer(doubler, inputs, timeout=1)


def test_what_is_not_supported_is_refused(triton, client, tensor, doubler):
    shared_input = triton.InferInput("x", [1, 4], "FP32").set_shared_memory("region", 16)
    shared_output = triton.InferRequestedOutput("y")
    shared_output.set_shared_memory("region", 16)
    for reason, attempt in [
        ("keeps no state", lambda: client.infer(doubler, [tensor(ROWS)], sequence_id=7)),
        ("Shared memory", lambda: client.infer(doubler, [shared_input])),
        ("Shared memory", lambda: client.infer(doubler, [tensor(ROWS)], outputs=[shared_output])),
        ("systemsharedmemory", lambda: client.register_system_shared_memory("a", "/a", 16)),
        ("cudasharedmemory", lambda: client.register_cuda_shared_memory("a", b"", 0, 16)),
        ("'trace' extension", lambda: client.get_trace_settings(doubler)),
        ("'logging' extension", client.get_log_settings),
        ("takes no 'config'", lambda: client.load_model(doubler, config="{}")),
        ("no model 'absent'", lambda: client.load_model("absent")),
        ("no model 'absent'", lambda: client.unload_model("absent")),
        ("no model 'absent'", lambda: client.get_inference_statistics("absent")),
        ("no version 9", lambda: client.get_inference_statistics(doubler, "9")),
    ]:
        with pytest.raises(triton.InferenceServerException, match=reason):
            attempt()


def test_statistics_count_rows_requests_and_runs(triton, service, client, tensor):
    model = service.deploy(models.scale())["model"]
    assert client.get_inference_statistics(model)["model_stats"][0]["inference_count"] == 0
    for rows in (ROWS, ROWS, ROWS[:1]):
        client.infer(model, [tensor(rows)])
    with pytest.raises(triton.InferenceServerException, match="outside its profile"):
        client.infer(model, [tensor(ROWS[:, :3])])

    (found,) = client.get_inference_statistics(model, "1")["model_stats"]
    assert (found["version"], found["inference_count"], found["execution_count"]) == ("1", 5, 3)
    times = found["inference_stats"]
    assert {part: time["count"] for part, time in times.items()} == {
        **dict.fromkeys(["success", "queue", "compute_input", "compute_infer"], 3),
        "compute_output": 3,
        "fail": 1,
        "cache_hit": 0,
        "cache_miss": 0,
    }
    assert times["success"]["ns"] > times["compute_infer"]["ns"] > 0
    runs = {batch["batch_size"]: batch["compute_infer"]["count"] for batch in found["batch_stats"]}
    assert runs == {1: 1, 2: 2}
    assert found["memory_usage"][0]["byte_size"] > 0
    assert model in [entry["name"] for entry in client.get_inference_statistics()["model_stats"]]


def test_unload_and_load(triton, service, client):
    model = service.deploy(models.scale(3))["model"]

    def listed():
        (entry,) = (e for e in client.get_model_repository_index() if e["name"] == model)
        return entry["version"], entry["state"], entry["reason"]

    def ready_names():
        index = service.http.post("/v2/repository/index", json={"ready": True}).json()
        return [entry["name"] for entry in index]

    client.unload_model(model)
    assert not client.is_model_ready(model)
    assert listed() == ("1", "UNAVAILABLE", "unloaded")
    assert model not in ready_names()
    eventually(
        lambda: all(e["model"] != model for e in service.http.get("/system").json()["engines"])
    )

    client.load_model(model)
    assert client.is_model_ready(model)
    assert listed() == ("1", "READY", "")
    assert model in ready_names()

    client.unload_model(model)
    assert output(service.infer(model, {"x": ROWS})).tolist() == (ROWS * 3).tolist()

    service.http.patch(f"/models/{model}", json={"keep_loaded": True})
    with pytest.raises(triton.InferenceServerException, match="kept loaded"):
        client.unload_model(model)
    service.http.delete(f"/models/{model}")


@pytest.mark.parametrize("binary", [True, False])
def test_strings(client, triton, tensor, repeater, binary):
    texts = ["", "a😀", "end\0"]
    sent = tensor(np.array([text.encode() for text in texts], object), "text", binary)
    wanted = [triton.InferRequestedOutput("y", binary_data=binary)]
    answer = client.infer(repeater, [sent], outputs=wanted).as_numpy("y").tolist()
    assert answer == [(text * 2).encode() if binary else text * 2 for text in texts]
    assert client.get_model_config(repeater)["input"][0]["data_type"] == "TYPE_STRING"
    assert client.get_model_metadata(repeater)["outputs"][0]["datatype"] == "BYTES"


@pytest.fixture(scope="module")
def repeater(shared_service):
    return shared_service.deploy(models.repeating())["model"]
