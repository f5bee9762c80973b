"""Children that die or hang are replaced, and SIGTERM drains."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginesmith.supervisor.backoff import (
    CRASHES_WHILE_LOADING,
    STABLE_SECONDS,
    Backoff,
    after_crash,
    after_failed_load,
)
from enginesmith.supervisor.watchdog import Watchdog
from tests.support.batches import receive
from tests.support.models import scale
from tests.support.operations import (
    NO_GPU,
    ONES,
    begin_request,
    factor_of,
    held_build,
    is_gone,
    serving,
)
from tests.support.service import Service, eventually, output


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    with Service(folder, stall_seconds=4, build_lease_seconds=5, environment=NO_GPU) as running:
        yield running
        assert "Traceback" not in running.log


def test_a_runner_that_keeps_dying_is_replaced_ever_more_slowly(watched):
    name = watched.deploy(scale())["model"]
    for crashes in range(3):
        runner = watched.runner(name)
        born = runner.create_time()
        runner.kill()
        eventually(lambda n=crashes: watched.log.count(f"{name} version 1 is not serving") > n)
        assert factor_of(watched, name) == 2  # It waits for the new one.
    assert watched.runner(name).create_time() - born >= 3
    assert serving(watched, name)["reason"] is None


def test_a_hung_runner_api_process_and_worker_are_replaced(watched):
    name = watched.deploy(scale())["model"]
    runner = watched.runner(name)
    runner.suspend()
    assert factor_of(watched, name) == 2  # It had not begun, so the next runner gets it.

    hung = [*watched.children("api.main"), *watched.children("worker.main")]
    for process in hung:
        process.suspend()
    with watched.client() as client:  # Its connection waits for the next process.
        assert output(watched.infer(name, ONES, client))[0, 0] == 2
    eventually(lambda: all(map(is_gone, [runner, *hung])))
    watched.deploy(scale())


@pytest.mark.parametrize(
    ("work", "stall_seconds", "busy_seconds"),
    [("import time; time.sleep(600)", 0.5, 600), ("while True: pass", 600, 0.5)],
    ids=["idle", "spinning"],
)
def test_silence_has_one_limit_for_an_idle_process_and_one_for_a_busy(
    work, stall_seconds, busy_seconds
):
    with subprocess.Popen([sys.executable, "-c", work]) as child:
        try:
            assert eventually(Watchdog(child.pid, stall_seconds, busy_seconds).has_hung)
        finally:
            child.kill()


def test_back_off_grows_to_a_cap_and_is_forgiven():
    crash, load, restarts, reloads = Backoff(), Backoff(), [], []
    for _ in range(10):
        crash, load = after_crash(crash, "", 0, served_for=1), after_failed_load(load, "", 0)
        restarts.append(crash.retry_at)
        reloads.append(load.retry_at)
    assert restarts == [0, 1, 3, 7, 15, 30, 30, 30, 30, 30]
    assert reloads == [15, 30, 60, 120, 240, 480, 960, 1920, 3600, 3600]
    assert (crash.unloadable, load.unloadable) == (False, True)
    assert after_crash(crash, "", 0, STABLE_SECONDS + 1).retry_at == 0

    backoff = Backoff()
    for _ in range(CRASHES_WHILE_LOADING):
        assert not backoff.unloadable
        backoff = after_crash(backoff, "", 0, served_for=None)
    assert backoff.unloadable


def refuses_connections(service):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", service.port)) != 0


def test_sigterm_answers_what_is_under_way_and_gives_builds_back(tmp_path):
    service = Service(tmp_path, drain_seconds=600, stall_seconds=600, environment=NO_GPU)
    with service, ThreadPoolExecutor() as pool:
        name = service.deploy(scale())["model"]
        runner, body = service.runner(name), json.dumps({"model": name, "inputs": ONES}).encode()
        with held_build(service) as running:
            waiting = pool.submit(service.client().post, f"/models/{name}/versions/1/builds?wait=1")
            eventually(lambda: len(service.http.get(f"/models/{name}").json()["builds"]) == 2)
            runner.suspend()
            queued = begin_request(service, "/infer", "application/json", len(body), body)
            arriving = begin_request(service, "/infer", "application/json", len(body), body[:9])
            follow = service.http.build_request("GET", f"/builds/{running['id']}/logs?follow=true")
            following = service.client().send(follow, stream=True)
            children = service.children()

            service.process.send_signal(signal.SIGTERM)
            eventually(lambda: refuses_connections(service))
            assert waiting.result().status_code == 202
            arriving.sendall(body[9:])
            runner.resume()
            for connection in (queued, arriving):
                with connection:
                    assert output(receive(connection))[0, 0] == 2
            assert service.stop() == 0
            assert b"Checking the model" in following.read()
            assert "Traceback" not in service.log
            eventually(lambda: all(map(is_gone, children)))

            service.environment["ENGINESMITH_NO_BUILDER"] = "true"
            service.start()
            assert service.build(running["id"])["state"] == "queued"


def test_serve_exits_if_its_api_processes_cannot_start(tmp_path):
    (tmp_path / "uvloop.py").write_text("raise SystemExit('uvloop is broken')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    ended = subprocess.run(
        [sys.executable, "-m", "enginesmith", "serve", "--port=0", "--workers=1", "--no-builder"],
        cwd=tmp_path,
        env=os.environ | NO_GPU | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 2
    assert "uvloop is broken" in ended.stderr
    assert "fail as they start" in ended.stderr
