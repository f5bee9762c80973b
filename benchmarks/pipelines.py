"""The pipelines suite: a pipeline's call against a request, and a chain against Triton's BLS.

It runs on a GPU if there is one. Triton's two models are then on the native backend, and otherwise
on its Python backend. Each row is a ratio within one run.
"""

import itertools
import os
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
from onnx import numpy_helper

from benchmarks import load
from benchmarks.exports import exported
from benchmarks.limits import ROUNDS, sound
from benchmarks.servers import Enginesmith, chained_triton
from benchmarks.wire import Binary, checked_requests
from tests.support.models import graph
from tests.support.reference import Reference
from tests.support.service import eventually

TOLERANCE = 0.02
CORES = len(os.sched_getaffinity(0))
REPLICAS = sorted({max(CORES // 8, 1), max(CORES // 4, 1)})
BLS_INSTANCES = sorted({max(CORES // 4, 1), max(CORES // 2, 2)})
CONNECTIONS = (4 * CORES, 16 * CORES)
MOST_ROWS = 64
CALLS = 20
# A small machine needs longer runs to answer enough requests.
SLOWER = 1 if CORES > 4 else 3

CHAIN = """
async def infer(inputs, models):
    found = await models["{first}"](input=inputs["input"])
    return await models["head"](logits=found["logits"])
"""
# The copy is not in shared memory, so each call pays for its input, as a request does.
REPEAT = f"""
async def infer(inputs, models):
    ((name, array),) = inputs.items()
    model, own = models["convnet" if name == "input" else "head"], {{name: array.copy()}}
    for _ in range({CALLS}):
        outputs = await model(**own)
    return outputs
"""


def run(report, folder, peers, wanted):
    started = time.monotonic()
    chains = {"chain": "convnet", "chain-resnet50": "resnet50"}
    chains = {row: first for row, first in chains.items() if wanted(row)}
    with Enginesmith(folder / "ours", pipelines=True, builds_at_once=3) as ours:
        work = Work(ours, {"convnet", *chains.values()})
        host = {"cores": CORES, "api_processes": len(ours.children("api.main"))}
        report.add("host", "enginesmith", host | {"backend": work.builds["head"]["backend"]})
        report.add("Seconds", "building", {"until": round(time.monotonic() - started, 1)})
        rows = {
            row: partial(_chain, report, folder / row, peers, ours, work, first)
            for row, first in chains.items()
        }
        if wanted("call"):
            rows["call"] = partial(_calls, report, ours, work)
        for row, measure_row in rows.items():
            try:
                measure_row()
            except Exception:
                report.add("Failed", row, {"error": traceback.format_exc()[-3000:]})
            report.add("Seconds", row, {"until": round(time.monotonic() - started, 1)})
    assert "Failed" not in report.results


class Work:
    """Builds the models, and holds requests with ONNX Runtime's answers to them."""

    def __init__(self, ours, firsts):
        models = {"head": _head(), "convnet": _convnet()}
        if "resnet50" in firsts:
            models["resnet50"] = exported("resnet50")
        runtimes = ours.http.get("/system").json()["runtimes"]
        has_gpu = any(one["can_run"] and one["backend"] == "tensorrt" for one in runtimes)
        options = {"dims": f"batch=1:32:{MOST_ROWS}", "precision": "fp16" if has_gpu else "model"}
        with ThreadPoolExecutor() as pool:
            built = pool.map(lambda name: ours.deploy(models[name], name=name, **options), models)
            self.builds = dict(zip(models, built, strict=True))
        random, head = np.random.default_rng(0), Reference(models["head"])
        self.pictures = [
            {"input": random.normal(n - 1.5, 1, (1, 3, 224, 224)).astype(np.float32)}
            for n in range(4)
        ]
        self.logits = {name: [*map(Reference(models[name]), self.pictures)] for name in firsts}
        self.scores = {name: [*map(head, self.logits[name])] for name in firsts}

    def of_chain(self, server, model, first):
        return _checked(server, model, self.pictures, self.scores[first])


def _checked(server, model, feeds, answers):
    (output,) = answers[0]
    right = [answer[output] for answer in answers]
    return checked_requests(server, Binary(model, output), feeds, right, TOLERANCE)


def _with_weights(model, **shapes):
    random = np.random.default_rng(len(shapes))
    for name, shape in shapes.items():
        # Keeps the values' scale from layer to layer.
        weights = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        model.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float32), name))
    return model


def _convnet():
    """Makes a picture model so light that the server, not the device, sets the rate."""
    text = """g (float[batch, 3, 224, 224] input) => (float[batch, 1000] logits) {
        a = Conv <strides = [4, 4]> (input, first)
        b = Relu(a)
        c = Conv <strides = [2, 2]> (b, second)
        d = Relu(c)
        e = GlobalAveragePool(d)
        f = Flatten(e)
        logits = Gemm <transB = 1> (f, last)
    }"""
    return _with_weights(graph(text), first=(16, 3, 4, 4), second=(64, 16, 3, 3), last=(1000, 64))


def _head():
    """Makes a model that is just too large to be tiny, so that each batch size is warm."""
    text = """g (float[batch, 1000] logits) => (float[batch, 100] scores) {
        a = Gemm <transB = 1> (logits, first)
        b = Relu(a)
        scores = Gemm <transB = 1> (b, last)
    }"""
    return _with_weights(graph(text), first=(1536, 1000), last=(100, 1536))


def _deploy_pipeline(ours, name, code, uses, replicas):
    form = {"data": {"name": name, "uses": uses}, "files": {"file": ("p.py", code)}}
    reply = ours.http.post("/models?wait=true", **form)
    assert reply.status_code == 201, reply.text
    ours.http.patch(f"/models/{name}", json={"replicas": replicas}).raise_for_status()

    def ready():
        engines = ours.http.get("/system").json()["engines"]
        return sum(one["model"] == name and one["state"] == "ready" for one in engines)

    eventually(lambda: ready() == replicas, 30)


def _measure(server, requests, connections, seconds, ramp=False):
    options = {"processes": max(CORES // 4, 1), "warm_up": 0.2 if connections > 1 else 0.05}
    return sound(load.measure(server, requests, connections, seconds, ramp=ramp, **options))


def _compare(report, title, takes, against):
    """Reports each figure that `takes` give, with its median ratio to that of `against`."""
    rounds = [{label: take() for label, take in takes.items()} for _ in range(ROUNDS)]
    for label, figure in itertools.product(takes, rounds[0][against]):
        values = [round(one[label][figure], 4) for one in rounds]
        ratio = statistics.median(one[label][figure] / one[against][figure] for one in rounds)
        summary = {"ratio": round(ratio, 3), "median": statistics.median(values), "rounds": values}
        report.add(f"{title}: {figure}", label, summary)


def _calls(report, ours, work):
    """A call's figures include its share of the request that makes it, and no client's CPU."""
    _deploy_pipeline(ours, "repeat", REPEAT, "convnet,head", REPLICAS[-1])
    logits, scores = work.logits["convnet"], work.scores["convnet"]

    def lone(requests, calls):
        # A median would leave out the slowest requests, but not the slowest of a request's calls.
        return {"mean_ms": 1000 / _measure(ours, requests, 1, 0.3 * SLOWER).per_second / calls}

    def loaded(requests, calls):
        point = _measure(ours, requests, CONNECTIONS[0], 0.4 * SLOWER)
        return {"per_second": point.per_second * calls, "cpu_us": point.cpu_us / calls}

    for size, model, feeds, answers in (
        ("4 KB", "head", logits, scores),
        ("602 KB", "convnet", work.pictures, logits),
    ):
        sides = {
            "a pipeline's call": (_checked(ours, "repeat", feeds, answers), CALLS),
            "HTTP": (_checked(ours, model, feeds, answers), 1),
        }
        for title, take in (("one at a time", lone), (f"{CONNECTIONS[0]} at a time", loaded)):
            takes = {label: partial(take, *side) for label, side in sides.items()}
            _compare(report, f"A call of {size}, {title}", takes, "HTTP")


def _chain(report, folder, peers, ours, work, first):
    """Short runs find each side's best setting, and those then take turns."""
    title, steps = f"{first} then head", {name: work.builds[name] for name in (first, "head")}
    scripts = {
        f"bls-{'joined' if joins else 'each'}-x{count}": (count, joins)
        for joins, count in itertools.product((False, True), BLS_INSTANCES)
    }
    pipelines = {f"{first}-chain-x{count}": count for count in REPLICAS}
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        stack.push(triton := chained_triton(peers, folder, ours, steps, scripts, MOST_ROWS))
        code, uses = CHAIN.format(first=first), f"{first},head"
        list(pool.map(lambda n: _deploy_pipeline(ours, n, code, uses, pipelines[n]), pipelines))
        triton.wait_until_ready()

        def best(server, models):
            rates = {}
            for model in models:
                requests = work.of_chain(server, model, first)
                for count in CONNECTIONS:
                    take = partial(_measure, server, requests, count, ramp=server is triton)
                    point = report.add(f"{title}, short runs", model, take(0.3 * SLOWER))
                    rates[take] = point.per_second
            fastest = max(rates, key=rates.get)
            return lambda: {"per_second": fastest(0.6 * SLOWER).per_second}

        takes = {
            "enginesmith": best(ours, pipelines),
            "Triton's BLS": best(triton, scripts),
            "Triton's ensemble": best(triton, ["ensemble"]),
        }
        _compare(report, f"{title}, the best rate", takes, "Triton's BLS")
    for name in pipelines:
        ours.http.delete(f"/models/{name}").raise_for_status()
