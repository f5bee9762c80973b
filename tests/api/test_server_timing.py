"""Every inference reply accounts for its time, and a header's plan never outlives its truth."""

import re
import time

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.wire import Binary
from tests.support import text
from tests.support.models import graph, scale
from tests.support.operations import NO_GPU, ONES
from tests.support.service import GRPC_DIRECT, Service, npy, refusal

WARM = ["read", "prepare", "queue", "compute", "encode"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timing")
    with Service(folder, "--grpc-port", "0", environment=NO_GPU) as running:
        running.deploy(scale(), name="double")
        running.deploy(text.encoder(), name="text", task="embed", files=[text.tokenizer_part()])
        yield running


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.grpc, GRPC_DIRECT) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def stages(timing):
    pairs = [re.fullmatch(r"(\w+);dur=(\d+\.\d{3})", one).groups() for one in timing.split(", ")]
    return {name: float(milliseconds) for name, milliseconds in pairs}


def binary(server, array, model="double"):
    path, body, headers = Binary(model, "y").encode({"x": array})
    return server.http.post(path, content=body, headers=headers)


def message(array, **fields):
    given = {"name": "x", "datatype": "FP32", "shape": array.shape}
    fields |= {"inputs": [given], "raw_input_contents": [array.tobytes()]}
    return service_pb2.ModelInferRequest(model_name="double", **fields)


def test_each_protocol_names_its_stages_and_they_fit_the_clients_time(server):
    rows, post = np.ones((1, 4), np.float32), server.http.post
    as_npz = {"data": {"model": "double"}, "headers": {"Accept": "application/x-npz"}}
    for send in (
        lambda: server.infer("double", ONES),
        lambda: post("/infer", files={"x": npy(rows)}, **as_npz),
        lambda: binary(server, rows),
        lambda: binary(server, np.ones((5000, 4), np.float32)),  # In several runs.
        lambda: post("/v1/embeddings", json={"model": "text", "input": "a cat"}),
        lambda: post("/tei/text/embed", json={"inputs": "a cat"}),
    ):
        started, response = time.monotonic(), send()
        found = stages(response.raise_for_status().headers["server-timing"])
        assert list(found) == WARM
        assert sum(found.values()) < (time.monotonic() - started) * 1000


def test_a_wait_for_a_load_is_its_own_stage(server):
    server.http.post("/v2/repository/models/double/unload").raise_for_status()
    found = stages(server.infer("double", ONES).headers["server-timing"])
    assert list(found) == ["read", "load", *WARM[1:]]


def test_a_refusal_tells_how_far_it_got(server):
    wrong = server.infer("double", {"x": [[1]]})
    assert list(stages(wrong.headers["server-timing"])) == ["read", "prepare"]
    runner = server.runner("double")
    runner.suspend()
    try:
        late = server.infer("double", ONES, timeout_ms=50)
    finally:
        runner.resume()
    refusal(late, 504)
    found = stages(late.headers["server-timing"])
    assert "compute" not in found
    assert sum(found.values()) >= 49.99
    assert "server-timing" not in server.http.get("/models").headers


def test_grpc_has_them_in_a_parameter_or_a_trailer(stub):
    right, wrong = (message(np.ones((1, width), np.float32)) for width in (4, 5))
    streamed, failed = (one.infer_response for one in stub.ModelStreamInfer(iter([right, wrong])))
    for reply, names in ((stub.ModelInfer(right), WARM), (streamed, WARM), (failed, WARM[:2])):
        assert list(stages(reply.parameters["server_timing"].string_param)) == names
    trailers = dict(stub.ModelInfer.future(wrong).trailing_metadata())
    assert list(stages(trailers["server-timing"])) == WARM[:2]


def test_a_repeated_header_gets_its_own_values_and_checks(server, stub):
    for value in (1, 2):
        rows = np.full((1, 4), value, np.float32)
        assert binary(server, rows).content.endswith((2 * rows).tobytes())
        reply = stub.ModelInfer(message(rows, id="same"))
        assert (reply.id, reply.raw_output_contents) == ("same", [(2 * rows).tobytes()])
    path, body, headers = Binary("double", "y").encode({"x": rows})
    refusal(server.http.post(path, content=body[:-1], headers=headers), 422, "invalid_binary_data")
    short = message(rows, id="same")
    short.raw_input_contents[0] = bytes(12)
    assert stub.ModelInfer.future(short).code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_repeated_header_is_checked_against_a_new_version(server):
    rows = np.ones((1, 4), np.float32)
    server.deploy(scale(), name="changing")
    assert binary(server, rows, "changing").status_code == 200
    server.deploy(graph("g (int32[N, 4] x) => (int32[N, 4] y) { y = Neg(x) }"), name="changing")
    refusal(binary(server, rows, "changing"), 422, "wrong_type")
