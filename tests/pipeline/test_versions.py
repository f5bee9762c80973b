"""A pipeline's upload, and its life as a version."""

import re

import pytest

from tests.support.models import scale
from tests.support.operations import ONES, factor_of, log_of
from tests.support.pipelines import CHAIN, ROW, example, upload_pipeline
from tests.support.service import eventually, refusal, unique_name

CALLING = "async def infer(inputs, models):\n    return await next(iter(models.values()))(**inputs)"


def client_of(server, role, models):
    made = server.http.post("/keys", json={"name": unique_name(), "role": role, "models": models})
    return server.client(headers={"Authorization": f"Bearer {made.json()['key']}"})


def test_pipelines_are_off_by_default(service):
    assert "ENGINESMITH_PIPELINES" in refusal(upload_pipeline(service, CHAIN), 403, "pipelines_off")


def test_a_limited_key_calls_a_pipeline_and_brings_no_code(server):
    with client_of(server, "admin", ["chain", "triple"]) as limited:
        assert server.infer("chain", ONES, limited).is_success
        refusal(server.infer("double", ONES, limited), 404)
        refusal(upload_pipeline(server, CHAIN, client=limited, name="chain"), 403)
        refusal(limited.post("/models/chain/versions/1/builds", json={}), 403)
    with client_of(server, "admin", ["triple"]) as owner:
        assert "chain" not in refusal(owner.delete("/models/triple"), 409, "in_use")


@pytest.mark.parametrize(
    ("code", "finding", "words"),
    [
        ("x = 1\nasync def infer(inputs, models)\n", "pipeline_syntax", "Line 2 is not valid"),
        (
            f"{CALLING}\n    import absent.part",
            "pipeline_package_missing",
            "Line 3 imports 'absent'",
        ),
        ("\n\n#\nopen('keys.txt')", "pipeline_import_failed", "Line 2 raised FileNotFoundError"),
        (CALLING.encode("utf-16"), "pipeline_syntax", "Save it as UTF-8"),
        ("import os; os.abort()", "pipeline_import_failed", "SIGABRT"),
        ("def infer(inputs, models): pass", "pipeline_interface", "not an async function"),
        (f"INPUTS = {{'x': 'float'}}\n{CALLING}", "pipeline_interface", "'x' is 'float'"),
    ],
)
def test_a_fault_in_the_file_is_a_finding(server, code, finding, words):
    response = upload_pipeline(server, code)
    assert words in refusal(response, 422, "build_failed")
    assert response.json()["build"]["findings"][0]["code"] == finding


def test_a_wrong_upload_is_refused_at_once(server):
    def refused(**fields):
        return refusal(upload_pipeline(server, CHAIN, **fields), 422)

    assert "no model 'absent'" in refused(uses="absent")
    assert "no version 9" in refused(uses="double:9")
    assert "NAME:VERSION" in refused(uses="double:new")
    assert "two versions" in refused(uses="double:1,double:2")
    assert "chain -> chain" in refused(name="chain", uses="chain")
    assert "double -> chain -> double" in refused(name="double", uses="chain")
    assert "'precision'" in refused(precision="fp16")
    assert "Rename" in refused(data={"pipeline.py": ""})
    assert "examples" in refused(examples=[{"reply": {}}])
    assert "only serves a pipeline" in refusal(server.upload(scale(2), uses="double"), 422)


def test_a_pipeline_is_released_and_rolled_back_with_its_models(server):
    part, name = server.deploy(scale(2))["model"], unique_name()

    def upload(factor, **fields):
        examples = [example(ROW, [[factor * value for value in ROW[0]]])]
        return upload_pipeline(server, CALLING, examples, name=name, uses=part, **fields)

    repeatable = {"Idempotency-Key": name}
    first = upload(2, headers=repeatable).json()["build"]
    assert (first["pipeline"]["uses"], first["verification"]["end_to_end"]) == ({part: 1}, True)
    server.deploy(scale(5), name=part)
    assert factor_of(server, name) == 2
    assert upload(2, headers=repeatable).json()["version"] == 1

    wrong = upload(2, if_changed="true")
    assert "Example 1" in refusal(wrong, 422, "build_failed")
    build = server.build(wrong.json()["build"]["id"])
    assert (build["state"], build["findings"][0]["code"]) == ("failed", "example_differs")
    refusal(server.infer(name, ONES, version=2), 409, "build_failed")
    assert upload(5, stage="true").json()["version"] == 3
    assert (factor_of(server, name), factor_of(server, name, version=3)) == (2, 5)

    report = server.http.post(f"/models/{name}/compare", json={"version": 3}).json()
    assert (report["inputs"], report["outputs"]["y"]["max_abs_error"]) == ("examples", 12)
    assert report["speed"]["speedup"] > 0
    trials = f"/models/{name}"
    assert server.http.patch(trials, json={"shadow": {"version": 3, "share": 1}}).is_success
    differed = re.compile(rf'shadow_answers.*model="{name}",outcome="differed".* [1-9]')
    eventually(
        lambda: factor_of(server, name) and differed.search(server.http.get("/metrics").text)
    )
    canary = {"shadow": None, "canary": {"version": 3, "share": 0.5}}
    assert server.http.patch(trials, json=canary).is_success
    assert {factor_of(server, name) for _ in range(40)} == {2, 5}
    assert server.http.post(f"/models/{name}/versions/3/promote", json={}).is_success
    assert factor_of(server, name) == 5
    assert server.http.post(f"/models/{name}/rollback", json={}).is_success
    assert (factor_of(server, name), factor_of(server, part)) == (2, 5)

    assert f"{name}:1" in refusal(server.http.delete(f"/models/{part}/versions/1"), 409, "in_use")
    refusal(server.http.delete(f"/models/{part}"), 409, "in_use")
    rebuilt = server.http.post(
        f"/models/{name}/versions/1/builds?wait=true", json={"tolerance": 0.1}
    )
    assert rebuilt.json()["build"]["pipeline"]["uses"] == {part: 1}
    again = server.http.post(f"/models/{name}/versions/1/builds?wait=true", json={"tolerance": 0.1})
    assert "examples run" in log_of(server, again.json()["build"])
    assert server.http.get(f"/models/{name}/versions/1/file").text == CALLING
    assert server.http.delete(f"/models/{name}").is_success
    assert server.http.delete(f"/models/{part}").is_success
