"""The figures that operators rely on: an upload's memory, a takeover, and a change's spread."""

import json
import signal
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import onnx

from tests.support import models
from tests.support.operations import ONES, frozen_child
from tests.support.postgres import Postgres
from tests.support.service import Service, Worker, eventually, output

WEIGHT_BYTES = 2**31
ROUNDS = 10


def run(report, folder):
    _large_upload(report, folder / "upload")
    _takeover(report, folder / "takeover")
    _spread(report, folder / "spread")


def _seconds_until(condition):
    started = time.monotonic()
    eventually(condition)
    return round(time.monotonic() - started, 2)


def _large_upload(report, folder):
    with Service(folder, "--no-builder") as service:
        model = models.graph("g (int64[N] x) => (float[N, 1024] y) { y = Gather(table, x) }")
        table = model.graph.initializer.add(
            name="table", data_type=onnx.TensorProto.FLOAT, dims=[WEIGHT_BYTES // 4096, 1024]
        )
        table.data_location = onnx.TensorProto.EXTERNAL
        table.external_data.add(key="location", value="weights.bin")
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        with (folder / "weights.bin").open("wb") as weights:
            for _ in range(WEIGHT_BYTES // 2**24):
                weights.write(np.ones(2**22, np.float32))

        service.http.get("/models").raise_for_status()
        (api,) = service.children("api.main")
        before = peak = api.memory_info().rss
        command = ["curl", "-sS", "-Ffile=@model.onnx", "-Fdata=@weights.bin"]
        with subprocess.Popen(
            [*command, f"{service.url}/models"], cwd=folder, stdout=subprocess.PIPE
        ) as curl:
            while curl.poll() is None:
                peak = max(peak, api.memory_info().rss)
                time.sleep(0.01)
            assert json.load(curl.stdout)["build"]["state"] == "queued"
    report.add("operations", "2 GiB upload", {"added_mib": round((peak - before) / 2**20, 1)})


def _takeover(report, folder):
    shared = {"data_dir": folder / "data"}
    with Service(folder, "--no-builder", **shared) as service, Worker(folder, **shared) as first:
        build = service.upload(models.scale(), wait=False).json()["build"]["id"]
        frozen_child(first)
        eventually(lambda: service.build(build)["state"] == "running")
        first.stop(signal.SIGKILL)
        with Worker(folder, **shared):
            seconds = _seconds_until(lambda: service.build(build)["state"] == "succeeded")
    report.add("operations", "killed worker, until built", {"seconds": seconds})


def _spread(report, folder):
    with Postgres() as postgres, ExitStack() as stack:
        shared = {"database_url": postgres.new_database(), "blob_url": folder / "blobs"}
        one, other = (stack.enter_context(Service(folder / n, **shared)) for n in ("one", "other"))

        def seconds_until(factor):
            def holds():
                reply = other.infer("m", ONES)
                return (output(reply)[0, 0] if reply.is_success else None) == factor

            return _seconds_until(holds)

        times = {"upload": [], "rollback": [], "delete": []}
        for _ in range(ROUNDS):
            old = one.deploy(models.scale(2), name="m")
            seconds_until(2)
            one.deploy(models.scale(3), name="m")
            times["upload"].append(seconds_until(3))
            one.http.patch("/models/m", json={"live_version": old["version"]}).raise_for_status()
            times["rollback"].append(seconds_until(2))
            one.http.delete("/models/m").raise_for_status()
            times["delete"].append(seconds_until(None))
    report.add("operations", "slowest spread, seconds", {k: max(v) for k, v in times.items()})
