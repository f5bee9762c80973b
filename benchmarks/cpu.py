"""The CPU suite: what the server itself costs, against four others, and how that scales."""

import statistics
import time
from dataclasses import asdict
from pathlib import Path

import httpx
import numpy as np
import onnx

from benchmarks import operations
from benchmarks.load import measure
from benchmarks.servers import Enginesmith, python_peer, triton
from benchmarks.wire import Binary, Json, Raw, checked_requests
from tests.support import models
from tests.support.operations import NO_GPU
from tests.support.reference import Reference

SECONDS = 1
ROUNDS = 7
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
            with Enginesmith(folder / name, environment=NO_GPU) as ours:
                part(report, ours, folder / name, Path(peers))
    if wanted("operations"):
        operations.run(report, folder)


def _trivial_requests(server, work, wire):
    shape, model = TRIVIAL[work]
    feeds = [{"x": np.random.default_rng(n).random((1, *shape), np.float32)} for n in range(4)]
    return checked_requests(server, wire, feeds, [Reference(model)(x)["y"] for x in feeds], 1e-4)


def _in_turns(report, work, contenders, seconds=SECONDS):
    """Medians of rounds in which all take a turn, since a shared host's speed drifts.

    Each contender is a name, a server, its requests and a number of connections."""
    rounds = [
        [asdict(measure(*rest, seconds, warm_up=0.2)) for _, *rest in contenders]
        for _ in range(ROUNDS)
    ]
    for (name, *_), runs in zip(contenders, zip(*rounds, strict=True), strict=True):
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        report.add(work, name, medians | {"failures": sum(run["failures"] for run in runs)})


def _against_peers(report, ours, folder, peers):
    python = peers.parents[2] / "bin" / "python"
    for work, (shape, model) in TRIVIAL.items():

        def compare(wires, work=work):
            ready = [(n, s, _trivial_requests(s, work, wire)) for n, (s, wire) in wires.items()]
            for count in CONNECTIONS:
                _in_turns(report, work, [(*contender, count) for contender in ready])

        build = ours.deploy(model, name=work)
        served = {f"m{n}": {"service": ours, "build": build, "instances": n} for n in (1, 2)}
        with triton(peers, folder / f"triton-{work}", served) as peer:
            compare(
                {
                    "enginesmith": (ours, Binary(work, "y")),
                    "enginesmith, JSON": (ours, Json(work, "y")),
                    **{f"Triton x{name[1:]}": (peer, Binary(name, "y")) for name in served},
                }
            )
        # Some of these poll while idle, so each runs alone.
        onnx.save(model, path := folder / f"{work}.onnx")
        for name, wire in {
            "Mosec": Raw("/inference"),
            "LitServe": Raw("/predict", as_form=True),
            "FastAPI": Json(work, "y"),
        }.items():
            with python_peer(python, folder / name, name.lower(), path, shape) as peer:
                time.sleep(3)  # Some answer their health check before their workers are up.
                compare({name: (peer, wire)})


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
        contenders = [(name, ours, requests[name], count) for name in ways]
        _in_turns(report, "MiniLM, lengths 8-256", contenders, 3 * SECONDS)


def _scaling(report, small, folder, _peers):
    def stock(service, model_count, build_count):
        requests = []
        for name in (f"m{n}" for n in range(model_count)):
            service.deploy(TRIVIAL["tiny"][1], name=name)
            requests.append(_trivial_requests(service, "tiny", Binary(name, "y")))
        for _ in range(build_count - model_count):
            reply = service.http.post("/models/m1/versions/1/builds").raise_for_status()
        service.finished(reply.json()["build"]["id"])
        return requests[0], [request for each in requests for request in each]

    with Enginesmith(folder / "large", environment=NO_GPU) as large:
        few, over_few = stock(small, 2, 30)
        many, over_many = stock(large, 20, 300)
        time.sleep(3)  # Until the newest builds have loaded.
        contenders = [
            ("2 models, 30 builds", small, few, 32),
            ("2 models, 30 builds", small, few, 320),
            ("20 models, 300 builds", large, many, 32),
            ("load spread over 2 models", small, over_few, 32),
            ("load spread over 20 models", large, over_many, 32),
            ("load spread over 20 models", large, over_many, 320),
        ]
        _in_turns(report, "scaling", contenders)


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
