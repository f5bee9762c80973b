"""Models and versions, and which of them serves."""

import pytest

from tests.support.models import graph, scale
from tests.support.operations import (
    ONES,
    Load,
    blob_path,
    factor_of,
    held_build,
    log_of,
    require_rtx,
    serving,
)
from tests.support.service import refusal, unique_name


def test_models_are_listed_in_pages(each_service):
    stem = unique_name()
    names = [f"{stem}{letter}" for letter in "abc"]
    for name in reversed(names):
        each_service.upload(scale(), name=name, wait=False)
    first = each_service.http.get("/models", params={"limit": 2, "cursor": stem}).json()
    assert [model["name"] for model in first["items"]] == names[:2]
    rest = each_service.http.get("/models", params={"limit": 1000, "cursor": first["next"]}).json()
    assert (rest["items"][0]["name"], rest["next"]) == (names[2], None)


def test_a_version_number_is_never_used_again(each_service):
    name, http = unique_name(), each_service.http

    def upload():
        return each_service.upload(scale(), name=name, wait=False).json()

    first, second = upload(), upload()
    assert (first["version"], second["version"]) == (1, 2)
    assert http.delete(f"/models/{name}/versions/2").status_code == 204
    refusal(http.get(f"/models/{name}/versions/2"), 404, "unknown_version")
    refusal(http.get(f"/builds/{second['build']['id']}"), 404, "unknown_build")
    assert [version["version"] for version in http.get(f"/models/{name}").json()["versions"]] == [1]
    assert http.delete(f"/models/{name}").status_code == 204
    refusal(http.get(f"/models/{name}"), 404, "unknown_model")
    refusal(each_service.infer(name, ONES), 404, "unknown_model")
    assert name not in http.get("/models", params={"limit": 1000}).text
    assert upload()["version"] == 3


def test_versions_go_live_and_roll_back_under_load_with_no_failed_request(each_service):
    name, http = each_service.deploy(scale(2))["model"], each_service.http
    with Load(each_service, name) as load:
        load.wait_for_answers(1)
        each_service.deploy(scale(3), name=name)
        assert factor_of(each_service, name) == 3
        assert factor_of(each_service, name, version=1) == 2
        load.wait_for_answers(2)

        pinned = http.patch(f"/models/{name}", json={"live_version": 1}).json()
        assert (pinned["live_version"], pinned["pinned"]) == (1, True)
        assert factor_of(each_service, name) == 2
        load.wait_for_answers(1)

        following = http.patch(f"/models/{name}", json={"live_version": None}).json()
        assert (following["live_version"], following["pinned"]) == (2, False)
        load.wait_for_answers(2)

        http.delete(f"/models/{name}/versions/2")
        assert factor_of(each_service, name) == 2
        load.wait_for_answers(1)
    assert (load.failures, load.wrong) == ({}, [])


def test_deleting_the_pinned_version_pins_the_nearest_older_one_that_serves(each_service):
    require_rtx()
    name, http = each_service.deploy(scale(2))["model"], each_service.http
    each_service.deploy(scale(3), name=name)
    unknown = graph("g (float[1] x) => (float[1] y) { y = Unheard(x) }")
    refusal(each_service.upload(unknown, name=name), 422, "build_failed")
    each_service.deploy(scale(31), name=name, backend="tensorrt")  # It cannot run here.
    each_service.deploy(scale(2), name=name)
    http.patch(f"/models/{name}", json={"live_version": 5})
    each_service.deploy(scale(3), name=name)

    for live, successor, pinned in ((5, 2, True), (2, 1, True), (1, 6, False)):
        assert each_service.infer(name, ONES).json()["version"] == live
        assert http.get(f"/models/{name}").json()["live_if_deleted"] == successor
        assert http.delete(f"/models/{name}/versions/{live}").status_code == 204
        model = http.get(f"/models/{name}").json()
        assert (model["live_version"], model["pinned"]) == (successor, pinned)
    assert each_service.infer(name, ONES).json()["version"] == 6
    assert model["live_if_deleted"] is None


def test_the_newest_build_serves_unless_one_is_pinned(each_service):
    first, http = each_service.deploy(scale()), each_service.http
    name, path = first["model"], f"/models/{first['model']}/versions/1"
    with Load(each_service, name) as load:
        response = http.post(f"{path}/builds?wait=true", json={"dims": "N=1:2:4"})
        assert response.status_code == 201, response.text
        second = response.json()["build"]
        assert second["profiles"]["default"]["x"]["max"] == [4, 4]
        assert each_service.infer(name, ONES).json()["build"] == second["id"]
        for pin, expected in ((first["id"], first), (None, second)):
            version = http.patch(path, json={"active_build": pin}).json()
            assert version["active_build"] == pin
            assert version["serving"] == {"state": "ready", "build": expected["id"], "reason": None}
            assert each_service.infer(name, ONES).json()["build"] == expected["id"]
    assert (load.failures, load.wrong) == ({}, [])
    assert [build["id"] for build in version["builds"]] == [second["id"], first["id"]]
    refusal(http.patch(path, json={"active_build": "0" * 32}), 422, "unknown_build")


def test_a_version_that_is_not_built_yet_says_so(service):
    with held_build(service) as build:
        name = build["model"]
        assert build["id"] in refusal(service.infer(name, {"x": [1]}), 409, "not_built")
        assert serving(service, name)["state"] == "unavailable"
        assert service.http.get(f"/models/{name}").json()["live_version"] is None
        pin = service.http.patch(f"/models/{name}/versions/1", json={"active_build": build["id"]})
        refusal(pin, 409, "not_built")


def test_equal_builds_share_an_engine_that_goes_with_the_last_of_them(each_service):
    first, second = each_service.deploy(scale(41)), each_service.deploy(scale(41))
    assert "Reusing the engine of an earlier build" in log_of(each_service, second)
    for field in ("engine", "profiles", "findings", "verification"):
        assert second[field] == first[field]
    version = each_service.http.get(f"/models/{first['model']}/versions/1").json()
    files = [blob_path(each_service, blob) for blob in (first["engine"], version["file"])]

    each_service.http.delete(f"/models/{first['model']}")
    assert all(file.exists() for file in files)
    assert factor_of(each_service, second["model"]) == 41
    each_service.http.delete(f"/models/{second['model']}")
    assert not any(file.exists() for file in files)


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", "/models/absent", None, 404),
        ("GET", "/models/a%00b", None, 404),
        ("DELETE", "/models/absent", None, 404),
        ("DELETE", "/models/absent/versions/99999999999999999999", None, 404),
        ("POST", "/models/absent/versions/1/builds", {}, 404),
        ("PATCH", "/models/absent", {"live_version": 1}, 404),
        ("PATCH", "/models/absent", {"live": 1}, 422),
        ("PATCH", "/models/absent", [1], 422),
        ("GET", "/models?limit=0", None, 422),
        ("GET", "/models?cursor=%00", None, 422),
        ("GET", "/builds/a%00b", None, 404),
        ("GET", "/builds/absent/logs", None, 404),
        ("GET", "/builds/absent/engine", None, 404),
        ("POST", "/builds/absent/cancel", None, 404),
        ("GET", "/builds?state=sleeping", None, 422),
        ("GET", "/builds?cursor=99999999999999999999", None, 422),
    ],
)
def test_wrong_names_and_values_are_refused(each_service, method, path, body, status):
    assert refusal(each_service.http.request(method, path, json=body), status)
