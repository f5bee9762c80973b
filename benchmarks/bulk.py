"""Times bulk jobs, against the best rate of the load generator on the same rows.

python -m benchmarks.bulk [--trivial]

The models have seeded weights and need PyTorch. Trivial ones leave only the job's own cost.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks import load
from benchmarks.exports import exported
from benchmarks.limits import form_request, measure, photo, sound
from benchmarks.report import Report
from benchmarks.servers import Enginesmith
from tests.support import pictures, text

CONNECTIONS = (8, 64)
# A job has as many rows as the load generator gets answered in this time.
JOB_SECONDS = 4
TEXTS_IN_REQUEST = 32


def _texts(folder):
    """Returns requests, the rows of each, and a function that saves that many rows for a job."""
    sentences, requests = text.sentences(1024), []
    for start in range(0, len(sentences), TEXTS_IN_REQUEST):
        body = {"model": "texts", "inputs": {"text": sentences[start : start + TEXTS_IN_REQUEST]}}
        headers = {"Accept": "application/x-npz"}
        requests.append(load.http_request("/infer", json.dumps(body).encode(), headers))

    def save(count):
        (path := folder / f"{count}.txt").write_text("\n".join(islice(cycle(sentences), count)))
        return path

    return requests, TEXTS_IN_REQUEST, save


def _pictures(folder):
    (original := folder / "photo.jpg").write_bytes(file := photo((500, 375)))
    form = {"data": {"model": "pictures", "top_k": 3}, "files": {"picture": ("a.jpg", file)}}

    def save(count):
        (path := folder / f"{count}-pictures").mkdir()
        for number in range(count):
            (path / f"{number}.jpg").hardlink_to(original)
        return path

    return [form_request(form)], 1, save


def _job_seconds(service, model, source, flags):
    """Returns how long the command took, and its CPU time."""
    command = [sys.executable, "-m", "enginesmith", "infer", model, source, "--url", service.url]
    started, used = time.monotonic(), sum(os.times()[2:4])
    subprocess.run([*command, *flags], check=True, cwd=source.parent, capture_output=True)
    return np.array([time.monotonic() - started, sum(os.times()[2:4]) - used])


def _compare(report, service, model, work, flags):
    """Reports a job's rate, without the time that the command takes to start."""
    requests, rows, save = work
    runs = [sound(measure(service, requests, count, seconds=1)) for count in CONNECTIONS]
    best = rows * max(run.per_second for run in runs)
    count = round(best * JOB_SECONDS)
    start, whole = (_job_seconds(service, model, save(size), flags) for size in (1, count))
    seconds, cpu_seconds = (whole - start).tolist()
    rate = count / seconds
    figures = {"ratio": round(rate / best, 2), "rows_per_second": round(rate), "best": round(best)}
    report.add("A bulk job", model, figures | {"client_cpu_us": round(1e6 * cpu_seconds / count)})


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bulk", description=__doc__)
    parser.add_argument("--trivial", action="store_true")
    parser.add_argument("--precision", help="the uploads' option")
    parser.add_argument("--out", default="benchmarks/results")
    arguments = parser.parse_args()
    report = Report(arguments.out, "bulk")
    with (
        tempfile.TemporaryDirectory(prefix="enginesmith-benchmark-") as name,
        Enginesmith(folder := Path(name), builds_at_once=None) as service,
        ThreadPoolExecutor() as pool,
    ):
        if arguments.trivial:
            encoder, classifier = text.encoder(), pictures.colour_classifier("N, 3, 224, 224")
        else:
            encoder, classifier = pool.map(exported, ("encoder", "resnet50"))
        uploads = {
            "texts": {"model": encoder, "task": "embed", "files": [text.tokenizer_part()]},
            "pictures": {"model": classifier, "image": "imagenet"},
        }
        for build in [
            pool.submit(service.deploy, name=model, precision=arguments.precision, **upload)
            for model, upload in uploads.items()
        ]:
            build.result()
        with report.surviving("texts"):
            _compare(report, service, "texts", _texts(folder), ["-o", "vectors.npz"])
        with report.surviving("pictures"):
            flags = ["--top-k", "3", "-o", "classes.jsonl"]
            _compare(report, service, "pictures", _pictures(folder), flags)


if __name__ == "__main__":
    main()
