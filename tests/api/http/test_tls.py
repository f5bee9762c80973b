"""A service with TLS and a root path, and bodies that are read in place with and without TLS."""

import asyncio
import io
import json
import os
import socket
import ssl
import struct
import subprocess
import sys
from contextlib import suppress
from http.client import parse_headers
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.load import http_request
from benchmarks.wire import Binary
from enginesmith.api.http.sender import Sender
from enginesmith.client import Client, Unreachable
from enginesmith.supervisor.listeners import check_certificate
from enginesmith.system.settings import SettingsError, load_settings
from tests.support.batches import receive
from tests.support.models import graph, scale
from tests.support.operations import NO_GPU
from tests.support.service import GRPC_DIRECT, Service, eventually, refusal

MIB = 2**20
# Below, at and above the first read, a TLS record and the shared buffer.
LENGTHS = (3, 4030, 4096, 150_528, 1, 400_000)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with a private CA, and a certificate that it signed."""
    folder = tmp_path_factory.mktemp("pem")
    new = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for options in (
        "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def server(pem, tmp_path_factory):
    flags = ["--ssl-certfile", pem / "server.pem", "--ssl-keyfile", pem / "server.key"]
    flags += ["--root-path", " ml/serving/", "--forwarded-allow-ips", "10.0.0.0/8, 127.0.0.1"]
    settings = {"grpc_port": "0", "max_queue_bytes": 20 * MIB, "environment": NO_GPU}
    with Service(tmp_path_factory.mktemp("tls"), *flags, **settings) as running:
        running.deploy(scale(2, "N, L"), name="double")
        wide = "g (float[1] x) => (float[n] y) <int64[1] n = {4194304}> { y = Expand(x, n) }"
        running.deploy(graph(wide), name="wide")
        yield running
        assert "Traceback" not in running.log


def connect_securely(server, pem):
    plain = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    tls = ssl.create_default_context(cafile=pem / "ca.pem")
    return tls.wrap_socket(plain, server_hostname="127.0.0.1")


@pytest.fixture(scope="module")
def plain_model(shared_service):
    return shared_service.deploy(scale(2, "N, L"))["model"]


@pytest.fixture(params=["tls", "plain"])
def wire(request, server, pem, shared_service, plain_model):
    """An open connection, and how to ask the model behind it."""
    if request.param == "tls":
        connection, model = connect_securely(server, pem), "double"
    else:
        address = ("127.0.0.1", shared_service.port)
        connection, model = socket.create_connection(address, timeout=120), plain_model
    with connection:
        yield connection, Binary(model, "y")


def arrays():
    random = np.random.default_rng(0)
    return [random.random((1, length), np.float32) for length in LENGTHS]


def test_a_body_is_read_after_continue(wire):
    connection, binary = wire
    for array in arrays():
        path, body, headers = binary.encode({"x": array})
        request = http_request(path, body, headers | {"Expect": "100-continue"})
        connection.sendall(request[: -len(body)])
        assert connection.recv(MIB) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert receive(connection).content.endswith((2 * array).tobytes())


def test_a_body_is_read_in_chunks(wire):
    connection, binary = wire
    for array in arrays():
        path, body, headers = binary.encode({"x": array})
        head = http_request(path, b"", headers)
        chunks = [body[start : start + 70_001] for start in range(0, len(body), 70_001)]
        connection.sendall(head.replace(b"Content-Length: 0", b"Transfer-Encoding: chunked"))
        connection.sendall(b"".join(b"%x\r\n%b\r\n" % (len(one), one) for one in [*chunks, b""]))
        assert receive(connection).content.endswith((2 * array).tobytes())


def test_pipelined_bodies_keep_apart_around_a_refused_one(wire):
    connection, binary = wire
    sent = [http_request(*binary.encode({"x": array})) for array in arrays()]
    # Its answer comes before its body is read.
    refused = http_request("/infer?query", bytes(300_000), {})
    data, received = memoryview(b"".join([*sent[:4], refused, *sent[4:]])), bytearray()
    # One thread does both, as a TLS socket cannot be shared.
    connection.settimeout(0.005)
    last = (2 * arrays()[-1]).tobytes()

    def exchange():
        nonlocal data
        with suppress(TimeoutError):
            while data:
                data = data[connection.send(data[:16384]) :]
        with suppress(TimeoutError):
            while chunk := connection.recv(MIB):
                received.extend(chunk)
        return received.endswith(last)

    eventually(exchange)
    replies, bodies = io.BytesIO(received), []
    while status := replies.readline():
        body = replies.read(int(parse_headers(replies)["content-length"]))
        bodies += [body] if b" 200 " in status else []
    for body, array in zip(bodies, arrays(), strict=True):
        assert body.endswith((2 * array).tobytes())


def test_a_stalled_reader_is_counted_and_dropped_under_tls(server, pem):
    body = b'{"model": "wide", "inputs": {"x": [1]}}'
    headers = {"Accept": "application/x-npz"}
    with connect_securely(server, pem) as stalled:
        stalled.sendall(http_request("/infer", body, headers))
        assert stalled.recv(12).endswith(b"200")
        refusal(server.http.post("/infer", content=body, headers=headers), 429)
        eventually(lambda: server.http.post("/infer", content=body, headers=headers).is_success)


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_connection_that_is_half_gone_has_nothing_unread(pem, is_reset):
    """The server's sweep meets this state only by chance, so the test asks from inside it."""
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(pem / "server.pem", pem / "server.key")

    async def watch():
        loop, senders, seen = asyncio.get_running_loop(), asyncio.Queue(), []

        class Watched(asyncio.Protocol):
            def connection_made(self, transport):
                senders.put_nowait(Sender(transport, lambda: False))

        async with await loop.create_server(Watched, "127.0.0.1", 0, ssl=tls) as listener:
            address = SimpleNamespace(port=listener.sockets[0].getsockname()[1])
            with await asyncio.to_thread(connect_securely, address, pem) as client:
                sender = await senders.get()
                client.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0)
                )
            while sender.get_extra_info("socket"):
                await asyncio.sleep(0)
                seen.append(sender.unread_bytes())
        return seen[-1]

    assert uvloop.run(watch()) == 0


