"""HTTP on the wire, and clients that do not read, hang up or use up the descriptors."""

import json
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from benchmarks.load import http_request
from tests.support.batches import connect, receive
from tests.support.models import graph, scale
from tests.support.operations import NO_GPU, ONES, factor_of
from tests.support.service import Service, eventually, output, refusal

MIB = 2**20
LIVE = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
BODY = json.dumps({"model": "double", "inputs": ONES}).encode()
DOUBLE = http_request("/infer", BODY, {})
# 16 MiB of ones.
WIDE = http_request(
    "/infer", b'{"model": "wide", "inputs": {"x": [1]}}', {"Accept": "application/x-npz"}
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connections")
    with Service(folder, max_queue_bytes=40 * MIB, stall_seconds=600, environment=NO_GPU) as one:
        one.deploy(scale(), name="double")
        wide = "g (float[1] x) => (float[n] y) <int64[1] n = {4194304}> { y = Expand(x, n) }"
        one.deploy(graph(wide), name="wide")
        yield one
        assert "Traceback" not in one.log


def api_of(server):
    return server.children("api.main")[0]


def is_ended(connection):
    with suppress(ConnectionError):
        while connection.recv(MIB):
            pass
    return True


def test_a_client_that_closes_its_sending_side_is_answered(server):
    runner = server.runner("double")
    with connect(server) as connection, connection.makefile("rb") as replies:
        runner.suspend()
        try:
            connection.sendall(DOUBLE)
            connection.shutdown(socket.SHUT_WR)
            assert replies.read(9) == b"HTTP/1.1 "
        finally:
            runner.resume()
        head, body = replies.read().split(b"\r\n\r\n")
    assert head.startswith(b"200 OK\r\n")
    assert json.loads(body)["outputs"]["y"]["data"] == [[2, 2, 2, 2]]


def test_continue_is_sent_only_when_the_body_is_wanted(server):
    head, body = http_request("/infer", BODY, {"Expect": "100-Continue"}).split(b"\r\n\r\n")
    with connect(server) as connection:
        connection.sendall(head + b"\r\n\r\n")
        assert connection.recv(MIB).startswith(b"HTTP/1.1 100 Continue\r\n")
        connection.sendall(body)
        assert output(receive(connection))[0, 0] == 2
        connection.sendall(head.replace(b"/infer", b"/infer?a") + b"\r\n\r\n")
        assert receive(connection).headers["connection"] == "close"


def test_whole_requests_are_answered_before_a_broken_one_is_refused(server):
    chunked = b"POST /infer HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    whole = chunked + b"%x\r\n%b\r\n0\r\nTrailer: 1\r\n\r\n" % (len(BODY), BODY)
    for broken in (b"\0\r\n\r\n", chunked + b"no size\r\n"):
        with connect(server) as connection, connection.makefile("rb") as replies:
            connection.sendall(whole + LIVE.replace(b"GET", b"HEAD") + DOUBLE + broken)
            statuses = [reply[:3] for reply in replies.read().split(b"HTTP/1.1 ")[1:]]
        assert statuses == [b"200", b"200", b"200", b"400"]


def test_a_trailer_does_not_pass_for_a_header(server):
    head = b"POST /infer HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    with connect(server) as connection:
        connection.sendall(
            head + b"%x\r\n%b\r\n0\r\nX-Request-Id: late\r\n\r\n" % (len(BODY), BODY)
        )
        response = receive(connection)
    assert output(response)[0, 0] == 2
    assert response.headers["x-request-id"] != "late"


@pytest.mark.parametrize(("more", "status"), [(0, 200), (1, 431)])
def test_a_head_may_have_80_kib(server, more, status):
    filler = b"a" * (80 * 1024 - len(LIVE) - 5 + more)
    with connect(server) as connection:
        connection.sendall(LIVE[:-2] + b"A: " + filler + b"\r\n\r\n")
        assert receive(connection).status_code == status


def test_an_old_client_gets_a_stream_with_no_chunks(server):
    build = server.http.get("/models/double").json()["builds"][0]["id"]
    with connect(server) as connection, connection.makefile("rb") as replies:
        connection.sendall(f"GET /builds/{build}/logs?follow=true HTTP/1.0\r\n\r\n".encode())
        body = replies.read().split(b"\r\n\r\n", 1)[1]
    assert body.decode() == server.http.get(f"/builds/{build}/logs").text


def test_unread_replies_are_bounded_and_dropped_for_those_who_read(server):
    with ExitStack() as closing:
        stalled, statuses = [closing.enter_context(connect(server)) for _ in range(6)], []
        for connection in stalled:
            connection.sendall(WIDE)
        for connection in stalled:
            statuses.append(connection.recv(12)[-3:])
        assert b"429" in statuses
        assert factor_of(server, "double") == 2

        def is_served():
            with connect(server) as connection:
                connection.sendall(WIDE)
                return len(receive(connection).content) > 16 * MIB

        eventually(is_served, 50)
        assert is_ended(stalled[statuses.index(b"200")])


def test_requests_that_are_pipelined_unread_wait_in_the_kernel(server):
    api, flood = api_of(server), LIVE * 500_000
    before = api.memory_info().rss
    with connect(server) as connection:
        connection.settimeout(2)
        with pytest.raises(TimeoutError):
            connection.sendall(flood)
        assert api.memory_info().rss - before < 16 * MIB
    assert factor_of(server, "double") == 2


def test_many_pipelined_requests_are_all_answered(server):
    with connect(server) as connection, ThreadPoolExecutor() as pool:
        last = DOUBLE.replace(b"Host:", b"Connection: close\r\nHost:")
        pool.submit(connection.sendall, DOUBLE * 499 + last)
        with connection.makefile("rb") as replies:
            assert replies.read().count(b"HTTP/1.1 200 OK") == 500


def test_at_the_limit_of_open_files_it_answers_503_and_stays_up(server):
    api = api_of(server)
    limits = api.rlimit(resource.RLIMIT_NOFILE)
    try:
        api.rlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
        with ExitStack() as closing:
            crowd = [closing.enter_context(connect(server)) for _ in range(50)]
            address = ("127.0.0.1", server.port)
            more = [closing.enter_context(socket.create_connection(address)) for _ in range(200)]
            response = receive(more[-1])
            assert "ulimit" in refusal(response, 503, "too_many_files")
            assert response.headers["retry-after"] == "1"
            crowd[0].sendall(DOUBLE)
            assert output(receive(crowd[0]))[0, 0] == 2

            # Now not one is left, even for a request on an open connection.
            assert {"0", "1", "2"} <= set(os.listdir(f"/proc/{api.pid}/fd"))
            api.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            form = {"Content-Type": "multipart/form-data; boundary=b"}
            crowd[1].sendall(http_request("/models", b"--b--", form))
            refusal(receive(crowd[1]), 503)
    finally:
        api.rlimit(resource.RLIMIT_NOFILE, limits)
    assert factor_of(server, "double") == 2
    assert api_of(server) == api
