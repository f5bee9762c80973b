"""Engines from another TensorRT or GPU, and a build that finds no GPU memory."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.models import scale
from tests.support.operations import Load, factor_of, log_of, serving
from tests.support.service import Service, eventually, refusal

pytestmark = pytest.mark.gpu

# Holds all free GPU memory until its standard input closes.
HOG = """
import sys
from cuda.bindings import driver

driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])
for size in (2**32, 2**28, 2**24):
    while driver.cuMemGetInfo()[1] > size + 2**26 and not driver.cuMemAlloc(size)[0]:
        pass
print(driver.cuMemGetInfo()[1], flush=True)
sys.stdin.read()
"""


def test_engines_for_another_tensorrt_or_gpu_are_rebuilt_at_the_start(tmp_path):
    foreign = {"upgraded": {"version": "0.9.0"}, "moved": {"gpu_model": "Another GPU"}}
    with Service(tmp_path) as service:
        target, _ = (service.deploy(scale(), name=name)["runtime"] for name in foreign)
        assert target["gpu_model"] == service.http.get("/system").json()["gpus"][0]["name"]
        service.stop()
        with closing(sqlite3.connect(service.data_dir / "enginesmith.db")) as database, database:
            for name, change in foreign.items():
                edit = "UPDATE builds SET target = ?, reuse_key = NULL WHERE model = ?"
                database.execute(edit, (json.dumps(target | change), name))

        service.start()
        for name in foreign:
            eventually(lambda name=name: serving(service, name)["state"] == "ready")
            assert factor_of(service, name) == 2
            new, _ = service.http.get(f"/models/{name}").json()["builds"]
            assert (new["runtime"], new["verification"]["passed"]) == (target, True)
            assert serving(service, name)["build"] == new["id"]


def test_a_build_with_no_gpu_memory_fails_alone(gpu):
    name = gpu.deploy(scale(2))["model"]
    runner, pipes = gpu.runner(name), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Load(gpu, name) as load:
        with subprocess.Popen([sys.executable, "-c", HOG], **pipes) as hog:
            assert int(hog.stdout.readline()) < 2**27
            response = gpu.upload(scale(53))
            load.wait_for_answers()
        error, failed = refusal(response, 422, "build_failed"), response.json()["build"]
        assert "memory" in error.lower(), log_of(gpu, failed)
        again = gpu.http.post(f"/models/{failed['model']}/versions/1/builds?wait=true")
        assert again.status_code == 201, again.text
    assert (load.failures, load.wrong, gpu.runner(name)) == ({}, [], runner)
    assert factor_of(gpu, failed["model"]) == 53
