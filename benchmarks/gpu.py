"""The GPU suite: enginesmith and Triton, on the very same engines."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import limits, load, targets
from benchmarks.exports import VOCABULARY, exported
from benchmarks.perf_analyzer import perf_analyzer
from benchmarks.servers import Enginesmith, http_alone, triton
from benchmarks.wire import Binary, checked_requests
from tests.support.reference import Reference
from tests.support.service import eventually, npy

measure = partial(load.measure, processes=4)

FP16_TOLERANCE = 0.02
SECONDS = 2
CONNECTIONS = (1, 8, 32, 64, 128, 256)
TRITON_CONNECTIONS = (1, 32, 256)
GRPC_CONNECTIONS = (1, 16)
TRITON_INSTANCES = (1, 2, 3, 4)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RESNET = {"precision": "fp16", "dims": "batch=1:32:64"}
ENCODER = {"precision": "fp16", "dims": "batch=1:16:64,length=1:128:256"}
PAD = "input_ids:0,attention_mask:0"


class Workloads:
    """Requests, and ONNX Runtime's answers to them."""

    def __init__(self):
        random = np.random.default_rng(0)
        pixels = [
            random.integers(0, 64 * (n % 4 + 1), (1, 224, 224, 3), np.uint8) for n in range(8)
        ]
        floats = [((image / 255 - MEAN) / STD).transpose(0, 3, 1, 2) for image in pixels]
        self.pixels = [{"input": image} for image in pixels]
        self.images = [{"input": np.ascontiguousarray(image, np.float32)} for image in floats]
        self.texts = [
            {
                "input_ids": random.integers(0, VOCABULARY, (1, length)),
                "attention_mask": np.ones((1, length), np.int64),
            }
            for length in range(8, 257)
        ]
        resnet, encoder = Reference(exported("resnet50")), Reference(exported("encoder"))
        self.logits = [resnet(feed)["logits"] for feed in self.images]
        self.pooled = [encoder(feed)["pooled"] for feed in self.texts]

    def of_images(self, server, model, uint8=False):
        feeds = self.pixels if uint8 else self.images
        return checked_requests(server, Binary(model, "logits"), feeds, self.logits, FP16_TOLERANCE)

    def check_grpc(self, server, model):
        from tritonclient import grpc

        with grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
            for feed, right in zip(self.images, self.logits, strict=True):
                tensor = grpc.InferInput("input", feed["input"].shape, "FP32")
                tensor.set_data_from_numpy(feed["input"])
                found = client.infer(model, [tensor]).as_numpy("logits")
                assert np.abs(found - right).max() < FP16_TOLERANCE * np.abs(right).max()

    def of_texts(self, server, model, lengths=range(8, 257)):
        feeds, answers = ([items[n - 8] for n in lengths] for items in (self.texts, self.pooled))
        return checked_requests(server, Binary(model, "pooled"), feeds, answers, FP16_TOLERANCE)


def run(report, folder, peers, wanted):
    rows = [row for row in targets.ROWS if wanted("targets") or wanted(row)]
    has_grpc = wanted("grpc") or "rate-grpc" in rows
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        exports = pool.map(exported, ("resnet50", "encoder"))
        ours = Enginesmith(folder / "ours", has_grpc, gpu_jpeg=True, builds_at_once=None)
        stack.enter_context(ours)
        resnet, encoder = exports
        uploads = {
            "encoder": partial(ours.deploy, encoder, pad=PAD, **ENCODER),
            "resnet50": partial(ours.deploy, resnet, **RESNET),
            "uint8": partial(ours.deploy, resnet, image="imagenet", **RESNET),
            "skewed": partial(
                ours.deploy, encoder, precision="fp16", dims="batch=1:8:16,length=1:128:256"
            ),
        }
        uploads |= dict.fromkeys(limits.COPIES, uploads["resnet50"])
        needed = {n for n in uploads if wanted(n) or (wanted("limits") and n != "skewed")}
        needed |= {name for row in rows for name in targets.ROWS[row]}
        deploying = {name: pool.submit(uploads[name], name=name) for name in needed}
        work = Workloads()
        builds = {name: build.result() for name, build in deploying.items()}
        for name, build in builds.items():
            # Such as not_padded, which changes what is measured.
            report.add("findings", name, {one["code"]: one["message"] for one in build["findings"]})
        system = ours.http.get("/system").json()
        report.add("host", "enginesmith", {key: system[key] for key in ("runtimes", "gpus")})
        report.add("host", "enginesmith", {"api_processes": len(ours.children("api.main"))})
        targets.run(report, folder / "targets", peers, ours, builds, work, rows, wanted("minimal"))
        if wanted("limits"):
            _limits(report, ours, work, builds)

        peaks = {}
        for name, title, requests_for in (
            ("resnet50", "ResNet-50, fp32 input", work.of_images),
            ("encoder", "Encoder, lengths 8-256", work.of_texts),
        ):
            if not wanted(name):
                continue
            requests = requests_for(ours, name)
            peaks[name] = requests, _sweep(report, title, ours, requests)
            if name == "resnet50":
                _second_opinions(report, "enginesmith", ours, name, peers)
            if wanted("triton"):
                _triton(report, folder / name, peers, ours, builds[name], title, requests_for)
            ours.http.post(f"/v2/repository/models/{name}/unload").raise_for_status()
        if wanted("uint8"):
            _uint8(report, ours, work, builds["uint8"])
        for name, (requests, peak) in peaks.items():
            _from_ready(report, ours, name, requests, peak)
        if "resnet50" in peaks:
            _beside_a_build(report, ours, *peaks["resnet50"])
        if "skewed" in builds:
            _skewed(report, ours, work)