def test_links_follow_the_root_path_and_the_proxy(server):
    forwarded = {"X-Forwarded-For": "203.0.113.9, 10.1.1.1", "X-Forwarded-Proto": "http"}
    uploaded = server.upload(scale(), wait=False, headers=forwarded)
    assert uploaded.headers["location"] == f"/ml/serving/builds/{uploaded.json()['build']['id']}"
    eventually(lambda: 'path="/models" status=202' in server.log and "203.0.113.9" in server.log)
    assert server.http.get("/models/").headers["location"] == f"{server.url}/ml/serving/models"
    assert server.http.get("/models/", headers=forwarded).headers["location"].startswith("http:")
    assert server.http.get("/openapi.json").json()["servers"] == [{"url": "/ml/serving"}]
    for page in ("/", "/console/main.js", "/docs", "/docs/docs.js"):
        assert server.http.get(page).status_code == 200
    assert "takes POST" in refusal(server.http.get("/infer"), 405)
    assert server.http.post("/tei/nobody/embed", json={"inputs": "a"}).status_code == 404


def test_the_clients_trust_a_private_ca_only_when_told(server, pem):
    with Client(server.url, verify=str(pem / "ca.pem"), trust_env=False) as client:
        assert client.infer("double", {"x": np.ones((1, 2), np.float32)})["y"].sum() == 4
    with Client(server.url, trust_env=False) as client, pytest.raises(Unreachable) as refused:
        client.get("/models")
    assert refused.value.code == "untrusted_certificate"

    command = [sys.executable, "-m", "enginesmith", "bench", "double", "--url", server.url]
    command += ["--json", "--seconds", "0.1", "--concurrency", "1"]
    direct = os.environ | {"no_proxy": "*"}
    untrusting = subprocess.run(command, capture_output=True, text=True, env=direct)
    assert untrusting.returncode == 2
    assert "--cacert" in untrusting.stdout
    report = subprocess.check_output([*command, "--cacert", pem / "ca.pem"], env=direct)
    assert json.loads(report)["results"][0]["failures"] == {}


def test_a_client_with_the_wrong_scheme_is_told_the_other(server, service):
    for url, wrong, right in ((server.url, "http", "https"), (service.url, "https", "http")):
        client = Client(url.replace(right, wrong, 1), trust_env=False)
        with client, pytest.raises(Unreachable, match=f"use {right}://"):
            client.get("/models")


def test_the_health_check_of_the_image_speaks_tls(server):
    script = Path(__file__).parents[3] / "docker" / "healthcheck.py"
    environment = {"ENGINESMITH_PORT": str(server.port), "ENGINESMITH_SSL_CERTFILE": "server.pem"}
    assert subprocess.run([sys.executable, script], env=environment).returncode == 0


def test_grpc_has_tls_and_the_standard_health_service(server, pem):
    trust = grpc.ssl_channel_credentials((pem / "ca.pem").read_bytes())
    with grpc.secure_channel(server.grpc, trust, GRPC_DIRECT) as channel:
        for name in ("", "inference.GRPCInferenceService"):
            asked = health_pb2.HealthCheckRequest(service=name)
            reply = health_pb2_grpc.HealthStub(channel).Check(asked)
            assert reply.status == reply.SERVING
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ModelReady(service_pb2.ModelReadyRequest(name="double")).ready


@pytest.mark.parametrize(
    ("certificate", "key", "words"),
    [
        (None, "server.key", "needs --ssl-certfile"),
        ("missing.pem", "server.key", "No such file"),
        ("server.pem", "ca.key", "its own key"),
        ("server.pem", None, "its own key"),
    ],
)
def test_wrong_tls_files_stop_the_start(pem, certificate, key, words):
    files = {"ssl_certfile": certificate, "ssl_keyfile": key}
    settings = load_settings({}, **{name: str(pem / file) for name, file in files.items() if file})
    with pytest.raises(SettingsError, match=words):
        check_certificate(settings)


@pytest.mark.parametrize("wrong", ["nginx", "10.0.0.1/8", "10.0.0.*", "*, ::1"])
def test_a_proxy_that_could_never_match_stops_the_start(wrong):
    for right in ("*", "10.0.0.0/8, ::1, 10.1.1.1"):
        assert load_settings({}, forwarded_allow_ips=right).forwarded_allow_ips
    with pytest.raises(SettingsError, match="FORWARDED_ALLOW_IPS"):
        load_settings({}, forwarded_allow_ips=wrong)
