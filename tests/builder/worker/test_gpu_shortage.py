"""Builds and loads while others hold the GPU's memory. CUDA is a stand-in, so it is no GPU run."""

import json
import os
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from enginesmith.backends.interface import BackendConfig
from enginesmith.builder.job import BuildJob
from enginesmith.builder.worker.build_process import Limits
from enginesmith.builder.worker.children import run_job
from enginesmith.core.targets import Gpu
from enginesmith.options.build import BuildOptions
from enginesmith.system.settings import Settings
from tests.support.builds import Recorder, finding, needs_rtx
from tests.support.models import scale
from tests.support.operations import factor_of, log_of
from tests.support.service import Service, eventually, refusal

pytestmark = needs_rtx

GIB = 2**30
L4 = Gpu(0, "GPU-0", "NVIDIA L4", "8.9", 24 * GIB)
BACKENDS = Path(__file__).parents[2] / "backends"


class Memory:
    """The file from which the stand-ins read what is free, and what a model needs."""

    def __init__(self, folder):
        self._path = folder / "memory.json"
        modules = [BACKENDS / "stand_in", BACKENDS / "doubling", os.environ.get("PYTHONPATH")]
        self.environment = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, modules))),
            "CUDA_VISIBLE_DEVICES": "0",
            "CUDA_STAND_IN_MEMORY": str(self._path),
        }

    def state(self, **sizes):
        (draft := self._path.with_suffix(".new")).write_text(json.dumps(sizes))
        draft.replace(self._path)


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds with fallback=true. The GPU is all free once the build has waited."""
    memory = Memory(tmp_path)
    for name, value in memory.environment.items():
        monkeypatch.setenv(name, value)

    def run(free, wait_seconds=600, **needs):
        class Freeing(Recorder):
            def log(self, line):
                super().log(line)
                if "starts again" in line:
                    memory.state(**needs)

        memory.state(free=free, **needs)
        onnx.save(scale(), model := tmp_path / "model.onnx")
        (work := tmp_path / "work").mkdir()
        options = BuildOptions(backend="tensorrt", fallback=True)
        job = BuildJob(model, options, work, BackendConfig(tmp_path / "cache", gpu=True))
        limits = replace(Limits.of(Settings()), gpu_wait_seconds=wait_seconds, reduce_seconds=0)
        result = run_job(job, recorder := Freeing(), limits, L4)
        return result, "\n".join(recorder.lines)

    return run


@pytest.mark.parametrize(
    "memory",
    [{"free": 0}, {"free": GIB, "weight": 2 * GIB}, {"free": GIB, "row": 4 * GIB // 2048}],
    ids=["as CUDA starts", "in the compile", "in the verification"],
)
def test_a_build_waits_out_a_shortage_and_gives_up_nothing(build, memory):
    result, log = build(**memory)
    assert "GPU 0 (NVIDIA L4) is short of memory" in log
    assert (result.error, result.target.backend) == (None, "tensorrt")
    assert [one.code for one in result.findings] == ["default_profile"]
    assert result.signature.profiles[0].inputs["x"].max == (2048, 4)
    assert result.verification.passed


def test_the_limit_on_the_workspace_is_never_why_a_model_is_refused(build):
    result, log = build(free=4 * GIB, workspace=3 * GIB + 1, wait_seconds=0)
    assert "The workspace has 3072 MiB" in log
    assert result.target.backend == "tensorrt"
    assert [one.code for one in result.findings] == ["default_profile"]


def test_a_gpu_that_stays_full_is_named(build):
    result, _ = build(free=GIB, weight=2 * GIB, wait_seconds=0)
    (error,) = result.findings
    assert (error.code, result.engine) == ("gpu_full", None)
    assert "GPU 0 (NVIDIA L4)" in result.error
    assert "only 1024 of its 24576 MiB" in result.error


@pytest.mark.parametrize(
    "memory",
    [{"free": 12 * GIB, "weight": 30 * GIB}, {"free": 23 * GIB, "weight": 23 * GIB + 1}],
    ids=["more than the GPU has", "others hold little"],
)
def test_a_model_that_is_too_large_in_any_case_falls_back_with_no_wait(build, memory):
    result, _ = build(**memory, wait_seconds=0)
    assert result.target.backend == "onnxruntime"
    assert finding(result, "out_of_memory").severity == "warning"


@pytest.fixture(scope="module")
def memory(tmp_path_factory):
    return Memory(tmp_path_factory.mktemp("memory"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, memory):
    memory.state(free=0)
    with Service(tmp_path_factory.mktemp("shortage"), environment=memory.environment) as one:
        yield one
        assert "Traceback" not in one.log


def test_a_gpu_that_was_full_at_the_start_is_used(server, memory):
    memory.state()
    assert server.http.get("/system").json()["warnings"] == []
    build = server.deploy(scale(shape="N, 2"))
    assert (build["backend"], build["device"]) == ("tensorrt", "gpu")
    server.http.delete(f"/models/{build['model']}")


def test_an_engine_that_lost_kernels_to_a_shortage_serves_and_is_not_reused(server, memory):
    def timings():
        return [path.stat().st_mtime_ns for path in server.data_dir.glob("cache/timing/*")]

    memory.state(free=4 * GIB, kernel=8 * GIB)
    before, hampered = timings(), server.deploy(scale())
    assert "The workspace has 3072 MiB" in log_of(server, hampered)
    assert [one["code"] for one in hampered["findings"]] == ["default_profile", "kernels_skipped"]
    assert (factor_of(server, hampered["model"]), timings()) == (2, before)

    memory.state(kernel=8 * GIB)
    whole, reused = (server.deploy(scale()) for _ in range(2))
    assert [one["code"] for one in whole["findings"]] == ["default_profile"]
    assert "Reusing" not in log_of(server, whole)
    assert "Reusing" in log_of(server, reused)
    assert timings() != before


def test_a_load_on_a_full_gpu_names_it_and_is_tried_again(server, memory):
    memory.state()
    name, x = server.deploy(scale())["model"], {"x": [[1, 1, 1, 1]]}
    server.http.post(f"/v2/repository/models/{name}/unload").raise_for_status()
    memory.state(free=1)
    assert "GPU 0 (NVIDIA L4) is short of memory" in refusal(server.infer(name, x), 503)
    memory.state()
    eventually(lambda: server.infer(name, x).is_success)
    assert factor_of(server, name) == 2
