"""A pipeline that hangs, leaks or crashes fails its own requests, and no other model's."""

import json

import psutil
import pytest

from tests.support.operations import ONES, begin_request, is_gone, serving
from tests.support.pipelines import ADMIN, RETURNING, deploy_pipeline, run_code, values
from tests.support.service import eventually, output, refusal


@pytest.fixture(scope="module")
def victim(server):
    return deploy_pipeline(server, RETURNING, uses="double")["model"]


def process_of(server, name):
    return psutil.Process(values(run_code(server, "return {'n': os.getpid()}", name))["n"])


def test_it_has_no_secrets_and_no_gpu(server):
    code = """
    links = [os.path.realpath(f"/proc/self/fd/{one}") for one in os.listdir("/proc/self/fd")]
    task = open("/proc/self/fd/0", "rb").read().decode(errors="replace")
    return {"seen": str([dict(os.environ), task]), "open": links,
            "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}
    """
    found = values(run_code(server, code))
    assert "pipeline_memory_mb" in found["seen"]
    assert ADMIN not in found["seen"]
    assert [link for link in found["open"] if link.startswith(str(server.data_dir))] == []
    assert found["gpus"] == ""


def test_the_deadline_ends_a_request_that_waits_for_ever(server):
    code = """
    try:
        while True:
            await models["double"](x=[[1]])
    finally:
        notes["left"] = True
    """
    refusal(run_code(server, code, options={"timeout_ms": 300}), 504, "deadline_passed")
    eventually(lambda: values(run_code(server, "return {'n': 'left' in notes}"))["n"])


def test_a_client_that_hangs_up_cancels_its_request(server):
    code = "notes['state'] = 'waits'\ntry: await asyncio.Future()\nfinally: notes['state'] = 'cut'"
    body = json.dumps({"model": "returning", "inputs": {"code": code}, "timeout_ms": 600_000})

    def state():
        return values(run_code(server, "return {'is': notes.get('state', '')}"))["is"]

    with begin_request(server, "/infer", "application/json", len(body), body.encode()):
        eventually(lambda: state() == "waits")
    eventually(lambda: state() == "cut")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("time.sleep(600)", "stopped answering"),
        ("await asyncio.to_thread(time.sleep, 600)", "could not stop"),
    ],
    ids=["crash", "blocked loop", "hung thread"],
)
def test_a_process_that_fails_is_replaced(server, victim, code, words):
    process, neighbour = process_of(server, victim), server.runner("double").pid
    assert words in refusal(run_code(server, code, victim), 500, "pipeline_crashed")
    assert output(server.infer("chain", ONES)).tolist() == [[6] * 4]
    assert process_of(server, victim).pid != process.pid
    assert server.runner("double").pid == neighbour


def test_a_request_that_crashes_it_again_and_again_keeps_nobody_waiting(server, victim):
    # With a delay that doubled, the last restart would take longer than this deadline.
    for _ in range(6):
        crashed = run_code(server, "os.abort()", victim, {"timeout_ms": 14_000})
        refusal(crashed, 500, "pipeline_crashed")


def test_one_large_request_fails_alone_and_a_leak_ends_the_process(server, victim):
    process = process_of(server, victim)
    refusal(run_code(server, "np.ones(2**30, 'u1')", victim), 503, "out_of_memory")
    assert values(run_code(server, "await asyncio.sleep(1.5); return {}", victim)) == {}
    leak = "while True: notes[len(notes)] = np.empty(2**25, 'u1')"
    refusal(run_code(server, leak, victim), 503, "out_of_memory")
    eventually(lambda: is_gone(process))
    assert "ENGINESMITH_PIPELINE_MEMORY_MB" in server.log


def test_replicas_share_the_requests_and_leave_nothing_behind(server):
    name = deploy_pipeline(server, RETURNING)["model"]
    assert server.http.patch(f"/models/{name}", json={"replicas": 2}).is_success
    eventually(lambda: len({process_of(server, name).pid for _ in range(2)}) == 2)
    code = (
        "import subprocess; return {'n': subprocess.Popen(['sleep', '600']).pid, 'at': os.getcwd()}"
    )
    started = values(run_code(server, code, name))
    processes = [psutil.Process(started["n"]), process_of(server, name), process_of(server, name)]
    assert server.http.delete(f"/models/{name}").is_success
    eventually(lambda: all(map(is_gone, processes)))
    eventually(lambda: not (server.folder / started["at"]).exists())


def test_a_folder_that_cannot_be_made_fails_the_load_with_its_cause(server, tmp_path):
    name = deploy_pipeline(server, RETURNING)["model"]
    process = process_of(server, name)
    (scratch,) = server.data_dir.glob("tmp/serve-*")
    moved = scratch.rename(tmp_path / "away")
    try:
        process.kill()
        eventually(lambda: serving(server, name)["state"] == "unavailable")
    finally:
        moved.rename(scratch)
    assert "could not start" in serving(server, name)["reason"]
