"""The worker as a process of its own: its limits, and what becomes of a build that is cut short."""

import signal

import psutil
import pytest

from tests.support.models import scale
from tests.support.operations import (
    NO_GPU,
    endless,
    factor_of,
    frozen_child,
    held_build,
    is_gone,
    log_of,
    require_rtx,
    scratch_folders,
)
from tests.support.service import Service, Worker, eventually, refusal


@pytest.fixture(scope="module")
def idle_service(tmp_path_factory):
    """It has no worker."""
    with Service(tmp_path_factory.mktemp("idle"), "--no-builder", environment=NO_GPU) as running:
        yield running


def worker_for(service, **settings):
    return Worker(service.folder, environment=NO_GPU, **settings)


def test_a_build_outlives_a_stopped_worker_and_a_killed_one(tmp_path, database_url):
    with Service(tmp_path, "--no-builder", database_url=database_url, environment=NO_GPU) as api:
        build = api.upload(scale(), wait=False).json()["build"]
        assert "onnxruntime" in build["waiting_for"]
        assert api.http.get("/system").json()["workers"] == []

        with worker_for(api, database_url=database_url, build_lease_seconds=5) as worker:
            child = frozen_child(worker)
            assert worker.stop() == 0
            assert is_gone(child)
            assert api.build(build["id"])["state"] == "queued"
            assert api.http.get("/system").json()["workers"] == []

            worker.start()
            child = frozen_child(worker)
            eventually(lambda: api.http.get("/system").json()["workers"])
            worker.stop(signal.SIGKILL)
            # With no worker left, the service itself must notice.
            eventually(lambda: is_gone(child) and api.build(build["id"])["waiting_for"])

        with worker_for(api, database_url=database_url):
            assert api.finished(build["id"])["state"] == "succeeded"
        log = log_of(api, build)
        assert "The worker is stopping" in log
        assert "The worker was lost" in log
        assert eventually(lambda: api.infer(build["model"], {"x": [[1] * 4]}).is_success)
        assert not scratch_folders(api)


def test_an_abort_fails_that_build_alone_with_its_last_log_lines(each_service):
    name = each_service.deploy(scale())["model"]
    (worker,) = each_service.children("worker.main")
    with held_build(each_service) as doomed:
        behind = each_service.upload(scale(), wait=False).json()["build"]
        (child,) = each_service.children("steps.main")
        family = child.children(recursive=True)
        child.send_signal(signal.SIGABRT)
        failed = each_service.finished(doomed["id"])
    assert (failed["state"], failed["findings"][0]["code"]) == ("failed", "build_crashed")
    assert "SIGABRT" in failed["error"]
    assert "Checking the model" in failed["error"]
    assert each_service.finished(behind["id"])["state"] == "succeeded"
    assert factor_of(each_service, name) == 2
    assert worker.status() != psutil.STATUS_ZOMBIE
    eventually(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(
    ("setting", "value", "code"),
    [("build_timeout_seconds", 1, "build_timeout"), ("build_memory_mb", 20, "build_memory_limit")],
)
def test_a_build_past_a_limit_is_ended(idle_service, setting, value, code):
    with worker_for(idle_service, **{setting: value}) as worker:
        eventually(lambda: idle_service.http.get("/system").json()["workers"])
        response = idle_service.upload(endless())
        assert f"ENGINESMITH_{setting.upper()}" in refusal(response, 422, "build_failed")
        assert response.json()["build"]["findings"][0]["code"] == code
        eventually(lambda: not worker.children())


def test_a_log_is_cut_at_its_limit_and_still_tells_the_end(idle_service):
    with worker_for(idle_service, max_log_bytes=100):
        build = idle_service.upload(scale(), wait=False).json()["build"]
        assert idle_service.finished(build["id"])["state"] == "succeeded"
    *kept, cut, end = log_of(idle_service, build).splitlines(keepends=True)
    assert 0 < len("".join(kept)) <= 100
    assert "cut here" in cut
    assert "Succeeded" in end


def test_fallback_covers_a_crash(service):
    require_rtx()
    build = service.upload(scale(47), wait=False, backend="tensorrt", fallback=True).json()["build"]
    frozen_child(service).kill()
    build = service.finished(build["id"])
    assert (build["state"], build["backend"]) == ("succeeded", "onnxruntime")
    assert [finding["code"] for finding in build["findings"][:2]] == ["fallback", "build_crashed"]
