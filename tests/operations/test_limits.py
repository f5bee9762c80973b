"""Past each limit comes a refusal, before the rest of the request is read."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.batches import receive
from tests.support.models import scale
from tests.support.operations import (
    NO_GPU,
    begin_request,
    begin_upload,
    held_build,
    scratch_folders,
)
from tests.support.service import Service, eventually, npy, refusal

MIB = 2**20
WIDTH = 2**16
QUEUE = 4


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    with Service(
        tmp_path_factory.mktemp("tight"),
        max_upload_bytes=MIB,
        max_request_bytes=4 * MIB,
        max_queue=QUEUE,
        max_queue_bytes=7 * MIB,
        max_queued_builds=1,
        request_timeout_ms=600_000,
        stall_seconds=600,
        allowed_hosts="*.Models.example",
        environment=NO_GPU,
    ) as running:
        running.deploy(scale(shape=f"N, {WIDTH}"), name="wide", dims="N=1:2:12")
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    folder = tmp_path_factory.mktemp("impatient")
    with Service(folder, "--no-builder", request_timeout_ms=200) as running:
        yield running


def test_a_declared_length_is_refused_at_once(tight):
    with begin_upload(tight, length=MIB + 1, sent=0) as connection:
        assert "ENGINESMITH_MAX_UPLOAD_BYTES" in refusal(receive(connection), 413)
    for path in ("/infer", "/v2/models/wide/infer"):
        with begin_request(tight, path, "application/json", 4 * MIB + 1) as connection:
            assert "ENGINESMITH_MAX_REQUEST_BYTES" in refusal(receive(connection), 413)
    with begin_request(tight, "/models/wide/versions/1/builds", "text/json", MIB + 1) as connection:
        assert str(MIB) in refusal(receive(connection), 413)


@pytest.mark.parametrize("path", ["/models", "/infer", "/v2/models/wide/infer"])
def test_a_body_of_undeclared_length_is_counted(tight, path):
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.onnx"\r\n\r\n'
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    refusal(tight.http.post(path, content=iter([head, *[bytes(MIB)] * 5]), headers=form), 413)
    assert not scratch_folders(tight)


def test_a_body_counts_as_decompressed(tight):
    packed, headers = gzip.compress(b" " * 5 * MIB), {"Content-Encoding": "gzip"}
    refusal(tight.http.post("/v2/models/wide/infer", content=packed, headers=headers), 413)


@pytest.mark.parametrize(
    "path", ["/infer", "/v2/models/wide/infer", "/models/wide/versions/1/builds"]
)
def test_deep_json_is_refused(tight, path):
    response = tight.http.post(path, content=b'{"inputs":' + b"[" * 10**5 + b"]" * 10**5 + b"}")
    assert "deep" in refusal(response, 422, "invalid_json")


def test_a_huge_shape_allocates_nothing(tight):
    refusal(tight.infer("wide", {"x": {"shape": [2**30, WIDTH], "data": [1]}}), 422)


def test_a_full_build_queue_refuses_before_the_upload(tight):
    with held_build(tight) as running:
        again = f"/models/{running['model']}/versions/1/builds"
        queued = tight.http.post(again).json()["build"]
        refusal(tight.http.post(again), 429, "queue_full")
        with begin_upload(tight, length=MIB, sent=0) as connection:
            assert receive(connection).headers["retry-after"]
        tight.http.post(f"/builds/{queued['id']}/cancel")


@pytest.mark.parametrize(
    ("rows", "words"), [(1, "requests already wait"), (12, "request data")], ids=["count", "bytes"]
)
def test_overload_gives_429_at_bounded_memory(tight, rows, words):
    (api,), runner = tight.children("api.main"), tight.runner("wide")
    files = {"x": ("x.npy", npy(np.ones((rows, WIDTH), np.float32)))}
    request = {
        "data": {"model": "wide"},
        "files": files,
        "headers": {"Accept": "application/x-npz"},
    }
    before = api.memory_info().rss
    with ThreadPoolExecutor(2 * QUEUE) as pool:
        runner.suspend()
        try:
            sent = [pool.submit(tight.http.post, "/infer", **request) for _ in range(100)]
            eventually(lambda: sum(not reply.done() for reply in sent) <= QUEUE)
            grown = api.memory_info().rss - before
        finally:
            runner.resume()
    refused = [reply.result() for reply in sent if reply.result().status_code != 200]
    assert 100 - QUEUE <= len(refused) < 100
    assert any(words in refusal(reply, 429, "queue_full") for reply in refused)
    assert {reply.headers["retry-after"] for reply in refused} == {"1"}
    assert grown < 64 * MIB  # Of 300 MiB that were offered.
    assert tight.http.post("/infer", **request).status_code == 200


def test_a_stated_host_name_is_answered_with_no_key(tight):
    assert tight.http.get("/models", headers={"Host": "a.models.example:443"}).status_code == 200
    refusal(tight.http.get("/models", headers={"Host": "a.example"}), 403, "host_not_allowed")


@pytest.mark.parametrize("path", ["/infer", "/v2/models/m/infer", "/models/m/versions/1/builds"])
@pytest.mark.parametrize("sent", [b"", b"{"])
def test_a_body_that_never_comes_times_out(impatient, path, sent):
    with begin_request(impatient, path, "application/json", 100, sent) as connection:
        assert refusal(receive(connection), 408, "request_timeout")
