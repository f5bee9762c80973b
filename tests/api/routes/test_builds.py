"""The queue, logs and downloads."""

import hashlib
import io
import json

import onnx

from tests.support.builds import CASES
from tests.support.models import scale
from tests.support.operations import (
    ONES,
    blob_path,
    corrupt,
    factor_of,
    held_build,
    is_gone,
    log_of,
    require_rtx,
    scratch_folders,
    serving,
)
from tests.support.service import eventually, refusal

EVENTS = {"Accept": "text/event-stream"}


def read_until(lines, words):
    taken = [next(lines)]
    while words not in taken[-1]:
        taken.append(next(lines))
    return taken


def test_builds_are_listed_newest_first_and_can_be_cancelled(each_service):
    http = each_service.http
    with held_build(each_service) as running:
        name, child = running["model"], each_service.children("steps.main")[0]
        again = f"/models/{name}/versions/1/builds"
        second, third = (http.post(again).json()["build"] for _ in range(2))

        def listed(**query):
            page = http.get("/builds", params={"model": name, **query}).json()
            return [build["id"] for build in page["items"]], page["next"]

        newest, cursor = listed(limit=2)
        assert newest == [third["id"], second["id"]]
        assert listed(limit=2, cursor=cursor) == ([running["id"]], None)
        assert listed(state="running") == ([running["id"]], None)
        assert each_service.build(second["id"])["waiting_for"] is None
        refusal(http.get(f"/builds/{second['id']}/engine"), 409, "not_built")

        for build in (third, second, running, running):
            cancelled = http.post(f"/builds/{build['id']}/cancel").json()
            assert (cancelled["state"], bool(cancelled["finished_at"])) == ("cancelled", True)
    eventually(lambda: is_gone(child) and not scratch_folders(each_service))
    assert each_service.build(second["id"])["started_at"] is None
    assert log_of(each_service, running).endswith("Cancelled.\n")


def test_deleting_a_model_ends_its_running_build(each_service):
    with held_build(each_service) as build:
        child = each_service.children("steps.main")[0]
        each_service.http.delete(f"/models/{build['model']}")
        eventually(lambda: is_gone(child) and not scratch_folders(each_service))


def test_a_log_is_followed_while_its_build_runs(each_service):
    http = each_service.http
    with (
        held_build(each_service) as build,
        http.stream("GET", (path := f"/builds/{build['id']}/logs") + "?follow=true") as plain,
        http.stream("GET", path, headers=EVENTS) as stream,
    ):
        assert plain.headers["content-type"].startswith("text/plain")
        assert stream.headers["content-type"].startswith("text/event-stream")
        plain_lines, event_lines = plain.iter_lines(), stream.iter_lines()
        lines, events = (read_until(each, "Checking") for each in (plain_lines, event_lines))
        running = each_service.build(build["id"])
        assert (running["state"], running["progress"]["phase"] != "queued") == ("running", True)
        http.post(f"/builds/{build['id']}/cancel")
        lines += plain_lines
        events += event_lines
    assert lines == log_of(each_service, build).splitlines()
    *data, end = [line.removeprefix("data: ") for line in events if line.startswith("data: ")]
    assert (data, json.loads(end)) == (lines, {"state": "cancelled"})

    seen = [line.removeprefix("id: ") for line in events if line.startswith("id: ")][-2]
    resumed = http.get(path, headers=EVENTS | {"Last-Event-ID": seen}).text
    assert "Cancelled." in resumed
    assert "Checking" not in resumed


def test_an_engine_and_its_graph_are_downloaded(each_service):
    build = each_service.deploy(scale())
    engine = each_service.http.get(f"/builds/{build['id']}/engine")
    digest = hashlib.sha256(engine.content).hexdigest()
    assert build["engine"] == {"sha256": digest, "bytes": len(engine.content)}
    assert f"{build['model']}-1.onnx" in engine.headers["content-disposition"]
    graph = onnx.load(io.BytesIO(each_service.http.get(f"/builds/{build['id']}/onnx").content))
    assert [node.op_type for node in graph.graph.node] == ["Mul"]
    refusal(each_service.http.post(f"/builds/{build['id']}/cancel"), 409, "build_ended")


def test_a_corrupt_engine_is_neither_downloaded_nor_reused(service):
    build = service.deploy(scale(43))
    corrupt(blob_path(service, build["engine"]))
    refusal(service.http.get(f"/builds/{build['id']}/engine"), 503, "stored_file_damaged")
    again = service.deploy(scale(43))
    assert "Reusing" not in log_of(service, again)
    assert factor_of(service, again["model"]) == 43


def test_an_rtx_engine_is_built_with_no_gpu_and_never_displaces_one_that_runs(each_service):
    require_rtx()
    name = each_service.deploy(scale(2))["model"]
    build = each_service.deploy(scale(3), name=name, backend="tensorrt")
    assert (build["runtime"]["name"], build["runtime"]["device"]) == ("tensorrt-rtx", None)
    assert build["verification"]["passed"] is None
    assert build["verification"]["reason"]
    assert "TensorRT" in log_of(each_service, build)
    plan = each_service.http.get(f"/builds/{build['id']}/engine").content
    assert hashlib.sha256(plan).hexdigest() == build["engine"]["sha256"]
    assert "TensorRT engine" in refusal(each_service.upload(plan), 422)

    error = refusal(each_service.infer(name, ONES, version=2), 503, "cannot_run_here")
    assert "GPU" in error
    assert f"/builds/{build['id']}/engine" in error
    assert serving(each_service, name, 2)["state"] == "unavailable"
    assert each_service.http.get(f"/models/{name}").json()["live_version"] == 1
    assert factor_of(each_service, name) == 2
    pinned = each_service.http.patch(f"/models/{name}", json={"live_version": 2}).json()
    (warning,) = pinned["warnings"]
    assert (warning["code"], warning["options"]) == ("cannot_run_here", {"backend": "onnxruntime"})
    assert warning["fix"] == serving(each_service, name, 2)["reason"]


def test_a_build_shows_the_rules_of_its_axes(service):
    build = service.deploy(CASES / "kv_cache_decoder.onnx")
    inputs = {one["name"]: one for one in build["inputs"]}
    (rule,) = inputs["attention_mask"]["axis_rules"]
    assert (rule["axis"], rule["multiple_of"], rule["offset"]) == (1, 1, 0)
    parts = {(part["input"], part["axis"]) for part in rule["sum_of"]}
    assert parts == {("past_key_values.0.key", 2), ("input_ids", 1)}
    assert {one["batch_axis"] for one in (*build["inputs"], *build["outputs"])} == {0}
