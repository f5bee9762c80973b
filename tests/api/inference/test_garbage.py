"""A request in a reference cycle keeps its body, and its shared memory, until a full collection."""

import os
import re
import signal
import socket
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.wire import Binary
from tests.support import text
from tests.support.detectors import scene, yolo
from tests.support.models import accumulator, scale
from tests.support.operations import NO_GPU, ONES, begin_request
from tests.support.pictures import colour_classifier, plain, send_pictures
from tests.support.service import GRPC_DIRECT, Service, eventually

REPEATS = 30
# Small objects that grpcio itself leaves of each call.
GRPC_LEAVES = 5


def binary(server, rows, model="scale", width=4):
    path, body, headers = Binary(model, "y").encode({"x": np.ones((rows, width), np.float32)})
    return server.http.post(path, content=body, headers=headers)


def embed(server, texts):
    return server.http.post("/v1/embeddings", json={"model": "text", "input": texts})


def step(server, **options):
    return server.infer("total", {"x": [[1, 2]]}, sequence_id="one", **options)


def message(model="scale", width=4):
    given = {"name": "x", "datatype": "FP32", "shape": [1, width]}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[given], raw_input_contents=[bytes(4 * width)]
    )


REQUESTS = {
    "json": (200, lambda server: server.infer("scale", ONES)),
    "binary": (200, lambda server: binary(server, 1)),
    "split": (200, lambda server: binary(server, 100)),
    "picture": (200, lambda server: send_pictures(server, "colours", plain("red"), top_k=1)),
    "sentence": (200, lambda server: embed(server, "a cat")),
    "sentences": (200, lambda server: embed(server, text.sentences(20))),
    "TEI": (200, lambda server: server.http.post("/tei/text/embed", json={"inputs": "a cat"})),
    "boxes": (200, lambda server: send_pictures(server, "boxes", scene((80, 60)), name="images")),
    "step": (200, lambda server: step(server, sequence_start=True, sequence_end=True)),
    "lost sequence": (409, step),
    "no such model": (404, lambda server: binary(server, 1, "nobody")),
    "empty text": (422, lambda server: embed(server, [])),
    "wrong task": (422, lambda server: server.http.post("/tei/text/predict", json={"inputs": "a"})),
    "wrong binary shape": (422, lambda server: binary(server, 1, width=5)),
    "wrong shape": (422, lambda server: server.infer("scale", {"x": [[1]]})),
    "damaged picture": (422, lambda server: send_pictures(server, "colours", plain("red")[:50])),
    "too late": (504, lambda server: server.infer("scale", ONES, timeout_ms=0.001)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    paths = [str(Path(__file__).with_name("no_collector")), os.environ.get("PYTHONPATH")]
    environment = NO_GPU | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    folder = tmp_path_factory.mktemp("garbage")
    with Service(folder, "--grpc-port", "0", environment=environment) as running:
        running.deploy(accumulator(), name="total", state="total=next_total")
        running.deploy(yolo(), name="boxes", task="detect")
        running.deploy(scale(), name="scale", dims="N=1:8:32")
        running.deploy(colour_classifier(), name="colours", image="imagenet")
        running.deploy(text.encoder(), name="text", task="embed", files=[text.tokenizer_part()])
        yield running


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.grpc, GRPC_DIRECT) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def collect(server, process):
    start = len(server.log)
    process.send_signal(signal.SIGUSR1)
    return eventually(lambda: re.search(r"garbage: (\d+) .*\n", server.log[start:]))


def require_no_garbage(server, send, outcome, allowed=0):
    processes = [*server.children("api.main"), server.runner("scale")]
    send()
    for process in processes:
        collect(server, process)
    assert [send() for _ in range(REPEATS)] == [outcome] * REPEATS
    for process in processes:
        found = collect(server, process)
        assert int(found[1]) < REPEATS * (allowed + 1), found[0]


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_request_leaves_nothing_to_the_collector(server, kind):
    status, send = REQUESTS[kind]
    require_no_garbage(server, lambda: send(server).status_code, status)


def test_neither_does_one_whose_client_hangs_up(server):
    def send():
        with begin_request(server, "/infer", "application/json", 2**20, b"{") as connection:
            connection.shutdown(socket.SHUT_WR)
            return connection.recv(1024)

    require_no_garbage(server, send, b"")


@pytest.mark.parametrize(
    ("sent", "status"),
    [(message(), "OK"), (message(width=5), "INVALID_ARGUMENT"), (message("nobody"), "NOT_FOUND")],
    ids=["answered", "wrong shape", "no such model"],
)
def test_neither_does_one_by_grpc(server, stub, sent, status):
    def send():
        return stub.ModelInfer.future(sent).code().name

    require_no_garbage(server, send, status, GRPC_LEAVES)


def test_neither_does_a_stream(server, stub):
    def send():
        replies = stub.ModelStreamInfer(iter([message(), message(width=5)]))
        return [bool(reply.error_message) for reply in replies]

    require_no_garbage(server, send, [False, True], GRPC_LEAVES)
