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
from benchmarks.servers import ROOT, Enginesmith, running_from
from enginesmith.core.tensors import DTYPES
from tests.support.models import scale
from tests.support.service import npy

SINGLES = ("tiny", "encoder", "resnet50")
ROWS = (*SINGLES, "five", "restart", "bare")
FIVE = ("encoder", "resnet50", "encoder", "resnet50", "encoder")
_POLL_SECONDS = 0.05


class Trial:
    """Times one checkout. Each of its services starts with empty caches."""

    def __init__(self, report, label, checkout, options, limit):
        self._report, self._label, self._options, self._limit = report, label, options, limit
        self._environment = running_from(checkout)

    def one_by_one(self, models, restarts):
        with self._report.surviving(self._label), self._service() as service:
            for name, model in models.items():
                with self._measured(name, service) as (figures, pause):
                    figures |= self._upload(service, name, model, pause)
            if restarts:
                self._restart(service, models)

    def five(self, models):
        with (
            self._report.surviving(f"{self._label}, five"),
            self._service() as service,
            self._measured("five", service) as (_, pause),
            ThreadPoolExecutor(len(models)) as pool,
        ):
            list(pool.map(lambda n: self._upload(service, f"m{n}", models[n], pause), range(5)))

    def _restart(self, service, models):
        """Adds copies, which reuse their builds, until the service has those of FIVE."""
        for number, name in enumerate(FIVE[len({*FIVE}) :]):
            reply = service.upload(models[name], name=f"m{number}", wait=False, **self._options)
            service.finished(reply.json()["build"]["id"])
        count = len(service.http.get("/models").json()["items"])
        service.stop()
        with self._measured("restart", service) as (figures, pause):
            service.start()
            while len(_ready(service)) < count:
                pause(_POLL_SECONDS)
            figures["loaded"] = count

    def _upload(self, service, name, model, pause):
        """Returns the seconds of each phase. An engine that cannot run here ends at its build."""
        phases, since = Counter(), time.monotonic()

        def spend(phase):
            nonlocal since
            phases[phase] += (now := time.monotonic()) - since
            since = now

        build = service.upload(model, name=name, wait=False, **self._options).json()["build"]
        spend("upload")
        while not build["finished_at"]:
            pause(max(_POLL_SECONDS, phases.total() / 50))  # Each look costs the service.
            phase, build = build["progress"]["phase"], service.build(build["id"])
            spend(phase)
        assert build["state"] == "succeeded", build["error"]
        if build["verification"]["passed"]:
            files = [(key, ("input.npy", npy(one))) for key, one in _inputs(build).items()]
            while not (
                reply := service.http.post("/infer", data={"model": name}, files=files)
            ).is_success:
                assert reply.status_code in (409, 503, 504), reply.text
                pause(_POLL_SECONDS)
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
        """Yields the row's figures, and a `pause` that ends the row once it passes the limit."""
        is_running = service.process.poll() is None
        figures, started, used = {}, time.monotonic(), is_running and _cpu_seconds(service)

        def pause(seconds):
            if time.monotonic() - started > self._limit:
                raise TimeoutError
            time.sleep(seconds)

        try:
            yield figures, pause
        except TimeoutError:
            figures["unfinished"] = 1
        totals = {
            "seconds": time.monotonic() - started,
            "cpu_seconds": _cpu_seconds(service) - used,
        }
        rounded = {key: round(one, 2) for key, one in (totals | figures).items()}
        self._report.add(row, self._label, rounded)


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
    parser.add_argument("--limit", type=float, default=np.inf, help="seconds at which a row ends")
    parser.add_argument("--services", type=int, default=1, help="how many may run at once")
    parser.add_argument("--out", default="benchmarks/results")
    arguments = parser.parse_args()
    rows, given = arguments.only, dict(pair.split("=", 1) for pair in arguments.model)
    report = Report(arguments.out, "first-answer")
    options = {"backend": arguments.backend, "precision": arguments.precision}
    checkouts = {"enginesmith": ROOT} | (
        {"against": arguments.against} if arguments.against else {}
    )
    trials = [Trial(report, *pair, options, arguments.limit) for pair in checkouts.items()]

    def file_of(name):
        return scale() if name == "tiny" else Path(given.get(name) or exported(name)).absolute()

    names = [name for name in SINGLES if name in rows or (name in FIVE and "restart" in rows)]
    with ThreadPoolExecutor() as pool:
        models = dict(zip(names, pool.map(file_of, names), strict=True))
        five = list(pool.map(_distinct, map(file_of, FIVE), range(5))) if "five" in rows else []
    with ThreadPoolExecutor(arguments.services) as pool:
        for trial in trials if models else ():
            pool.submit(trial.one_by_one, models, "restart" in rows)
        # This checkout's five builds overlap, and so would disturb another row the most.
        for trial in reversed(trials) if five else ():
            pool.submit(trial.five, five)
    for name in models.keys() - {"tiny"} if "bare" in rows else ():
        _bare(report, name, models[name], arguments.backend)


if __name__ == "__main__":
    main()
