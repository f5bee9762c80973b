"""Stage, compare, canary, shadow and promote, through HTTP and the commands."""

import numpy as np
import pytest

from tests.cli.test_commands import run_on
from tests.support import models
from tests.support.service import eventually, npz, output, refusal

ROW = {"x": [[1, 2, 3, 4]]}
SAMPLE = np.arange(80, dtype=np.float32).reshape(20, 4) + 1


def labels(text):
    return ("labels", ("labels.txt", text.encode()))


@pytest.fixture(scope="module")
def builds(shared_service):
    """Version 1 is live. Staged: 2 ranks the classes the other way, and 3 takes other rows."""
    sample = ("sample", ("sample.npz", npz(x=SAMPLE)))
    first = shared_service.deploy(models.scale(2), files=[sample, labels("a\nb\nc\nd")])
    staged = {"name": first["model"], "stage": " True"}
    second = shared_service.deploy(models.scale(-2), files=[labels("a\nb\nc\nd")], **staged)
    return first, second, shared_service.deploy(models.scale(2, "N, 5"), **staged)


@pytest.fixture
def name(service, builds):
    yield builds[0]["model"]
    patch(service, builds[0]["model"], canary=None, shadow=None).raise_for_status()


def patch(service, name, **changes):
    return service.http.patch(f"/models/{name}", json=changes)


def trials(service, name, version):
    usage = service.http.get(f"/models/{name}/usage").json()["versions"]
    return next((one["trials"] for one in usage if one["version"] == version), {})


