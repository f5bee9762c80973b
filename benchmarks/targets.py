"""The speed targets on ResNet-50: against Triton with a native backend, and the bare engine.

Each row is a ratio within one run: the median of rounds in which the servers take turns. The
minimal server may take its turn too, and shows what two Python processes could reach.
"""

import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product

import httpx
import numpy as np

from benchmarks import limits, load
from benchmarks.limits import ROUNDS, sound
from benchmarks.perf_analyzer import rate_by_the_server
from benchmarks.servers import minimal_server, native_triton
from benchmarks.wire import Binary

# The builds that each row needs.
ROWS = {
    "lone-floats": ("resnet50",),
    "sparse-floats": ("resnet50",),
    "rate-floats": ("resnet50",),
    "lone-uint8": ("uint8",),
    "rate-uint8": ("uint8",),
    "beside": ("uint8", "encoder"),
    "rate-grpc": ("resnet50",),
}
OURS, MINIMAL, NATIVE = "enginesmith", "minimal server", "native Triton"
# Triton's instances and batch limits. The first serves lone requests.
NATIVE_SETTINGS = ((1, 64), (2, 64), (3, 32))
CONNECTIONS = (64, 128, 256)
UINT8_CONNECTIONS = (96, 128, 160, 256)
GRPC_CONNECTIONS = 16
TIMED_REQUESTS = 500
P99_MS = 15
# Requests a second that leave every process asleep between two of them.
SPARSE = 50


def measure(server, requests, connections, seconds=1.0, warm_up=0.25, **options):
    options |= {"processes": 4, "warm_up": warm_up}
    return sound(load.measure(server, requests, connections, seconds, **options))


def run(report, folder, peers, ours, builds, work, rows, with_minimal):
    def beside():
        busy = work.of_images(ours, "uint8", uint8=True)
        _beside_a_busy_model(report, ours, work.of_texts(ours, "encoder", [128]), busy)

    def lone_floats():
        _lone(report, "Floats, lone p50", servers["resnet50"])
        _stages(report, ours, work.images[0])

    def take(measures):
        for row in [row for row in measures if row in rows]:
            with report.surviving(row):
                measures[row]()

    take({"rate-grpc": partial(_grpc, report, peers, ours, work), "beside": beside})
    with report.surviving("the peers"), ExitStack() as stack:
        servers = _start(stack, folder, peers, ours, builds, work, rows, with_minimal)
        floats, pixels = servers.get("resnet50"), servers.get("uint8")
        sparse = f"Floats at {SPARSE} a second, p50"
        take(
            {
                "lone-floats": lone_floats,
                "lone-uint8": partial(_lone, report, "uint8, lone p50", pixels),
                "sparse-floats": partial(_lone, report, sparse, floats, rate=SPARSE, seconds=2),
                "rate-uint8": partial(_against_the_bare_engine, report, ours, builds, pixels),
                "rate-floats": partial(_best_rate, report, floats),
            }
        )


def _start(stack, folder, peers, ours, builds, work, rows, with_minimal):
    """Returns, by build and server, each way to ask it. Their answers have been checked."""
    names = {ROWS[row][0] for row in rows if row not in ("beside", "rate-grpc")}
    started = {}
    for name in names:
        is_swept = name == "resnet50" and "rate-floats" in rows
        settings = NATIVE_SETTINGS if is_swept else NATIVE_SETTINGS[:1]
        models = {f"x{count}-b{most}": (count, most) for count, most in settings}
        native = native_triton(peers, folder / name / "native", ours, builds[name], models)
        # They all load at once, and each must be stopped if another fails.
        started[name] = {OURS: (ours, [name]), NATIVE: (stack.push(native), models)}
        if with_minimal:
            minimal = minimal_server(folder / name / "minimal", ours, builds[name])
            started[name][MINIMAL] = stack.push(minimal), ["m"]
    servers = defaultdict(dict)
    for name, by_label in started.items():
        for label, (server, models) in by_label.items():
            if server is not ours:
                server.wait_until_ready()
            servers[name][label] = {
                model: partial(measure, server, work.of_images(server, model, name == "uint8"))
                for model in models
            }
    return servers


