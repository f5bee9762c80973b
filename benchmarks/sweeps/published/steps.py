"""The steps of the sweep. Each calls `report` with a record as soon as it has one."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue

import httpx
import psutil

from benchmarks import load
from benchmarks.servers import Enginesmith
from benchmarks.sweeps.published import cases
from benchmarks.sweeps.published.models import MODELS
from benchmarks.sweeps.published.trial import MODES, Failed, Trial, host_of
from benchmarks.wire import Binary

PAD = "input_ids:0,attention_mask:0,token_type_ids:0"
LEAST_RATIO = 0.9
ROUNDS = 3
# With fewer seconds left of `--total`, no trial starts.
SHORTEST_TRIAL = 15


def _kill(service):
    """Kills a service, as a build that is stuck would hold up a polite stop."""
    with suppress(psutil.Error):
        for process in service.processes():
            with suppress(psutil.Error):
                process.kill()
    service.process.wait()


@contextmanager
def _services(settings):
    """Gives a function that starts a service with a data folder of its own."""
    with tempfile.TemporaryDirectory(prefix="enginesmith-sweep-") as root:
        started = []

        def start(_=None):
            started.append(service := Enginesmith(tempfile.mkdtemp(dir=root), **settings))
            return service

        try:
            yield start
        finally:
            for service in started:
                _kill(service)


def _modes(options, service):
    return options.modes or (list(MODES) if host_of(service)["host"] == "gpu" else ["default"])


def serve(options, report, steps):
    """Runs the steps `models` and `sizes`: mode by mode, and the longest trials first."""
    names = sorted(options.only, key=lambda name: -MODELS[name].effort)
    wanted = [("sizes", name) for name in names if name in cases.SIDES and "sizes" in steps]
    wanted += [("models", name) for name in names if "models" in steps]

    def prepared(step, name):
        folder = options.folder / name
        if MODELS[name].follows:
            return cases.decoded(folder)
        sized = step == "sizes"
        requests = cases.at_random_sizes(folder, options.sizes) if sized else cases.stored(folder)
        return requests, cases.answers(folder, requests)

    def run(job):
        (step, name), mode = job
        if options.end - time.monotonic() < SHORTEST_TRIAL:
            return None
        service = idle.get() or start()
        left = options.end - time.monotonic()
        trial = Trial(service, options.folder / name, mode, min(options.limit, left))

        def work():
            trial.deploy()
            has_many = step == "sizes" or MODELS[name].follows
            trial.ask(*references[step, name].get(), repeats=1 if has_many else 4)

        record = trial.attempt(work)
        is_stopped = record["outcome"] == "timed out" and left < options.limit
        report({"step": step, **record} | ({"outcome": "stopped"} if is_stopped else {}))
        if record["outcome"] not in ("timed out", "error"):
            with suppress(httpx.HTTPError):
                service.http.delete(f"/models/{trial.name}", timeout=10)
                return idle.put(service)
        _kill(service)
        return idle.put(None)

    # These pools' threads do not keep an interrupted run alive.
    with (
        _services({"workers": 1} | options.settings) as start,
        ThreadPool(min(options.jobs, 4)) as referees,
        ThreadPool(options.jobs) as pool,
    ):
        references = {item: referees.apply_async(prepared, item) for item in wanted}
        idle, first = SimpleQueue(), start()
        jobs = [(item, mode) for mode in _modes(options, first) for item in wanted]
        for service in [first] + [None] * (min(options.jobs, len(jobs)) - 1):
            idle.put(service)
        pool.map(run, jobs, chunksize=1)


def padding(options, report):
    """Races MiniLM with no options against MiniLM with `pad`, on an otherwise idle host."""
    folder = options.folder / "minilm"
    requests = cases.at_lengths(folder, range(8, 257))
    checked = requests[::31]
    references = cases.answers(folder, checked)
    with _services(options.settings) as start:
        with ThreadPoolExecutor() as pool:
            services = list(pool.map(start, range(2)))
        for mode in _modes(options, services[0]):
            trials = [Trial(service, folder, mode, options.limit) for service in services]

            def compare(trials=trials):
                with ThreadPoolExecutor() as pool:
                    by_hand = pool.submit(trials[1].attempt, lambda: trials[1].deploy(pad=PAD))
                    trials[0].deploy()
                if by_hand.result()["outcome"] != "right":
                    raise Failed("not built", f"With pad: {by_hand.result()['error']}")
                for trial in trials:
                    trial.ask(checked, references, repeats=1)
                _race(services, trials, requests, options.seconds)

            record = trials[0].attempt(compare)
            report({"step": "padding", **record, "with_pad": trials[1].record})
            for service, trial in zip(services, trials, strict=True):
                service.http.delete(f"/models/{trial.name}")


def _race(services, trials, requests, seconds):
    """Loads the services in turn, so that a drift of the host's speed meets both."""
    wire = Binary(trials[0].name, "last_hidden_state")
    encoded = [load.http_request(*wire.encode(request)) for request in requests]
    for _ in range(ROUNDS):
        for service, trial in zip(services, trials, strict=True):
            point = load.measure(service, encoded, 64, seconds, processes=4)
            trial.record.setdefault("load", []).append(vars(point))
    rates = [statistics.median(p["per_second"] for p in t.record["load"]) for t in trials]
    trials[0].record |= {"per_second": rates, "ratio": round(rates[0] / rates[1], 3)}
    if failures := sum(point["failures"] for trial in trials for point in trial.record["load"]):
        raise Failed("refused requests", f"{failures} requests failed under load.")
    if rates[0] < LEAST_RATIO * rates[1]:
        raise Failed("slow", f"Below {LEAST_RATIO:.0%} of the throughput with pad.")
