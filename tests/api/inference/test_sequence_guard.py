"""A step runs on its own sequence's newest state, or gets 409."""

import queue
from contextlib import contextmanager

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.api.test_access import bearer
from tests.api.test_grpc import tensor
from tests.runner.test_sequences import STATE, step, total
from tests.support.models import accumulator, graph
from tests.support.operations import NO_GPU
from tests.support.service import GRPC_DIRECT, Service, eventually, refusal, unique_name

ADMIN, INFER = "admin-41c7", "infer-93be"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"admin_keys": ADMIN, "infer_keys": INFER, "workers": 2, "environment": NO_GPU}
    with Service(tmp_path_factory.mktemp("guard"), "--grpc-port", "0", **settings) as running:
        # Each request has a new connection, and so may reach either API process.
        running.http.headers["connection"] = "close"
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def two_versions(server):
    name = server.deploy(accumulator(), **STATE)["model"]
    server.deploy(accumulator(), name=name, stage=True, **STATE)
    return name


@pytest.fixture
def name(server, two_versions):
    """Version 1 is live, and both are loaded."""
    change(server, two_versions, live_version=1, canary=None, shadow=None, replicas=1)
    for version in (1, 2):
        step(server, two_versions, "load", version=version, sequence_start=True, sequence_end=True)
    return two_versions


def change(server, name, **changes):
    server.http.patch(f"/models/{name}", json=changes).raise_for_status()


def is_lost(response):
    return refusal(response, 409, "sequence_lost")


def ready_replicas(server, name):
    engines = server.http.get("/system").json()["engines"]
    return sum((e["model"], e["version"], e["state"]) == (name, 1, "ready") for e in engines)


@contextmanager
def stream_of(server, name, key=ADMIN):
    """Yields a function that sends a step, and one that gives the next sum or error."""
    replies = queue.Queue()

    def send(sequence, x, dtype=np.float32, **flags):
        given = [tensor("x", np.array([[x, 0]], dtype))]
        client.async_stream_infer(name, given, sequence_id=sequence, **flags)

    def hear(result, error):
        replies.put(error.message() if error else result.as_numpy("y")[0, 0])

    with triton.InferenceServerClient(server.grpc, channel_args=GRPC_DIRECT) as client:
        client.start_stream(hear, headers={"authorization": f"Bearer {key}"})
        yield send, lambda: replies.get(timeout=60)


@pytest.mark.parametrize(
    ("there", "back"),
    [
        ({"canary": {"version": 2, "share": 1}}, {"canary": None}),
        ({"live_version": 2}, {"live_version": 1}),
    ],
    ids=["canary", "promotion and rollback"],
)
def test_a_version_that_serves_again_does_not_resume_its_old_state(server, name, there, back):
    for sequence in ("again", "finished"):
        assert total(step(server, name, sequence, 1000, sequence_start=True)) == 1000
    change(server, name, **there)
    first = step(server, name, "again", sequence_start=True)
    assert (first.json()["version"], total(first), total(step(server, name, "again"))) == (2, 1, 2)
    assert step(server, name, "finished", sequence_end=True).status_code in (200, 409)
    change(server, name, **back)
    is_lost(step(server, name, "again"))
    is_lost(step(server, name, "finished"))


def test_an_id_is_one_sequence_in_all_versions(server, name):
    step(server, name, 5, 1000, sequence_start=True)
    assert total(step(server, name, 5, version=1)) == 1001
    assert total(step(server, name, 5, version=2, sequence_start=True)) == 1
    assert total(step(server, name, 5, version=2)) == 2
    is_lost(step(server, name, 5, version=1))
    is_lost(step(server, name, 5, version=2))  # It has missed a step.


def test_sequences_go_on_through_a_canary_a_shadow_and_the_canarys_promotion(server, name):
    step(server, name, "before", 10, sequence_start=True)
    change(server, name, canary={"version": 2, "share": 1}, shadow={"version": 2, "share": 1})
    step(server, name, "during", 20, sequence_start=True)
    change(server, name, canary={"version": 2, "share": 1e-6})
    replies = [step(server, name, sequence) for sequence in ("before", "during")]
    assert [(one.json()["version"], total(one)) for one in replies] == [(1, 11), (2, 21)]
    change(server, name, live_version=2)
    assert total(step(server, name, "during")) == 22


def test_replicas_come_and_go_and_no_old_state_returns(server, name):
    ids = range(1, 25)
    for sequence in ids:
        step(server, name, sequence, 1000, sequence_start=True)
    change(server, name, replicas=2)
    eventually(lambda: ready_replicas(server, name) == 2)
    for sequence in ids:
        assert total(step(server, name, sequence)) == 1001
        assert total(step(server, name, sequence, sequence_start=True)) == 1
    change(server, name, replicas=1)
    eventually(lambda: ready_replicas(server, name) == 1)
    replies = [step(server, name, sequence) for sequence in ids]
    assert {total(one) if one.is_success else one.status_code for one in replies} == {2, 409}


@pytest.mark.parametrize("flag", ["sequence_start", "sequence_end"])
def test_a_refused_start_or_end_leaves_nothing_for_the_next_step(server, name, flag):
    step(server, name, flag, 1000, sequence_start=True)
    refusal(server.infer(name, {"x": [[1]]}, sequence_id=flag, **{flag: True}), 422)
    is_lost(step(server, name, flag))


def test_a_step_that_ran_and_was_then_refused_is_not_counted_twice(server):
    counter = graph("""
        g (int32[N, 2] x, int32[N, 2] total) => (int32[N, 2] y, int32[N, 2] next_total) {
            next_total = Add(total, x)
            y = Identity(next_total)
        }""")
    name = server.deploy(counter, **STATE)["model"]
    assert total(step(server, name, 3, sequence_start=True)) == 1
    assert "top_k needs" in refusal(step(server, name, 3, top_k=1), 422)
    is_lost(step(server, name, 3))


def test_a_refused_step_of_a_stream_ends_its_sequence(server, name):
    with stream_of(server, name) as (send, reply):
        send(9, 1000, sequence_start=True)
        send(9, 1, np.int8, parameters={"threshold": "malformed"})
        send(9, 1)
        assert reply() == 1000
        assert "threshold" in reply()
        assert "Start it again" in reply()


def test_each_key_has_its_own_ids_on_every_protocol(server, name):
    named = server.http.post("/keys", json={"name": unique_name()}).json()["key"]
    # The two from the environment are both the first of their lists.
    sums = {ADMIN: 1000, INFER: 2000, named: 3000}
    for key, first in sums.items():
        with server.client(headers=bearer(key)) as team:
            is_lost(step(server, name, 77, client=team))
            assert total(step(server, name, 77, first, client=team, sequence_start=True)) == first
    x = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 0]}
    for key, first in sums.items():
        body = {"inputs": [x], "parameters": {"sequence_id": 77}}
        reply = server.http.post(f"/v2/models/{name}/infer", json=body, headers=bearer(key))
        assert reply.json()["outputs"][0]["data"] == [first + 1, 0]
    for key, first in sums.items():
        with stream_of(server, name, key) as (send, reply):
            send(77, 1, sequence_end=True)
            assert reply() == first + 2
