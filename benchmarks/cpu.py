"""The CPU suite: what the server itself costs, against four others, and how that scales."""

import time
from pathlib import Path

import httpx
import numpy as np
import onnx

from benchmarks import operations
from benchmarks.load import measure
from benchmarks.servers import Enginesmith, python_peer, triton
from benchmarks.wire import Binary, Json, Raw, checked_requests
from tests.support import models
from tests.support.reference import Reference

SECONDS = 3
CONNECTIONS = (1, 8, 32)
SOAK_MINUTES = 5
MINILM = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"
TRIVIAL = {
    "tiny": ([64], models.scale(2, "N, 64")),
    "image": (
        [3, 224, 224],
        models.graph(
            "g (float[N, 3, 224, 224] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
        ),
    ),
}


def run(report, folder, peers, wanted):
    parts = {"peers": _against_peers, "minilm": _minilm, "scaling": _scaling, "soak": _soak}
    for name, part in parts.items():
        if wanted(name):
            with Enginesmith(folder / name, environment={"CUDA_VISIBLE_DEVICES": ""}) as ours:
                part(report, ours, folder / name, Path(peers))
    if wanted("operations"):
        operations.run(report, folder)


def _trivial_requests(server, work, wire):
    shape, model = TRIVIAL[work]
    feeds = [{"x": np.random.default_rng(n).random((1, *shape), np.float32)} for n in range(4)]
    return checked_requests(server, wire, feeds, [Reference(model)(x)["y"] for x in feeds], 1e-4)


def _against_peers(report, ours, folder, peers):
    python = peers.parents[2] / "bin" / "python"
    for work, (shape, model) in TRIVIAL.items():

        def sweep(name, server, wire, work=work):
            requests = _trivial_requests(server, work, wire)
            for count in CONNECTIONS:
                report.add(work, name, measure(server, requests, count, SECONDS))

        build = ours.deploy(model, name=work)
        sweep("enginesmith", ours, Binary(work, "y"))
        sweep("enginesmith, JSON", ours, Json(work, "y"))
        served = {f"m{n}": {"service": ours, "build": build, "instances": n} for n in (1, 2)}
        with triton(peers, folder / f"triton-{work}", served) as peer:
            for name in served:
                sweep(f"Triton x{name[1:]}", peer, Binary(name, "y"))
        onnx.save(model, path := folder / f"{work}.onnx")
        for name, wire in {
            "Mosec": Raw("/inference"),
            "LitServe": Raw("/predict", as_form=True),
            "FastAPI": Json(work, "y"),
        }.items():
            with python_peer(python, folder / name, name.lower(), path, shape) as peer:
                time.sleep(3)  # Some answer their health check before their workers are up.
                sweep(name, peer, wire)


def _minilm(report, ours, folder, _peers):
    path = folder / "minilm.onnx"
    path.write_bytes(
        httpx.get(MINILM, follow_redirects=True, timeout=600).raise_for_status().content
    )
    random, reference = np.random.default_rng(0), Reference(path)
    feeds = [
        {
            "input_ids": random.integers(1000, 30000, (1, length)),
            "attention_mask": np.ones((1, length), np.int64),
            "token_type_ids": np.zeros((1, length), np.int64),
        }
        for length in range(8, 257, 2)
    ]
    answers = [reference(feed)["last_hidden_state"] for feed in feeds]
    ways = {
        "unbatched": {"batching": "off"},
        "equal-shapes": {},
        "padded": {"pad": "input_ids:0,attention_mask:0,token_type_ids:0"},
    }
    requests = {}
    for name, options in ways.items():
        ours.deploy(path, name=name, **options)
        requests[name] = checked_requests(
            ours, Binary(name, "last_hidden_state"), feeds, answers, 1e-4
        )
    for count in CONNECTIONS:
        for name in ways:
            report.add(
                "MiniLM, lengths 8-256", name, measure(ours, requests[name], count, 3 * SECONDS)
            )


def _scaling(report, ours, _folder, _peers):
    def grow(name, to):
        names = [f"m{n}" for n in range(to)]
        for new in names[len(requests) :]:
            ours.deploy(TRIVIAL["tiny"][1], name=new)
            requests.append(_trivial_requests(ours, "tiny", Binary(new, "y")))
        point(name)

    def point(name, count=32):
        for _ in range(3):
            report.add("scaling", name, measure(ours, requests[0], count, SECONDS))

    def store_builds(total):
        while len(builds) < total:
            builds.append(ours.http.post("/models/m1/versions/1/builds").json()["build"]["id"])
        ours.finished(builds[-1])
        time.sleep(3)  # Until the newest has loaded.
        point(f"20 models, {total} more builds")

    requests, builds = [], []
    grow("2 models", 2)
    point("2 models, 320 connections", 320)
    spread = [request for each in requests for request in each]
    report.add("scaling", "load spread over 2 models", measure(ours, spread, 32, SECONDS))
    grow("20 models", 20)
    spread = [request for each in requests for request in each]
    for count in (32, 320):
        report.add("scaling", "load spread over 20 models", measure(ours, spread, count, SECONDS))
    store_builds(30)
    store_builds(300)


def _soak(report, ours, _folder, _peers):
    requests = []
    for work, (_, model) in TRIVIAL.items():
        ours.deploy(model, name=work)
        requests += _trivial_requests(ours, work, Binary(work, "y"))
    requests += _trivial_requests(ours, "tiny", Json("tiny", "y"))
    for half_minutes in range(1, 2 * SOAK_MINUTES + 1):
        result = measure(ours, requests, 32, 30, warm_up=0)
        memory = sum(process.memory_full_info().pss for process in ours.processes())
        counts = {"requests": result.requests, "failures": result.failures}
        report.add(
            "soak",
            "enginesmith",
            {"minutes": half_minutes / 2, "mib": round(memory / 2**20, 1), **counts},
        )
