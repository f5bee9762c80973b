"""What one client's requests may cost the others."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from benchmarks.load import http_request
from tests.support.batches import connect, receive, together
from tests.support.hostile import ENDLESS, FATAL_DIVISION, divide, hog, loop
from tests.support.models import graph, scale
from tests.support.operations import NO_GPU, ONES, Load, factor_of
from tests.support.service import Service, eventually, output, refusal

MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"memory_budget_mb": 400, "run_memory_mb": 300, "max_reply_bytes": 8 * MIB}
    folder = tmp_path_factory.mktemp("neighbours")
    with Service(folder, stall_seconds=600, environment=NO_GPU, **settings) as running:
        running.deploy(scale(), name="double", dims="N=1:8:32")
        running.http.patch("/models/double", json={"keep_loaded": True})
        yield running
        assert "Traceback" not in running.log


def usage_of(server, name):
    return server.http.get(f"/models/{name}/usage").json()["versions"][0]


def test_requests_whose_clients_hung_up_never_run(server):
    name = server.deploy(scale(3))["model"]
    runner = server.runner(name)
    request = http_request("/infer", json.dumps({"model": name, "inputs": ONES}).encode(), {})
    with ExitStack() as closing:
        connections = [closing.enter_context(connect(server)) for _ in range(20)]
        runner.suspend()
        closing.callback(runner.resume)
        for connection in connections:
            connection.sendall(request)
        server.http.get("/system")
        for connection in connections[1:]:
            connection.close()
        eventually(lambda: 'status="499"} 19' in server.http.get("/metrics").text)
        runner.resume()
        assert receive(connections[0]).json()["batch_size"] == 1
    assert usage_of(server, name)["runs"] == {"1": 1}


def test_a_run_that_nobody_waits_for_is_stopped(server):
    server.deploy(loop(), name="loop")
    runner = server.runner("loop")
    assert runner == server.runner("double")
    # After the first answers, that shape runs on the runner's own thread.
    for _ in range(2):
        for _ in range(5):
            assert output(server.infer("loop", {"x": [[1]]})).item() == 1
        refusal(server.infer("loop", ENDLESS, timeout_ms=300), 504)

    with connect(server) as connection:
        body = json.dumps({"model": "loop", "inputs": ENDLESS, "timeout_ms": 600_000})
        connection.sendall(http_request("/infer", body.encode(), {}))
        server.http.get("/system")
        assert factor_of(server, "double") == 2
    assert output(server.infer("loop", {"x": [[1]]})).item() == 1
    assert server.runner("loop") == runner


def test_a_run_stays_within_its_share_and_gives_memory_back(server):
    server.deploy(hog(), name="hog")
    runner = server.runner("hog")
    at_rest = runner.memory_info().rss
    refusal(server.infer("hog", {"size": [20_000, 20_000]}), 503, "out_of_memory")
    for rows in (4000, 4096):  # The second fits only once the block of the first is freed.
        assert output(server.infer("hog", {"size": [rows, 16384]})) > 2**23
    eventually(lambda: runner.memory_info().rss < at_rest + 32 * MIB)
    assert "Evicting" not in server.log
    assert server.runner("double") == runner


def test_inputs_that_crash_a_runner_are_named_and_cost_the_others_no_answer(server):
    assert server.deploy(divide(), name="divide")["batching"]
    assert server.runner("divide") == server.runner("double")
    with Load(server, "double") as load:
        load.wait_for_answers()
        sound = {"inputs": {"x": [[6]], "by": [[3]]}}
        first, fatal, last = together(server, "divide", [sound, {"inputs": FATAL_DIVISION}, sound])
        assert "SIGFPE" in refusal(fatal, 422, "inference_crashed")
        assert output(first).item() == output(last).item() == 2
        load.wait_for_answers()
        spared = server.runner("double")
        for _ in range(6):
            refusal(server.infer("divide", FATAL_DIVISION), 422, "inference_crashed")
        # Six counted crashes would make this wait for 30 s.
        assert output(server.infer("divide", sound["inputs"], timeout_ms=25_000)).item() == 2
    assert (load.failures, load.wrong) == ({}, [])
    assert server.runner("double") == spared != server.runner("divide")


def test_a_split_request_keeps_few_pieces_in_the_queue(server):
    x = np.arange(4 * 32 * 200, dtype=np.float32).reshape(-1, 4)
    runner = server.runner("double")
    with ThreadPoolExecutor() as pool, connect(server) as wide, connect(server) as single:
        runner.suspend()
        try:
            for connection, rows in ((wide, x), (single, x[:1])):
                body = json.dumps({"model": "double", "inputs": {"x": rows.tolist()}}).encode()
                connection.sendall(http_request("/infer", body, {}))
                for _ in range(10):
                    server.http.get("/system")
        finally:
            runner.resume()
        replies = list(pool.map(receive, (wide, single)))
    np.testing.assert_array_equal(output(replies[0]), 2 * x)
    # The last piece was sent long after the single row, so it waited less.
    waits = [reply.json()["timing"]["queue_ms"] for reply in replies]
    assert waits[0] < waits[1]


def test_outputs_of_any_size_come_back_whole_up_to_the_limit(server):
    text = "g (float[1] x, int64[1] n) => (float[m] y, float[1] z) { y = Expand(x, n) z = Neg(x) }"
    server.deploy(graph(text), name="wide")
    # Each reply gets room in shared memory for one like the last, which then fits or does not.
    for value, count in enumerate([20_000, 20_000, 300_000, 9_000, 0, 2 * MIB - 1, 50_000]):
        inputs = {"x": np.float32([value]), "n": np.int64([count])}
        outputs, _ = server.infer_arrays("wide", inputs)
        np.testing.assert_array_equal(outputs["y"], np.full(count, value))
        assert outputs["z"] == -value
    response = server.infer("wide", {"x": [1], "n": [2 * MIB]})
    assert "ENGINESMITH_MAX_REPLY_BYTES" in refusal(response, 413, "reply_too_large")
    assert output(server.infer("wide", {"x": ["NaN"], "n": [99_999]})).tolist() == ["NaN"] * 99_999
    rows = np.ones((MIB // 2 + 1, 4), np.float32)
    assert server.deploy(scale(5), name="split", dims="N=1:1:4096")["batching"]
    refusal(server.infer("split", {"x": rows}), 413, "reply_too_large")
