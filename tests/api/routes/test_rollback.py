"""A rollback returns to what was live before, and nothing else goes on answering."""

import pytest

from enginesmith import Client
from tests.cli.test_commands import run_on
from tests.support.models import scale
from tests.support.operations import ONES, blob_path, corrupt, factor_of, require_rtx
from tests.support.service import refusal, unique_name


def deploy(service, *factors, name=None, **fields):
    """Uploads a version for each factor, and returns the model's name."""
    name = name or unique_name()
    for factor in factors:
        service.deploy(scale(factor), name=name, **fields)
    return name


def roll_back(service, name, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return service.http.post(f"/models/{name}/rollback", json=body, headers=headers)


def live_build(service, name):
    return service.infer(name, ONES).json()["build"]


@pytest.fixture
def client(service):
    with Client(service.url, trust_env=False) as opened:
        yield opened


def test_it_never_returns_to_what_a_rollback_left(each_service):
    service, name = each_service, deploy(each_service, 2, 3)
    assert roll_back(service, name).json()["live_version"] == 1
    deploy(service, 4, name=name)
    assert factor_of(service, name) == 2
    model = service.http.post(f"/models/{name}/versions/3/promote").json()
    third, _, first = model["builds"]
    assert [build["rolled_back"] for build in model["builds"]] == [False, True, False]
    assert (model["rollback_build"], model["live_if_deleted"]) == (first["id"], 1)

    model = roll_back(service, name).json()
    assert (model["live_version"], model["pinned"], model["rollback_build"]) == (1, True, None)
    assert factor_of(service, name) == 2
    refusal(roll_back(service, name), 409, "no_earlier_version")
    event = service.http.get("/events", params={"model": name}).json()["items"][0]
    assert (event["action"], event["version"]) == ("rolled_back", 1)
    assert (event["details"]["build"], event["details"]["from_build"]) == (first["id"], third["id"])


@pytest.mark.parametrize("factors", [(2, 3), (2,)], ids=["an earlier version", "none"])
def test_it_ends_the_canary_and_the_shadow(service, client, factors):
    name = deploy(service, 4, name=deploy(service, *factors), stage=True)
    trial = {"version": len(factors) + 1, "share": 1}
    client.update_model(name, canary=trial, shadow=trial)
    assert factor_of(service, name) == 4
    assert "Ended the canary and the shadow" in run_on(service.url, "rollback", name).stdout
    model = client.model(name)
    assert (model["canary"], model["shadow"], model["live_version"]) == (None, None, 1)
    assert factor_of(service, name) == 2


def test_it_steps_back_through_the_builds_of_a_version(service, client):
    name = deploy(service, 2, 3)
    uploaded = live_build(service, name)
    rebuilt = client.rebuild(name, 2, batching="off")["build"]["id"]
    promoted = client.rebuild(name, 2, dims="N=1:2:4", stage=True)["build"]["id"]
    client.promote(name, 2)
    client.rollback(name)
    assert live_build(service, name) == rebuilt
    run_on(service.url, "rollback", name, "--latest")
    assert live_build(service, name) == promoted
    run_on(service.url, "rollback", uploaded[:12])
    assert live_build(service, name) == uploaded
    assert client.rollback(name)["live_version"] == 1


def test_it_returns_to_the_build_that_was_live_and_not_to_a_later_one(service, client):
    first = live_build(service, name := deploy(service, 2))
    deploy(service, 3, name=name)
    client.rebuild(name, 1, batching="off")
    client.rollback(name)
    assert live_build(service, name) == first


def test_a_retry_takes_no_second_step(each_service):
    name = deploy(each_service, 2, 3, 4)
    for _ in range(2):
        assert roll_back(each_service, name, "incident-7").json()["live_version"] == 2
        assert roll_back(each_service, name, version=2).json()["live_version"] == 2
    refusal(roll_back(each_service, name, "incident-7", version=1), 422, "idempotency_key_reused")
    assert roll_back(each_service, name, "incident-8").json()["live_version"] == 1


def test_it_passes_over_what_is_deleted_or_does_not_load(service, client):
    name = deploy(service, 2, 7351, 3, 4)
    client.delete(name, 3)
    client.unload(name)
    version = client.version(name, 2)
    # Without its upload, no repair of the engine can take its place.
    for blob in (version["builds"][0]["engine"], version["file"]):
        corrupt(blob_path(service, blob))
    refusal(roll_back(service, name, version=2), 409, "cannot_run_here")
    assert factor_of(service, name) == 4
    assert client.rollback(name)["live_version"] == 1
    assert factor_of(service, name) == 2
    client.delete(name)


def test_it_starts_from_what_answers_where_the_newest_cannot_run(service, client):
    require_rtx()
    name = deploy(service, 31, name=deploy(service, 2, 3), backend="tensorrt")
    assert factor_of(service, name) == 3
    assert client.rollback(name)["live_version"] == 1


def test_a_refused_rollback_leaves_the_canary(service, client):
    name = deploy(service, 3, name=deploy(service, 2), stage=True)
    before = client.update_model(name, canary={"version": 2, "share": 0.5})
    refusal(roll_back(service, name, version=9), 404, "unknown_version")
    refusal(roll_back(service, name, build="0" * 32), 422, "unknown_build")
    refusal(roll_back(service, name, to=1), 422)
    assert client.model(name)["canary"] == before["canary"]
