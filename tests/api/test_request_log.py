"""Slow and failed requests are logged, listed and counted, and every request can be traced."""

import json
import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from enginesmith.api.request_log import traceback_without_messages
from enginesmith.system.traces import MOST_UNASKED, Span, open_traces
from tests.api.test_access import bearer
from tests.api.test_server_timing import WARM, message
from tests.support import text
from tests.support.collector import Collector, attributes
from tests.support.models import graph, scale
from tests.support.operations import NO_GPU, ONES
from tests.support.pipelines import deploy_pipeline
from tests.support.service import GRPC_DIRECT, Service, eventually, refusal

ADMIN, INFER, CONTENT = "admin-91c2", "infer-77d0", "a-patient-record"
KEY = [("authorization", f"Bearer {INFER}")]
SLOW_MS = 300
ROWS = np.ones((1, 4), np.float32)


def traceparent(flags="01"):
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-{flags}"


UPLOAD = traceparent()


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    environment = NO_GPU | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url,
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "OTEL_BSP_MAX_QUEUE_SIZE": "512",
        "OTEL_RESOURCE_ATTRIBUTES": "team=search",
        "no_proxy": "*",
    }
    settings = {"admin_keys": ADMIN, "infer_keys": INFER, "slow_ms": SLOW_MS, "workers": 2}
    settings |= {"pipelines": True}
    folder, flags = tmp_path_factory.mktemp("requests"), ("--grpc-port", "0")
    with Service(folder, *flags, environment=environment, log_format="json", **settings) as running:
        running.deploy(scale(), name="double", headers={"traceparent": UPLOAD})
        running.deploy(text.encoder(), name="text", task="embed", files=[text.tokenizer_part()])
        yield running
        collector.answers.set()
    assert "Traceback" not in running.log
    assert CONTENT not in running.log
    assert CONTENT not in str(collector.exports)


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.grpc, GRPC_DIRECT) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def lines(server, **wanted):
    written = map(json.loads, server.log.rpartition("\n")[0].splitlines())
    return [line for line in written if wanted.items() <= line.items()]


def logged(server, request_id):
    (line,) = eventually(lambda: lines(server, request_id=request_id))
    return line


def listed(server, model):
    return {one["id"]: one for one in server.http.get(f"/models/{model}/requests").json()["items"]}


def failures(server, model):
    versions = server.http.get(f"/models/{model}/usage").json()["versions"]
    return sum((Counter(one["failures"]) for one in versions), Counter())


def test_each_refusal_is_logged_listed_and_counted_once_without_its_content(server):
    tensor = {"name": "x", "shape": [1, 4], "datatype": CONTENT, "data": [1, 2, 3, 4]}
    cases = [
        ("double", "/infer", {"json": {"model": "double", "inputs": {CONTENT: [1]}}}),
        ("double", "/infer", {"json": {"model": " double", "inputs": ONES, CONTENT: 1}}),
        ("double", "/infer", {"json": {"model": "double", "inputs": ONES, "version": 9}}),
        ("double", "/infer", {"files": {"model": (None, "double"), CONTENT: (None, "x.npy")}}),
        ("double", "/v2/models/double/infer", {"json": {"inputs": [tensor]}}),
        ("double", "/v2/models/double/versions/1/infer", {"content": CONTENT}),
        ("text", "/v1/embeddings", {"json": {"model": "text:1", "input": {CONTENT: 1}}}),
        ("text", "/v1/rerank", {"json": {"model": "text", "query": CONTENT, "documents": ["a"]}}),
        ("text", "/tei/text/embed", {"json": {"inputs": "a", "prompt_name": CONTENT}}),
    ]
    quoting = 0
    for model, path, body in cases:
        before = failures(server, model)
        with server.client(headers=bearer(INFER)) as client:  # Each may reach another process.
            response = client.post(path, **body)
        quoting += CONTENT in response.text
        request_id, code = response.headers["x-request-id"], response.json()["code"]
        expected = {"status": response.status_code, "code": code, "version": 1}
        expected |= {"key": "env:infer:1", "client": "127.0.0.1"}
        line, item = logged(server, request_id), listed(server, model)[request_id]
        assert (expected | {"path": path, "model": model}).items() <= line.items()
        assert (expected | {"route": path, "stages": line["stages"]}).items() <= item.items()
        assert sum(line["stages"].values()) == pytest.approx(line["ms"], abs=0.01)
        assert failures(server, model) - before == {code: 1}
    assert quoting >= 4