def _limits(report, ours, work, builds):
    images, texts = work.of_images(ours, "resnet50"), work.of_texts(ours, "encoder")
    pixels = work.of_images(ours, "uint8", uint8=True)
    limits.over_the_floor(report, ours, builds["resnet50"], images)
    limits.large_replies(report, ours, work.texts, texts, FP16_TOLERANCE)
    limits.jpegs(report, ours, pixels)
    limits.spread_over_four(report, ours, work.of_images)
    limits.further_tiny_models(report, ours)


def _sweep(report, title, server, requests):
    points = [measure(server, requests, count, SECONDS) for count in CONNECTIONS]
    with http_alone(server.folder / "alone", len(server.children("api.main"))) as alone:
        for count in (1, 128):
            report.add(title, "HTTP alone", measure(alone, requests, count, 1))
    return max(report.add(title, "enginesmith", point).per_second for point in points)


def _second_opinions(report, name, server, model, peers):
    """By a client that is not ours."""
    report.add("ResNet-50, perf_analyzer", name, perf_analyzer(peers, server, model))
    for count in GRPC_CONNECTIONS if server.grpc_port else ():
        figures = perf_analyzer(peers, server, model, grpc=True, connections=count)
        report.add("ResNet-50, perf_analyzer over gRPC", name, figures)


def _beside_a_build(report, ours, requests, peak):
    title = "ResNet-50 at half load"
    half_load = partial(measure, ours, requests, 128, rate=peak / 2)
    report.add(title, "alone", half_load(SECONDS))
    build = ours.upload(
        exported("resnet50"), wait=False, name="other", precision="fp16", dims="batch=1:4:8"
    )
    build_id = build.json()["build"]["id"]
    eventually(lambda: ours.build(build_id)["progress"]["phase"] in ("compile", "verify", "done"))
    started = ours.build(build_id)["progress"]["phase"]
    during = half_load(6 * SECONDS, warm_up=0)
    report.add(
        title,
        f"beside a build, from {started} to {ours.build(build_id)['progress']['phase']}",
        during,
    )
    ours.http.delete("/models/other")


def _uint8(report, ours, work, build):
    _sweep(report, "ResNet-50, uint8 input", ours, work.of_images(ours, "uint8", uint8=True))
    limits.bare_engine(report, "ResNet-50, uint8 input", ours, build)


def _from_ready(report, ours, model, requests, peak):
    """A fresh runner: first half load from its first request on, then every batch size."""
    started = time.monotonic()
    ours.http.post(f"/v2/repository/models/{model}/load").raise_for_status()
    title = f"{model}, from the first request"
    report.add(title, "second load", {"seconds": round(time.monotonic() - started, 1)})
    report.add(title, "half load", measure(ours, requests, 128, SECONDS, warm_up=0, rate=peak / 2))
    metadata, slowest = ours.http.get(f"/v2/models/{model}").json(), 0.0
    for rows in range(1, 65):
        for length in (8, 32, 50, 100, 256) if model == "encoder" else (None,):
            inputs = {
                tensor["name"]: np.ones((rows, length), np.int64)
                if length
                else np.ones((rows, 3, 224, 224), np.float32)
                for tensor in metadata["inputs"]
            }
            timing = ours.http.post(
                "/infer",
                data={"model": model, "outputs": metadata["outputs"][-1]["name"]},
                files={name: ("x.npy", npy(array)) for name, array in inputs.items()},
            ).json()["timing"]
            slowest = max(slowest, timing["queue_ms"] + timing["compute_ms"])
    report.add(
        title, "each batch size and bucket once", {"max_queue_and_compute_ms": round(slowest, 2)}
    )


def _skewed(report, ours, work):
    """Nine requests in ten have length 32, and none is padded."""
    for stage in ("before", "after"):
        requests = work.of_texts(ours, "skewed", [32] * 9 + [128])
        # Until common shapes have joined the ladder, which tuning should get no credit for.
        for count in (1, 8, 32):
            measure(ours, requests, count, 2 * SECONDS if stage == "before" else 0.5)
        for count in (1, 32):
            report.add(
                "Encoder, skewed lengths",
                f"{stage} tuning",
                measure(ours, requests, count, SECONDS),
            )
        if stage == "before":
            reply = ours.http.post("/models/skewed/tune?wait=true").raise_for_status().json()
            report.add("Encoder, skewed lengths", "profiles", reply["build"]["profiles"])


def _triton(report, folder, peers, ours, build, title, requests_for):
    models = {f"m{n}": {"service": ours, "build": build, "instances": n} for n in TRITON_INSTANCES}
    with triton(Path(peers), folder, models) as peer:
        for name, model in models.items():
            requests, label = requests_for(peer, name), f"Triton x{model['instances']}"
            for count in TRITON_CONNECTIONS:
                report.add(title, label, measure(peer, requests, count, SECONDS))
            if build["model"] == "resnet50":
                _second_opinions(report, label, peer, name, peers)
