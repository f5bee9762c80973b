"""Builds and loads on a GPU whose memory another process really holds."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support import models
from tests.support.models import scale
from tests.support.operations import Load, factor_of, log_of, serving
from tests.support.service import Service, eventually, refusal

pytestmark = pytest.mark.gpu

# Holds the GPU's memory, but for the MiB that it is given, until its standard input closes.
HOG = """
import sys
from cuda.bindings import driver

left = int(sys.argv[1]) * 2**20
driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])
for size in (2**32, 2**28, 2**24):
    while driver.cuMemGetInfo()[1] > size + left and not driver.cuMemAlloc(size)[0]:
        pass
print(driver.cuMemGetInfo()[1] // 2**20, flush=True)
sys.stdin.read()
"""
SHORT = "is short of memory"


@contextmanager
def leaving(mebibytes):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOG, str(mebibytes)], **pipes) as hog:
        assert int(hog.stdout.readline()) < mebibytes + 64
        yield


def hungry(side):
    """Gives y = 2x for an x of ones, by way of `side` squared floats for each row."""
    return models.graph(f"""
        g (float[N, {side}] x) => (float[N, {side}] y)
        <int64[1] one = {{1}}, int64[1] two = {{2}}, float k = {{2}}> {{
            column = Unsqueeze(x, two)
            row = Unsqueeze(x, one)
            outer = MatMul(column, row)
            shares = Softmax<axis = 1>(outer)
            mixed = MatMul(shares, column)
            flat = Squeeze(mixed, two)
            y = Mul(flat, k)
        }}""")


def codes(build):
    return {finding["code"] for finding in build["findings"]}


def build_through_shortage(service, model, free, **fields):
    """Frees the GPU once the build waits or has ended. Returns the build, and its log."""
    with leaving(free):
        build = service.upload(model, wait=False, fallback="true", **fields).json()["build"]
        eventually(
            lambda: SHORT in log_of(service, build) or service.build(build["id"])["finished_at"]
        )
    build = service.finished(build["id"])
    print(log := log_of(service, build))
    assert (build["state"], build["backend"]) == ("succeeded", "tensorrt")
    assert not codes(build) & {"profile_narrowed", "fallback", "unverified"}
    assert build["verification"]["passed"]
    eventually(lambda: serving(service, build["model"])["state"] == "ready")
    return build, log


@pytest.mark.parametrize("free", [64, 560])
def test_a_build_waits_out_a_full_gpu_while_another_model_serves(gpu, free):
    """On an H100, the first amount runs out as CUDA starts, and the second at the first run."""
    name = gpu.deploy(scale(2))["model"]
    runner = gpu.runner(name)
    with Load(gpu, name) as load:
        build, log = build_through_shortage(gpu, scale(free), free)
        load.wait_for_answers()
    assert SHORT in log
    assert (load.failures, load.wrong, gpu.runner(name)) == ({}, [], runner)
    assert factor_of(gpu, build["model"]) == free


def test_a_profile_that_fits_an_empty_gpu_is_not_narrowed(gpu):
    build, log = build_through_shortage(gpu, hungry(2048), 900)
    assert SHORT in log
    x = np.ones((32, 2048), np.float32)
    np.testing.assert_allclose(gpu.infer_arrays(build["model"], {"x": x})[0]["y"], 2 * x, 0.01)


def test_a_start_on_a_full_gpu_keeps_it_and_a_build_that_waits_in_vain_names_it(tmp_path):
    with leaving(64):
        service = Service(tmp_path, gpu_wait_seconds=1)
    with service:
        system = service.http.get("/system").json()
        assert system["warnings"] == []
        with leaving(64):
            response = service.upload(scale(3), fallback="true")
        assert system["gpus"][0]["name"] in refusal(response, 422, "build_failed")
        assert codes(response.json()["build"]) == {"gpu_full"}
        assert service.deploy(scale(3))["device"] == "gpu"


def test_a_load_makes_do_with_one_lane_and_waits_if_that_does_not_fit(tmp_path):
    x = np.ones((32, 2048), np.float32)
    with Service(tmp_path, ladder_memory_mb=20_000) as service:
        name = service.deploy(hungry(2048), dims="N=1:8:32")["model"]
        (engine,) = service.http.get("/system").json()["engines"]

        def unload():
            service.http.post(f"/v2/repository/models/{name}/unload").raise_for_status()
            eventually(lambda: not service.http.get("/system").json()["engines"])

        # The steps are smaller than the second lane, which takes 256 MiB.
        for less in range(200, 1000, 150):
            unload()
            with leaving(engine["memory_bytes"] // 2**20 - less):
                y = service.infer_arrays(name, {"x": x})[0]["y"]
            np.testing.assert_allclose(y, 2 * x, 0.01)
            if "gets one lane" in service.log:
                break
        assert "gets one lane" in service.log

        unload()
        with leaving(800):
            assert SHORT in refusal(service.infer(name, {"x": x[:1]}), 503)
        eventually(lambda: service.infer(name, {"x": x[:1]}).is_success)
