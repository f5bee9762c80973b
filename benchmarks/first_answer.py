"""Times the way from an upload, or from a restart, to the first answer.

python -m benchmarks.first_answer [--against CHECKOUT] [--backend tensorrt] [--only ROW...]

The models have seeded weights and need PyTorch, unless `--model NAME=FILE` gives their files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks.exports import exported
from benchmarks.report import Report
from benchmarks.servers import ROOT, Enginesmith
from enginesmith.core.tensors import DTYPES
from tests.support.models import scale
from tests.support.service import npy

ROWS = ("tiny", "encoder", "resnet50", "five", "restart", "bare")
FIVE = ("encoder", "resnet50", "encoder", "resnet50", "encoder")
_POLL_SECONDS = 0.05


class Trial:
    """One checkout's service. Each row starts it anew, so that no cache helps."""

    def __init__(self, report, label, checkout, options):
        self._report, self._label, self._options = report, label, options
        self._environment = {"PYTHONPATH": str(Path(checkout, "app").absolute())}

    def alone(self, name, model):
        with self._service() as service, self._measured(name, service) as figures:
            figures |= self._upload(service, name, model)

    def five_and_restart(self, models, rows):
        with self._service() as service:
            named = {f"m{number}": model for number, model in enumerate(models)}
            with self._measured("five", service), ThreadPoolExecutor(len(named)) as pool:
                list(pool.map(lambda pair: self._upload(service, *pair), named.items()))
            if "restart" in rows:
                self._restart(service, len(named))

    def _restart(self, service, count):
        expected = len(_ready(service))
        service.stop()
        started = time.monotonic()
        service.start()
        listening = time.monotonic() - started
        while len(_ready(service)) < expected:
            time.sleep(_POLL_SECONDS)
        figures = {"seconds": time.monotonic() - started, "cpu_seconds": _cpu_seconds(service)}
        self._add("restart", figures | {"listening": listening, "loaded": expected, "of": count})

    def _upload(self, service, name, model):
        """Returns the seconds of each phase. An engine that cannot run here ends at its build."""
        phases, since = Counter(), time.monotonic()

        def spend(phase):
            nonlocal since
            phases[phase] += (now := time.monotonic()) - since
            since = now

        build = service.upload(model, name=name, wait=False, **self._options).json()["build"]
        spend("upload")
        while not build["finished_at"]:
            time.sleep(max(_POLL_SECONDS, phases.total() / 50))  # Each look costs the service.
            phase, build = build["progress"]["phase"], service.build(build["id"])
            spend(phase)
        assert build["state"] == "succeeded", build["error"]
        if build["verification"]["passed"]:
            files = [(key, ("input.npy", npy(one))) for key, one in _inputs(build).items()]
            while not (
                reply := service.http.post("/infer", data={"model": name}, files=files)
            ).is_success:
                assert reply.status_code in (409, 503, 504), reply.text
                time.sleep(_POLL_SECONDS)
            spend("load")
        return phases

    @contextmanager
    def _service(self):
        with (
            tempfile.TemporaryDirectory(prefix="enginesmith-benchmark-") as folder,
            Enginesmith(
                Path(folder),
                builds_at_once=None,
                environment=self._environment | {"CUDA_CACHE_PATH": folder},
            ) as service,
        ):
            while not service.http.get("/system").json()["workers"]:
                time.sleep(_POLL_SECONDS)
            yield service

    @contextmanager
    def _measured(self, row, service):
        figures, started, used = {}, time.monotonic(), _cpu_seconds(service)
        yield figures
        totals = {
            "seconds": time.monotonic() - started,
            "cpu_seconds": _cpu_seconds(service) - used,
        }
        self._add(row, totals | figures | {"cpu_seconds_to_start": used})

    def _add(self, row, figures):
        self._report.add(row, self._label, {key: round(one, 2) for key, one in figures.items()})


def _ready(service):
    return [one for one in service.http.get("/system").json()["engines"] if one["state"] == "ready"]


def _cpu_seconds(service):
    """Adds up the service's processes, with those that have ended."""
    seconds = 0
    for process in service.processes():
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _inputs(build):
    """Returns one row of ones, at the usual sizes of the first profile."""
    ranges = next(iter(build["profiles"].values()))
    return {
        spec["name"]: np.ones((1, *ranges[spec["name"]]["opt"][1:]), DTYPES[spec["datatype"]])
        for spec in build["inputs"]
    }


def _distinct(model, number):
    """Returns the model with one weight changed, so that no build or cache is reused."""
    loaded = onnx.load(model)
    tensor = next(one for one in loaded.graph.initializer if one.data_type == one.FLOAT)
    values = onnx.numpy_helper.to_array(tensor) * np.float32(1 + number / 1000)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return loaded.SerializeToString()


def _bare(report, name, model, backend):
    command = [sys.executable, "-m", "benchmarks.bare_build", model, backend]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"CUDA_CACHE_PATH": cache}
        printed = subprocess.check_output(command, cwd=ROOT, env=environment)
    report.add(name, "bare", json.loads(printed.splitlines()[-1]))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_answer", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW")
    parser.add_argument("--against", metavar="CHECKOUT", help="another release, to run as well")
    parser.add_argument("--backend", choices=["onnxruntime", "tensorrt"], default="onnxruntime")
    parser.add_argument("--precision", help="the uploads' option")
    parser.add_argument("--model", action="append", default=[], metavar="NAME=FILE")
    parser.add_argument("--out", default="benchmarks/results")
    arguments = parser.parse_args()
    rows, given = arguments.only, dict(pair.split("=", 1) for pair in arguments.model)
    report = Report(arguments.out, "first-answer")
    options = {"backend": arguments.backend, "precision": arguments.precision}
    checkouts = {"enginesmith": ROOT} | (
        {"against": arguments.against} if arguments.against else {}
    )
    trials = [Trial(report, label, path, options) for label, path in checkouts.items()]

    def file_of(name):
        return Path(given.get(name) or exported(name)).absolute()

    for name in (name for name in ("tiny", "encoder", "resnet50") if name in rows):
        model = scale() if name == "tiny" else file_of(name)
        for trial in trials:
            trial.alone(name, model)
        if "bare" in rows and name != "tiny":
            _bare(report, name, model, arguments.backend)
    if "five" in rows or "restart" in rows:
        models = [_distinct(file_of(name), number) for number, name in enumerate(FIVE)]
        for trial in trials:
            trial.five_and_restart(models, rows)


if __name__ == "__main__":
    main()