def _compare(report, title, takes, against):
    """Reports each side's ratio to the side `against`."""
    rounds = [{label: take() for label, take in takes.items()} for _ in range(ROUNDS)]
    for label in takes:
        figures = [one[label] for one in rounds]
        ratio = statistics.median(one[label] / one[against] for one in rounds)
        median = statistics.median(figures)
        report.add(title, label, {"ratio": round(ratio, 3), "median": median, "rounds": figures})


def _first(by_model):
    return next(iter(by_model.values()))


def _lone(report, title, servers, **options):
    def p50(by_model):
        return _first(by_model)(1, **options).p50_ms

    _compare(report, title, {label: partial(p50, one) for label, one in servers.items()}, NATIVE)


def _stages(report, ours, feed):
    """Reports the median of each stage of a lone request, by its Server-Timing."""
    path, body, headers = Binary("resnet50", "logits").encode(feed)
    stages = defaultdict(list)
    headers |= {"Accept-Encoding": "identity"}  # Or compressing the reply would count.
    with httpx.Client(base_url=ours.url, trust_env=False) as client:
        for _ in range(TIMED_REQUESTS):
            reply = client.post(path, content=body, headers=headers).raise_for_status()
            for stage in reply.headers["server-timing"].split(", "):
                name, milliseconds = stage.split(";dur=")
                stages[f"{name}_ms"].append(float(milliseconds))
    medians = {name: round(statistics.median(times), 3) for name, times in stages.items()}
    report.add("Stages", "Floats, a lone request", medians)


def _best_rate(report, servers):
    """Short runs find each server's two best settings, and a round takes the better of them."""

    def finalists(label, by_model):
        rates = {}
        for model, ask in by_model.items():
            for count, ramp in product(CONNECTIONS, (False, True) if label == NATIVE else (False,)):
                setting = f"{label}, {model}{', ramped' * ramp}"
                point = report.add("Floats, short runs", setting, ask(count, 0.5, ramp=ramp))
                rates[partial(ask, count, ramp=ramp)] = point.per_second
        best = sorted(rates, key=rates.get)[-2:]
        return lambda: max(take().per_second for take in best)

    takes = {label: finalists(label, by_model) for label, by_model in servers.items()}
    _compare(report, "Floats, the best rate", takes, NATIVE)


def _against_the_bare_engine(report, ours, builds, servers):
    bare, sweeps = limits.bare_engine(report, "uint8", ours, builds["uint8"]), defaultdict(list)
    for _ in range(ROUNDS):
        for label in [label for label in servers if label != NATIVE]:
            ask = _first(servers[label])
            sweeps[label].append([report.add("uint8", label, ask(n)) for n in UINT8_CONNECTIONS])
    limit = f"uint8, the best rate with p99 under {P99_MS} ms"
    for title, most_ms in (("uint8, the best rate", np.inf), (limit, P99_MS)):
        for label, rounds in sweeps.items():
            rates = [
                max((point.per_second for point in points if point.p99_ms < most_ms), default=0)
                for points in rounds
            ]
            median = statistics.median(rates)
            figures = {"ratio": round(median / bare, 3), "median": median, "rounds": rates}
            report.add(title, label, figures | {"bare_engine": bare})


def _beside_a_busy_model(report, ours, texts, pixels):
    """The busy model takes uint8, as floats would saturate the API processes before the GPU."""

    def lone(label, **options):
        with limits.stages(report, ours, "encoder", f"A lone encoder request, {label}"):
            return measure(ours, texts, 1, **options).p50_ms

    def beside():
        with ThreadPoolExecutor() as pool:
            busy = pool.submit(measure, ours, pixels, 128, seconds=2)
            p50 = lone("beside", warm_up=0.7)
            busy.result()
        return p50

    takes = {"beside a saturated model": beside, "alone": partial(lone, "alone")}
    _compare(report, "A lone encoder request, p50", takes, "alone")


def _grpc(report, peers, ours, work):
    """perf_analyzer drives both protocols, as our own client has no gRPC."""
    work.of_images(ours, "resnet50")
    work.check_grpc(ours, "resnet50")

    def rate(grpc):
        return rate_by_the_server(peers, ours, "resnet50", grpc, GRPC_CONNECTIONS)

    takes = {"gRPC": partial(rate, True), "HTTP": partial(rate, False)}
    _compare(report, f"Floats on {GRPC_CONNECTIONS} connections, the rate", takes, "HTTP")