def test_grpc_s_refusals_are_too(server, stub):
    before, wrong = failures(server, "double"), message(np.ones((1, 5), np.float32))
    trailers = dict(stub.ModelInfer.future(wrong, metadata=KEY).trailing_metadata())
    wrong.model_version = "7"
    list(stub.ModelStreamInfer(iter([wrong]), metadata=[*KEY, ("x-request-id", "job-7")]))
    for request_id, path in (
        (trailers["x-request-id"], "ModelInfer"),
        ("job-7", "ModelStreamInfer"),
    ):
        line = logged(server, request_id)
        assert (line["path"], line["key"], line["client"]) == (path, "env:infer:1", "127.0.0.1")
        assert listed(server, "double")[request_id]["code"] == line["code"]
    assert failures(server, "double") - before == {"shape_outside_profile": 1, "unknown_version": 1}
    with grpc.insecure_channel(server.grpc, GRPC_DIRECT) as channel:
        unreadable = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        trailers = dict(unreadable.future(b"\xff", metadata=KEY).trailing_metadata())
    assert logged(server, trailers["x-request-id"])["code"] == trailers["enginesmith-code"]


def test_a_stranger_is_logged_but_reaches_no_model_s_counts_or_list(server, stub):
    made = server.http.post("/keys", json={"name": "team", "role": "admin", "models": ["text"]})
    limited, before = bearer(made.json()["key"]), failures(server, "double")
    for headers, key in ((bearer("wrong"), None), (limited, "team")):
        response = server.http.post("/v2/models/double/infer", json={}, headers=headers)
        line = logged(server, request_id := response.headers["x-request-id"])
        assert (line.get("key"), line.get("model"), line["client"]) == (key, None, "127.0.0.1")
        assert request_id not in listed(server, "double")
    assert stub.ModelInfer.future(message(ROWS)).code() == grpc.StatusCode.UNAUTHENTICATED
    assert failures(server, "double") == before
    refusal(server.http.get("/models/double/requests", headers=limited), 404, "unknown_model")
    refusal(server.http.get("/models/text/requests", headers=bearer(INFER)), 403)
    assert server.http.get("/models/text/requests", headers=limited).json()["slow_ms"] == SLOW_MS
    caller = server.http.get("/whoami", headers=limited).json()
    assert caller == {"name": "team", "role": "admin", "models": ["text"]}


def test_a_slow_request_tells_where_it_waited_and_a_flood_does_not_hide_it(server, stub):
    runner, given = server.runner("double"), [*KEY, ("x-request-id", "gave-up")]
    runner.suspend()
    with ThreadPoolExecutor() as threads:
        try:
            waiting = threads.submit(server.infer, "double", ONES)
            gave_up = stub.ModelInfer.future(message(ROWS), timeout=3, metadata=given)
            assert gave_up.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            assert logged(server, "gave-up")["status"] == 499
        finally:
            runner.resume()
    slow = waiting.result().raise_for_status().headers["x-request-id"]
    line = logged(server, slow)
    assert (line["message"], list(line["stages"])) == ("slow request", WARM)
    assert line["ms"] >= SLOW_MS

    started = time.monotonic()
    flood = [server.infer("double", {"x": [1]}).headers["x-request-id"] for _ in range(120)]
    windows = (time.monotonic() - started) // 10 + 2
    assert 10 <= len(lines(server, code="wrong_rank")) <= 10 * windows
    kept = listed(server, "double")
    assert [name for name, one in kept.items() if one["code"]] == flood[:-51:-1]
    assert slow in kept

    def accounted_for():
        left_out = sum(line.get("causes", {}).get("wrong_rank", 0) for line in lines(server))
        return left_out + len(lines(server, code="wrong_rank")) == len(flood)

    eventually(accounted_for)


def test_a_fault_s_traceback_leaves_out_the_messages():
    def fail():
        try:
            float(CONTENT)
        except ValueError as error:
            raise KeyError(CONTENT) from error

    with pytest.raises(KeyError) as raised:
        fail()
    written = traceback_without_messages(raised.value)
    assert CONTENT not in written
    assert written.index("float(CONTENT)") < written.index("ValueError") < written.index("KeyError")


def test_texts_in_several_batches_are_one_request(server):
    def counted():
        traffic = server.http.get("/models/text/traffic").json()
        usage = server.http.get("/models/text/usage").json()["versions"]
        runs = sum(count for one in usage for count in one["runs"].values())
        return np.array([traffic["requests"], sum(traffic["batch_sizes"].values()), runs])

    before, body = counted(), {"model": "text", "input": ["a cat " * 7] * 100}
    server.http.post("/v1/embeddings", json=body).raise_for_status()
    requests, sized, runs = counted() - before
    assert (requests, sized, runs > 1) == (1, 1, True)


def test_a_trial_s_counts_start_with_it(server):
    server.deploy(scale(), name="double", stage=True)

    def current():
        found = server.http.get("/models/double/usage").json()["current_trials"]
        return [(one["role"], one["version"], one["outcomes"]) for one in found]

    for requests in (3, 2):
        server.http.patch("/models/double", json={"canary": {"version": 2, "share": 1}})
        assert current() == []
        assert {server.infer("double", ONES).json()["version"] for _ in range(requests)} == {2}
        assert current() == [("canary", 2, {"answered": requests})]
        server.http.patch("/models/double", json={"canary": None})
    totals = server.http.get("/models/double/usage").json()["versions"][1]["trials"]
    assert (current(), totals) == ([], {"canary": {"answered": 5}})


