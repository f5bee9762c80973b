"""For tests of builds, faults and lifecycle: steady load, held builds and stored files."""

import importlib.util
import itertools
import socket
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.support import missing
from tests.support.models import graph
from tests.support.service import eventually, output

# So that these tests give the same results on every machine.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ONES = {"x": [[1, 1, 1, 1]]}


def require_binding(binding):
    if binding == "pycuda" and not importlib.util.find_spec("pycuda"):
        pytest.skip("pycuda is not installed")


def require_rtx():
    if not importlib.util.find_spec("tensorrt_rtx"):
        missing("TensorRT-RTX is not installed")


def with_weights_at(location):
    """y = x + w"""
    model = graph("g (float[N, 4] x) => (float[N, 4] y) { y = Add(x, w) }")
    weights = model.graph.initializer.add(name="w", data_type=1, dims=[4], data_location=1)
    weights.external_data.add(key="location", value=location)
    return model


def endless():
    """A loop that no build will see the end of."""
    return graph("""
        g (float[1] x) => (float[1] y) <bool go = {1}, int64 trips = {1000000000000}> {
            y = Loop(trips, go, x) <body = step (int64 i, bool on, float[1] a)
                => (bool still, float[1] b) {
                    still = Identity(on)
                    b = Sin(a)
                }>
        }""")


@contextmanager
def held_build(service):
    """A build that runs until it is ended, since its model does. It holds the CPU's slot."""
    build = service.upload(endless(), wait=False).json()["build"]
    try:
        eventually(lambda: "Checking the model" in log_of(service, build))
        yield build
    finally:
        service.http.post(f"/builds/{build['id']}/cancel")


def frozen_child(process):
    """Of the build that a worker takes next, which then cannot end."""
    child = eventually(lambda: process.children("steps.main"))[0]
    child.suspend()
    return child


def log_of(service, build):
    return service.http.get(f"/builds/{build['id']}/logs").text


def factor_of(service, name, **options):
    """Of the `scale` model that answers."""
    return output(service.infer(name, ONES, **options))[0, 0]


def serving(service, name, version=1):
    return service.http.get(f"/models/{name}/versions/{version}").json()["serving"]


def blob_path(service, blob):
    return service.data_dir / "blobs" / blob["sha256"][:2] / blob["sha256"]


def stored_blobs(service):
    return {path.name for path in service.data_dir.glob("blobs/*/*")}


def scratch_folders(service):
    """But for the supervisor's own."""
    return [path for path in service.data_dir.glob("tmp/*") if not path.name.startswith("serve-")]


def corrupt(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        # Its sockets stay open until its last thread has ended.
        has_ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return has_ended or not process.is_running()
    return True


def begin_request(service, path, content_type, length, start=b""):
    """A connection that has sent a POST's head, and `start` of its body."""
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=120)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {service.key}\r\n"
        f"Content-Type: {content_type}\r\nContent-Length: {length}\r\n\r\n".encode()
        + start
    )
    return connection


def begin_upload(service, length=2**24, sent=2**21):
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.onnx"\r\n\r\n'
    form = "multipart/form-data; boundary=b"
    return begin_request(service, "/models", form, length, head + bytes(sent))


class Load:
    """Clients of a `scale` model whose version v multiplies by v + 1. No two send equal values."""

    def __init__(self, service, name, clients=4):
        self._service = service
        self._name = name
        self._numbers = itertools.count(1)
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run) for _ in range(clients)]
        self._lock = threading.Lock()
        self.versions = Counter()
        # By error code, or "disconnected".
        self.failures = Counter()
        self.wrong = []

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def wait_for_answers(self, version=1, count=20):
        target = self.versions[version] + count
        eventually(lambda: self.versions[version] >= target)

    def _run(self):
        with self._service.client() as client:
            while not self._stopping.wait(0.02):
                number = next(self._numbers)
                rows = [[number, -number, row, 1] for row in range(1 + number % 3)]
                try:
                    response = self._service.infer(self._name, {"x": rows}, client)
                except httpx.TransportError:
                    response = None
                with self._lock:
                    self._judge(rows, response)

    def _judge(self, rows, response):
        if response is None or response.status_code != 200:
            self.failures[response.json()["code"] if response else "disconnected"] += 1
            return
        version = response.json()["version"]
        self.versions[version] += 1
        if output(response).tolist() != [[v * (version + 1) for v in row] for row in rows]:
            self.wrong.append((rows, response.text))
