"""State that stays on the server between requests."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.batches import together
from tests.support.models import accumulator, graph, scale
from tests.support.operations import NO_GPU, ONES
from tests.support.service import Service, eventually, output, refusal, unique_name

STATE = {"state": " total = next_total "}


@pytest.fixture(scope="module")
def name(shared_service):
    return shared_service.deploy(accumulator(), **STATE)["model"]


def step(service, name, sequence, x=1, **options):
    return service.infer(name, {"x": [[x, 0]]}, sequence_id=sequence, **options)


def total(response):
    return output(response)[0, 0]


def test_a_sequence_has_a_start_and_an_end(service, name):
    assert "sequence_start" in refusal(step(service, name, 7), 409, "sequence_lost")
    first = step(service, name, 7, sequence_start=True)
    assert (list(first.json()["outputs"]), total(first)) == (["y"], 1)
    refusal(service.infer(name, {"x": [[1]]}, sequence_id=7), 422)
    assert "is [1, 1, 2]" in refusal(service.infer(name, {"x": [[1, 0]] * 2}, sequence_id=7), 422)
    assert output(step(service, name, "7", 2, outputs=["next_total"]), "next_total")[0, 0, 0] == 3
    tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [4, 0]}
    body = {"inputs": [tensor], "parameters": {"sequence_id": 7, "sequence_end": True}}
    assert service.http.post(f"/v2/models/{name}/infer", json=body).json()["outputs"][0][
        "data"
    ] == [7, 0]
    refusal(step(service, name, 7), 409, "sequence_lost")


def test_a_client_may_give_the_first_state_or_keep_it_itself(service, name):
    given = {"x": [[1, 0]], "total": [[[10, 0]]]}
    assert total(service.infer(name, given)) == 11
    refusal(service.infer(name, {"x": [[1, 0]]}), 422, "missing_input")
    assert total(service.infer(name, given, sequence_id="own", sequence_start=True)) == 11
    refusal(service.infer(name, given, sequence_id="own"), 422, "unknown_input")
    assert total(step(service, name, "own")) == 12
    assert total(step(service, name, "own", sequence_start=True)) == 1
    refusal(service.infer(name, given, sequence_end=True), 422, "invalid_request")
    plain = service.deploy(scale())["model"]
    assert "state=" in refusal(service.infer(plain, ONES, sequence_id=1), 422)


def test_sequences_share_a_run_and_one_sequences_steps_never_do(service, name):
    ids = [unique_name() for _ in range(3)]
    for sequence in ids:
        step(service, name, sequence, sequence_start=True)
    bodies = [{"inputs": {"x": [[1, 0]]}, "sequence_id": sequence} for sequence in ids * 2]
    replies = together(service, name, bodies)
    assert sorted(map(total, replies)) == [2, 2, 2, 3, 3, 3]
    assert {reply.json()["batch_size"] for reply in replies} == {3}


def test_many_sequences_on_two_replicas_each_get_their_own_sums(service):
    name = service.deploy(accumulator(), **STATE)["model"]
    service.http.patch(f"/models/{name}", json={"replicas": 2})

    def ready():
        engines = service.http.get("/system").json()["engines"]
        return [engine["state"] for engine in engines if engine["model"] == name]

    def stream(seed):
        values = np.random.default_rng(seed).integers(0, 99, 15)
        replies = (
            step(service, name, seed, int(x), sequence_start=not n) for n, x in enumerate(values)
        )
        assert list(map(total, replies)) == values.cumsum().tolist()

    eventually(
        lambda: ready() == ["ready"] * 2 and service.http.post(f"/v2/repository/models/{name}/load")
    )
    eventually(lambda: ready() == ["ready"] * 2)
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(stream, range(1, 25)))
    service.http.delete(f"/models/{name}")


def test_sequences_are_bounded_and_a_lost_state_is_an_error(tmp_path):
    with Service(tmp_path, max_sequences=2, sequence_idle_seconds=3, environment=NO_GPU) as service:
        name = service.deploy(accumulator(), **STATE)["model"]
        for sequence in "ab":
            assert total(step(service, name, sequence, sequence_start=True)) == 1
        refusal(step(service, name, "c", sequence_start=True), 429, "too_many_sequences")
        time.sleep(3.1)
        refusal(step(service, name, "a"), 409, "sequence_lost")
        assert total(step(service, name, "c", sequence_start=True)) == 1
        service.http.post(f"/v2/repository/models/{name}/unload")
        refusal(step(service, name, "c"), 409, "sequence_lost")


GROWING = "g (float[N, 2] x, float[N, L] past) => (more) { more = Concat <axis = 1> (past, x) }"


@pytest.mark.parametrize(
    ("model", "state", "cause"),
    [
        (accumulator(), "next_total=total", "INPUT=OUTPUT"),
        (accumulator(), "total=y", "one type and shape"),
        (graph(GROWING), "past=more", "A cache that grows"),
    ],
    ids=["swapped", "other shape", "growing"],
)
def test_a_pair_that_cannot_be_a_state_is_refused(service, model, state, cause):
    found = service.upload(model, state=state).json()["build"]["findings"][0]
    assert (found["code"], cause in found["fix"]) == ("state_mismatch", True)