def test_each_stage_is_a_span_under_the_client_s_on_every_protocol(server, stub, collector):
    unsampled = traceparent("00")
    body = {"json": {"model": "double", "inputs": ONES}}
    for parent in (unsampled, "not a header"):
        server.http.post("/infer", headers={"traceparent": parent}, **body).raise_for_status()
    for send in (
        lambda headers: server.http.post("/infer", headers=headers, **body),
        lambda headers: stub.ModelInfer(message(ROWS), metadata=[*KEY, *headers.items()]),
        lambda headers: list(
            stub.ModelStreamInfer(iter([message(ROWS)]), metadata=[*KEY, *headers.items()])
        ),
    ):
        started = time.time_ns()
        send({"traceparent": (parent := traceparent())})
        span = collector.span_under(parent)
        stages = collector.children(span.span_id)
        assert (span.name, span.status.code) == ("infer double", 0)
        assert [one.name for one in stages] == WARM
        assert (
            started - 10**6 < span.start_time_unix_nano < span.end_time_unix_nano < time.time_ns()
        )
        spent = sum(one.end_time_unix_nano - one.start_time_unix_nano for one in stages)
        assert spent == pytest.approx(span.end_time_unix_nano - span.start_time_unix_nano, abs=1e4)
        assert attributes(span)["enginesmith.version"] == 1
    assert unsampled.split("-")[1] not in {one.trace_id.hex() for one in collector.spans()}
    resource = attributes(collector.exports[-1].resource_spans[0].resource)
    assert (resource["service.name"], resource["team"]) == ("enginesmith", "search")

    failed = server.http.post(
        "/v1/rerank", json={}, headers={"traceparent": (own := traceparent())}
    )
    span, line = collector.span_under(own), logged(server, failed.headers["x-request-id"])
    assert (span.status.code, attributes(span)["error.type"]) == (2, "invalid_request")
    assert line["trace_id"] == span.trace_id.hex()


def test_a_pipeline_s_calls_are_spans_within_its_own(server, collector):
    code = """
        async def infer(inputs, models):
            yield await models["double"](x=inputs["x"])
            yield await models["double"](x=[1.0])
    """
    deploy_pipeline(server, code, name="twice", uses="double")
    headers = {"traceparent": (parent := traceparent()), "accept": "text/event-stream"}
    reply = server.http.post("/infer", json={"model": "twice", "inputs": ONES}, headers=headers)
    span = collector.span_under(parent)
    right, wrong = (one for one in collector.children(span.span_id) if one.name == "call double")
    assert [one.name for one in collector.children(right.span_id)] == WARM[:-1]
    assert right.end_time_unix_nano < wrong.start_time_unix_nano < span.end_time_unix_nano
    assert [attributes(one).get("error.type") for one in (right, wrong, span)] == [
        *(None, "wrong_rank", "wrong_rank")
    ]
    assert listed(server, "twice")[reply.headers["x-request-id"]]["code"] == "wrong_rank"


def test_a_build_s_phases_are_spans_under_its_upload(server, collector):
    span = collector.span_under(UPLOAD)
    phases = [one.name for one in collector.children(span.span_id)]
    assert (span.name, span.status.code) == ("build double", 0)
    assert (phases[:2], phases[-2:]) == (["queued", "check"], ["verify", "store"])
    broken = graph("g (float[N, 4] x) => (float[N, 4] y) { y = Nonsense(x) }")
    build = server.upload(broken, headers={"traceparent": (parent := traceparent())}).json()[
        "build"
    ]
    span = collector.span_under(parent)
    assert attributes(span)["error.type"] == build["findings"][0]["code"]


def test_a_collector_that_hangs_costs_no_request(server, collector):
    collector.answers.clear()
    collector.was_asked.clear()
    # More spans than the queue holds, all while the first export waits.
    with server.client(headers=bearer(INFER) | {"traceparent": traceparent()}) as client:
        for _ in range(200):
            server.infer("double", ONES, client).raise_for_status()
    assert collector.was_asked.wait(60)


def test_the_usual_variables_choose_grpc_or_nothing(monkeypatch, caplog):
    assert open_traces("1") is None
    with Collector() as collector:
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.grpc_url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", " GRPC")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "ranking")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        traces, parent = open_traces("1"), traceparent()
        with patch("enginesmith.system.traces.time.monotonic", return_value=7):
            assert sum(traces.admits({}, "usual") for _ in range(99)) == MOST_UNASKED
            assert traces.admits({}, "slow")
            assert traces.admits({"traceparent": parent}, "usual")
        assert traces.admits({}, "usual")
        traces.send(Span("one", 1, 2), {"traceparent": parent}, is_request=False)
        assert collector.span_under(parent).end_time_unix_nano == 2 * 10**9
    assert attributes(collector.exports[0].resource_spans[0].resource)["service.name"] == "ranking"
    traces.send(Span("two", 1, 2), {}, is_request=False)
    traces.close()  # Its collector is down.
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    assert open_traces("1") is None
    assert "must be http/protobuf or grpc" in caplog.text
