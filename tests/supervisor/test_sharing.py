"""Which engines share a runner, and replicas."""

from collections import Counter

import numpy as np
import onnx
import pytest

from tests.support.models import graph, scale
from tests.support.operations import NO_GPU, ONES, Load, factor_of, is_gone
from tests.support.service import Service, eventually, refusal

MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("sharing"), stall_seconds=600, environment=NO_GPU) as one:
        one.deploy(scale(), name="first")
        one.deploy(scale(), name="second")
        yield one
        assert "Traceback" not in one.log


def engines_of(server, name):
    return [one for one in server.http.get("/system").json()["engines"] if one["model"] == name]


def pids_of(server, name):
    """Empty while any of its engines loads or retires."""
    engines = engines_of(server, name)
    return {one["pid"] for one in engines} if all(e["state"] == "ready" for e in engines) else set()


def with_table(mib):
    model = graph("g (int64[N] x) => (float[N] y) { y = Gather(table, x) }")
    table = np.random.default_rng(0).random(mib * MIB // 4, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return model


def test_small_engines_share_a_runner_and_unloading_returns_their_memory(server):
    runner = server.runner("first")
    assert server.runner("second") == runner
    assert engines_of(server, "second")[0]["memory_bytes"] < 8 * MIB
    server.deploy(with_table(15), name="small")
    server.deploy(with_table(17), name="large")
    own = server.runner("large")
    assert server.runner("small") == runner != own

    loaded = runner.memory_info().rss
    for name in ("small", "large"):
        server.http.post(f"/v2/repository/models/{name}/unload")
    eventually(lambda: is_gone(own))
    eventually(lambda: runner.memory_info().rss < loaded - 12 * MIB, 20)
    assert (factor_of(server, "first"), server.runner("first")) == (2, runner)


def test_a_model_moves_to_its_own_runner_with_no_failed_request(server):
    shared = pids_of(server, "first")
    with Load(server, "second") as load:
        load.wait_for_answers()
        assert server.http.patch("/models/second", json={"isolated": True}).json()["isolated"]
        eventually(lambda: (pids := pids_of(server, "second")) and not pids & shared)
        load.wait_for_answers()
    assert (load.failures, load.wrong, pids_of(server, "first")) == ({}, [], shared)


def test_requests_go_to_the_least_busy_replica_and_one_that_dies_is_replaced(server):
    name = server.deploy(scale())["model"]
    refusal(server.http.patch(f"/models/{name}", json={"replicas": 0}), 422)
    assert server.http.patch(f"/models/{name}", json={"replicas": 2}).json()["replicas"] == 2
    before = eventually(lambda: len(pids := pids_of(server, name)) == 2 and pids)

    paused = server.runner(name)
    paused.suspend()
    try:
        # The first that reaches the paused one stays in its queue, so no other goes there.
        replies = [server.infer(name, ONES, timeout_ms=3000) for _ in range(10)]
    finally:
        paused.resume()
    assert Counter(reply.status_code for reply in replies) == {200: 9, 504: 1}

    with Load(server, name) as load:
        load.wait_for_answers()
        paused.kill()
        eventually(lambda: len(pids := pids_of(server, name)) == 2 and pids != before)
        server.http.patch(f"/models/{name}", json={"replicas": 1})
        eventually(lambda: len(pids_of(server, name)) == 1)
        load.wait_for_answers()
    assert load.wrong == []
    assert load.failures.keys() <= {"runner_lost"}
