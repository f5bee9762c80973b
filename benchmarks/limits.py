"""Workloads one step off the usual path, each as a ratio to what should be possible."""

import io
import json
import statistics
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import httpx
import numpy as np
from PIL import Image

from benchmarks import load
from benchmarks.exports import exported
from benchmarks.servers import ROOT, http_alone
from benchmarks.wire import Binary, checked_requests
from tests.support.models import scale
from tests.support.pictures import encoded
from tests.support.reference import Reference

measure = partial(load.measure, seconds=2, processes=4)

ROUNDS = 3
TINY_MODELS = 4
# Of ResNet-50.
COPIES = ("second", "third", "fourth")


def ratio(report, title, take, against):
    """The median of rounds in which the two take turns."""
    pairs = [(take(), against()) for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    middle = statistics.median(one / other for one, other in pairs)
    report.add("Ratios", title, {"ratio": round(middle, 3), "of": ours, "to": theirs})


def sound(result):
    assert result.failures == 0, result
    return result


def rate(server, requests, connections):
    return lambda: sound(measure(server, requests, connections)).per_second


def lone(server, requests, **options):
    return lambda: sound(measure(server, requests, 1, **options)).p50_ms


@contextmanager
def stages(report, ours, model, title):
    """Where the mean request to `model` spends its time meanwhile, by the service's statistics."""

    def totals():
        (stats,) = ours.http.get(f"/v2/models/{model}/stats").json()["model_stats"]
        times = [stats["inference_stats"][n]["ns"] for n in ("success", "queue", "compute_infer")]
        groups = (ours.children("api.main"), [ours.runner(model)])
        cpu = [1e9 * sum(sum(one.cpu_times()[:2]) for one in group) for group in groups]
        return np.array([stats["inference_count"], stats["execution_count"], *times, *cpu])

    before = totals()
    yield
    rows, runs, *nanoseconds = totals() - before
    names = ("until_outputs_ms", "queue_ms", "run_ms", "api_cpu_ms", "runner_cpu_ms")
    means = dict(zip(names, (np.array(nanoseconds) / rows / 1e6).round(3).tolist(), strict=True))
    report.add("Stages", title, means | {"batch": round(float(rows / runs), 1)})


def over_the_floor(report, ours, build, requests):
    """The floor is a run of one row with its copies, and a server that only reads the body."""
    timings = ours.build(build["id"])["speed"]["timings"]
    run_ms = min(timing["latency_ms"] for timing in timings if timing["batch_size"] == 1)
    with http_alone(ours.folder / "alone", len(ours.children("api.main"))) as alone:
        floor = lone(alone, requests)
        title = "ResNet-50, lone p50, over the floor"
        with stages(report, ours, build["model"], title):
            ratio(report, title, lone(ours, requests), lambda: run_ms + floor())


def bare_engine(report, title, ours, build):
    """Reports each batch size, and gives the best rate."""
    command = [sys.executable, "-m", "benchmarks.bare_engine", ours.data_dir, build["id"]]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=ROOT).stdout
    sizes = [report.add(title, "bare engine", json.loads(line)) for line in lines.splitlines()]
    return max(size["per_second"] for size in sizes)


def spread_over_four(report, ours, requests_for):
    each = [requests_for(ours, name) for name in ("resnet50", *COPIES)]
    every = [request for requests in each for request in requests]
    ratio(report, "Four ResNet-50s, against one", rate(ours, every, 16), rate(ours, each[0], 16))


def large_replies(report, ours, feeds, pooled, tolerance):
    reference = Reference(exported("encoder"))
    expected = [reference(feed)["hidden"] for feed in feeds]
    hidden = checked_requests(ours, Binary("encoder", "hidden"), feeds, expected, tolerance)
    title = "The encoder's hidden states, against its pooled output"
    ratio(report, title, rate(ours, hidden, 256), rate(ours, pooled, 256))
    with stages(report, ours, "encoder", "The encoder's hidden states"):
        rate(ours, hidden, 256)()


def jpegs(report, ours, pixels):
    for size in ((500, 375), (1920, 1080)):
        requests = [_checked_jpeg(ours, size, seed) for seed in range(4)]
        title = f"{size[0]}x{size[1]} JPEGs, against uint8 tensors"
        ratio(report, title, rate(ours, requests, 128), rate(ours, pixels, 128))
        with stages(report, ours, "uint8", title):
            rate(ours, requests, 128)()


def further_tiny_models(report, ours):
    def held():
        engines = ours.http.get("/system").json()["engines"]
        on_gpu = sum(engine["memory_bytes"] for engine in engines if engine["gpu"] is not None)
        return np.array(
            [on_gpu, sum(p.memory_full_info().pss for p in ours.children("runner.main"))]
        )

    ours.deploy(scale(2), name="tiny")
    before = held()
    for number in range(TINY_MODELS):
        ours.deploy(scale(3 + number), name=f"tiny{number}")
    gpu, host = ((held() - before) / TINY_MODELS / 2**20).round(1).tolist()
    report.add("Ratios", "Each further tiny model", {"gpu_mib": gpu, "host_mib": host})


def photo(size, seed=0, grain=6):
    """Makes a JPEG of smooth shapes with some grain, which compress like a photograph."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8)).resize(size)
    grainy = np.asarray(shapes) + random.normal(0, grain, (size[1], size[0], 1))
    return encoded(grainy.clip(0, 255).astype(np.uint8), "JPEG", quality=90)


def _checked_jpeg(ours, size, seed):
    file = io.BytesIO(photo(size, seed))
    form = {"data": {"model": "uint8", "top_k": 5}, "files": {"input": ("a.jpg", file.getvalue())}}

    scaled = Image.open(file).resize(
        (round(256 * size[0] / size[1]), 256), Image.Resampling.BILINEAR
    )
    left = (scaled.width - 224) // 2
    cropped = np.asarray(scaled.crop((left, 16, left + 224, 240)))[None]
    best = ours.infer_arrays("uint8", {"input": cropped})[0]["logits"].argmax()
    classes = ours.http.post("/infer", **form).json()["outputs"]["logits"]["classes"][0]
    assert best in [entry["index"] for entry in classes]
    return form_request(form)


def form_request(form):
    request = httpx.Request("POST", "http://localhost", **form)
    headers = {"Content-Type": request.headers["Content-Type"]}
    return load.http_request("/infer", request.read(), headers)
