"""A request in a reference cycle keeps its body, and its shared memory, until a full collection."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from benchmarks.wire import Binary
from tests.support import text
from tests.support.models import scale
from tests.support.operations import NO_GPU, ONES
from tests.support.pictures import colour_classifier, plain, send_pictures
from tests.support.service import Service, eventually

REPEATS = 30


def binary(server, rows):
    path, body, headers = Binary("scale", "y").encode({"x": np.ones((rows, 4), np.float32)})
    return server.http.post(path, content=body, headers=headers)


def embed(server, texts):
    return server.http.post("/v1/embeddings", json={"model": "text", "input": texts})


REQUESTS = {
    "json": (200, lambda server: server.infer("scale", ONES)),
    "binary": (200, lambda server: binary(server, 1)),
    "split": (200, lambda server: binary(server, 100)),
    "picture": (200, lambda server: send_pictures(server, "colours", plain("red"), top_k=1)),
    "sentence": (200, lambda server: embed(server, "a cat")),
    "sentences": (200, lambda server: embed(server, text.sentences(20))),
    "wrong shape": (422, lambda server: server.infer("scale", {"x": [[1]]})),
    "damaged picture": (422, lambda server: send_pictures(server, "colours", plain("red")[:50])),
    "too late": (504, lambda server: server.infer("scale", ONES, timeout_ms=0.001)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    paths = [str(Path(__file__).with_name("no_collector")), os.environ.get("PYTHONPATH")]
    environment = NO_GPU | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with Service(tmp_path_factory.mktemp("garbage"), environment=environment) as running:
        running.deploy(scale(), name="scale")
        running.deploy(colour_classifier(), name="colours", image="imagenet")
        running.deploy(text.encoder(), name="text", task="embed", files=[text.tokenizer_part()])
        yield running


def collect(server, process):
    start = len(server.log)
    process.send_signal(signal.SIGUSR1)
    return eventually(lambda: re.search(r"garbage: (\d+) .*\n", server.log[start:]))


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_request_leaves_nothing_to_the_collector(server, kind):
    status, send = REQUESTS[kind]
    processes = [*server.children("api.main"), server.runner("scale")]
    send(server)
    for process in processes:
        collect(server, process)
    assert [send(server).status_code for _ in range(REPEATS)] == [status] * REPEATS
    for process in processes:
        found = collect(server, process)
        assert int(found[1]) < REPEATS, found[0]