def test_a_staged_version_answers_only_by_name(service, builds, name):
    model = service.http.get(f"/models/{name}").json()
    assert (model["live_version"], model["live_if_deleted"]) == (1, None)
    assert [one["staged"] for one in model["versions"]] == [False, True, True]
    assert model["versions"][2]["serving"]["state"] == "ready"
    assert output(service.infer(name, ROW))[0, 0] == 2
    assert output(service.infer(name, ROW, version=2))[0, 0] == -2
    assert service.infer(name, ROW, build=builds[1]["id"]).json()["version"] == 2
    tensor = {"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]}
    body = {"inputs": [tensor], "parameters": {"build": builds[1]["id"]}}
    assert service.http.post(f"/v2/models/{name}/infer", json=body).json()["model_version"] == "2"
    refusal(service.infer(name, ROW, version=1, build=builds[1]["id"]), 404, "unknown_build")


def test_other_inputs_than_the_live_versions_get_a_warning(builds):
    warnings = [[f for f in b["findings"] if f["code"] == "interface_changed"] for b in builds]
    assert [len(found) for found in warnings] == [0, 0, 1]
    assert "Input 'x' was FP32 [-1, 4], and is FP32 [-1, 5]." in warnings[2][0]["message"]


def test_every_build_has_its_speed_and_memory(service, builds):
    timings = builds[0]["speed"]["timings"]
    assert [one["batch_size"] for one in timings] == [1, 2, 4, 8, 16, 32, 64]
    for one in timings:
        assert one["shapes"] == {"x": [one["batch_size"], 4]}
        rows = one["rows_per_second"] * one["latency_ms"] / 1000
        assert rows == pytest.approx(one["batch_size"], rel=0.01)
    assert builds[0]["speed"]["memory_bytes"] > 0
    assert "ROWS/S" in run_on(service.url, "builds", builds[0]["id"]).stdout


def test_compare_measures_on_the_sample_and_counts_as_no_traffic(service, builds, name):
    def counts():
        usage = service.http.get(f"/models/{name}/usage").json()["versions"]
        traffic = service.http.get(f"/models/{name}/traffic").json()
        return sum(one["requests"] for one in usage), traffic["requests"]

    before = counts()
    report = service.http.post(f"/models/{name}/compare", json={"version": 2}).json()
    assert (report["compatible"], report["inputs"], report["rows"]) == (True, "sample", 20)
    assert report["against"] == {"version": 1, "build": builds[0]["id"]}
    found = report["outputs"]["y"]
    assert (found["max_abs_error"], found["top_class_agreement"]) == (4 * SAMPLE.max(), 0)
    assert found["cosine"] == pytest.approx(-1)
    assert [one["batch_size"] for one in report["speed"]["batches"]] == [1, 8]
    assert counts() == before

    newest = service.http.post(f"/models/{name}/compare").json()
    assert (newest["version"], newest["compatible"], newest["outputs"]) == (3, False, {})
    body = {"build": builds[1]["id"], "against": builds[1]["id"]}
    same = service.http.post(f"/models/{name}/compare", json=body).json()
    assert (same["inputs"], same["outputs"]["y"]["max_abs_error"]) == ("generated", 0)


def test_the_compare_command_exits_past_a_limit(service, builds, name):
    assert "is compatible" in run_on(service.url, "compare", f"{name}:2", "--max-error", 320).stdout
    flipped = run_on(service.url, "compare", builds[1]["id"][:8], "--min-agreement", 0.99, status=1)
    assert "top_class_agreement of 0" in flipped.stderr
    run_on(service.url, "compare", name, status=1)
    limits = ("--allow-incompatible", "--max-error", 1, "--against", 2, "--json")
    (breach,) = run_on(service.url, "compare", name, *limits, status=1)["breaches"]
    assert "No output has a max_abs_error" in breach


def test_a_canary_takes_its_share_of_the_requests_that_name_no_version(service, name):
    assert "25%" in run_on(service.url, "canary", f"{name}:2", "--share", "25 %").stdout
    versions = [service.infer(name, ROW).json()["version"] for _ in range(200)]
    assert 15 < versions.count(2) < 95
    assert {service.infer(name, ROW, version=1).json()["version"] for _ in range(30)} == {1}
    metrics = service.http.get("/metrics").text
    assert f'trial_share{{model="{name}",role="canary",version="2"}} 0.25' in metrics
    counted = f'{{model="{name}",outcome="answered",role="canary",version="2"}} {versions.count(2)}'
    assert f"trial_requests_total{counted}" in metrics
    run_on(service.url, "canary", name, "--end")
    assert {service.infer(name, ROW).json()["version"] for _ in range(30)} == {1}


def test_a_failing_canary_ends_by_itself_and_says_why(service, name):
    patch(service, name, canary={"version": 3, "share": 0.5}).raise_for_status()

    def ended():
        for _ in range(20):
            service.infer(name, ROW)
        return service.http.get(f"/models/{name}").json()["failed_canary"]

    assert "most often with shape_outside_profile" in eventually(ended)["reason"]
    assert service.http.get(f"/models/{name}").json()["canary"] is None
    assert {service.infer(name, ROW).status_code for _ in range(20)} == {200}
    assert f"The canary {name}:3 ended" in run_on(service.url, "models", name).stdout


@pytest.mark.parametrize(("version", "outcome"), [(2, "answered"), (3, "shape_outside_profile")])
def test_a_shadow_gets_copies_and_harms_no_request(service, name, version, outcome):
    run_on(service.url, "shadow", f"{name}:{version}")
    before, sent = service.http.get(f"/models/{name}/traffic").json()["requests"], 0

    def copied():
        nonlocal sent
        sent += 1
        assert output(service.infer(name, ROW))[0, 0] == 2
        return trials(service, name, version).get("shadow", {}).get(outcome)

    eventually(copied)
    assert service.http.get(f"/models/{name}/traffic").json()["requests"] == before + sent


def test_a_shadow_reports_how_often_it_agrees(service, name):
    def agreement():
        usage = service.http.get(f"/models/{name}/usage").json()["versions"]
        found = next((one["agreement"] for one in usage if one["version"] == 2), None)
        return (found["agreed"], found["compared"] - found["agreed"]) if found else (0, 0)

    patch(service, name, shadow={"version": 2}).raise_for_status()
    # Both rank the first of equal scores highest.
    eventually(lambda: service.infer(name, {"x": [[0, 0, 0, 0]]}) and agreement()[0])
    eventually(lambda: service.infer(name, ROW) and agreement()[1])
    metrics = service.http.get("/metrics").text
    assert f'shadow_answers_total{{model="{name}",outcome="differed",version="2"}}' in metrics
    assert "It agrees with the live version on" in run_on(service.url, "models", name).stdout


@pytest.mark.parametrize(
    ("canary", "status", "code"),
    [
        ({"version": 1, "share": 0.1}, 409, "already_live"),
        ({"version": 9, "share": 0.1}, 404, "unknown_version"),
        ({"version": 2, "share": 10}, 422, "invalid_request"),
        ({"version": 2}, 422, "invalid_request"),
        ({"share": 0.1}, 422, "invalid_request"),
        ({"build": "nope", "share": 0.1}, 422, "unknown_build"),
    ],
)
def test_a_wrong_canary_changes_nothing(service, name, canary, status, code):
    refusal(patch(service, name, canary=canary, keep_loaded=True), status, code)
    assert not service.http.get(f"/models/{name}").json()["keep_loaded"]


def test_bench_sends_real_requests(service, name):
    def rows():
        usage = service.http.get(f"/models/{name}/usage").json()["versions"]
        return sum(one["rows"] for one in usage if one["version"] == 2)

    before, flags = rows(), ("--seconds", 0.2, "--concurrency", "1, 3", "--batch-size", 5)
    report = run_on(service.url, "bench", f"{name}:2", *flags, "--json")
    assert report["shapes"] == {"x": [5, 4]}
    assert [(one["concurrency"], one["failures"]) for one in report["results"]] == [
        (1, {}),
        (3, {}),
    ]
    assert rows() - before > 5 * sum(one["requests"] for one in report["results"]) > 0


def test_bench_says_when_a_canary_shares_its_requests(service, name):
    patch(service, name, canary={"version": 2, "share": 0.25})
    done = run_on(service.url, "bench", name, "--seconds", 0.1, "--concurrency", 1)
    patch(service, name, canary=None)
    assert "The canary, version 2, answers 25% of these requests." in done.stderr


def test_a_first_version_and_a_rebuild_wait_for_their_promotion(service):
    reply = service.upload(models.scale(2), stage="true").json()
    name, first = reply["name"], reply["build"]["id"]
    assert reply["staged"]
    assert "/versions/1/promote" in refusal(service.infer(name, ROW), 409, "staged")
    assert "Version 1" in run_on(service.url, "promote", f"{name}:1").stdout

    patch(service, name, live_version=1).raise_for_status()
    again = service.http.post(f"/models/{name}/versions/1/builds?wait=true", json={"stage": True})
    second = again.json()["build"]["id"]
    assert service.infer(name, ROW, version=1).json()["build"] == first
    assert service.infer(name, ROW, build=second).json()["build"] == second
    patch(service, name, canary={"build": second, "share": 1}).raise_for_status()
    assert service.infer(name, ROW).json()["build"] == second

    promoted = service.http.post(f"/models/{name}/versions/1/promote").json()
    assert (promoted["canary"], promoted["versions"][0]["serving"]["build"]) == (None, second)
    assert service.infer(name, ROW, build=first).json()["build"] == first
    assert service.infer(name, ROW).json()["build"] == second
