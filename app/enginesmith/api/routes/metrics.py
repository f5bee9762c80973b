"""Prometheus metrics. The supervisor holds the totals, so any API process gives the same."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from enginesmith import __version__
from enginesmith.api.services import Provided, Services
from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.records import BuildState
from enginesmith.core.keys import CALLER
from enginesmith.core.targets import Gpu
from enginesmith.ipc.control_messages import HostStatus
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.ipc.usage import BUCKETS, Usage

router = APIRouter(tags=["System"])

_CONTENT_TYPE = "text/plain; version=0.0.4"
_BATCH_BUCKETS = [2**power for power in range(11)]
# Well inside Prometheus's usual ten seconds, even if the database hangs.
_DATABASE_SECONDS = 2.0
_VERSION = ("model", "version")
_TIMINGS = {
    "latency": ("request_seconds", "From a request's arrival to its outputs."),
    "queue": ("queue_seconds", "A request's wait for its run."),
    "compute": ("compute_seconds", "The run that a request shared, copies included."),
}

Samples = Iterable[tuple[Sequence[object], float]]


@router.get("/metrics", response_class=PlainTextResponse)
async def read_metrics(services: Provided) -> PlainTextResponse:
    """Returns this host's metrics in Prometheus's text format, even if the database is away."""
    status, builds = await asyncio.gather(services.supervisor.status(), _count_builds(services))
    snapshot = _Snapshot(status, services.routes.models, services.host.gpus, builds)
    text = await asyncio.to_thread(generate_latest, snapshot)
    return PlainTextResponse(text, media_type=_CONTENT_TYPE)


async def _count_builds(services: Services) -> dict[str, int] | None:
    try:
        counting = asyncio.to_thread(services.catalog.builds.count_by_state)
        return await asyncio.wait_for(counting, _DATABASE_SECONDS)
    except (DatabaseAway, TimeoutError):
        return None


@dataclass(frozen=True)
class _Snapshot(Collector):
    status: HostStatus
    models: Mapping[str, ModelRoutes]
    gpus: list[Gpu]
    builds: dict[str, int] | None

    def collect(self) -> Iterator[Metric]:
        yield _gauge("info", "The service's release.", ["version"], [([__version__], 1)])
        if CALLER.get().models is None:  # These would tell a limited key of other models.
            replies = [([status], count) for status, count in sorted(self.status.replies.items())]
            yield _counter("http_responses", "Replies of all routes.", ["status"], replies)
            restarts = [((), self.status.runner_restarts)]
            yield _counter(
                "runner_restarts", "Runners replaced after a crash or hang.", [], restarts
            )
        # Zeros from the start, or rate() would miss a version's first requests.
        usage = {
            (name, str(version)): self.status.usage.get(name, {}).get(version) or Usage()
            for name, routes in sorted(self.models.items())
            for version in sorted(routes.versions)
        }
        yield from _request_counts(usage)
        yield from _histograms(usage)
        yield from self._engines()
        shares = [
            ([name, trial.version, role], trial.share)
            for name, routes in sorted(self.models.items())
            for role, trial in (("canary", routes.canary), ("shadow", routes.shadow))
            if trial
        ]
        yield _gauge("trial_share", "A canary's or a shadow's share.", [*_VERSION, "role"], shares)
        is_up = self.builds is not None
        yield _gauge("database_up", "1 if the database answered.", [], [([], is_up)])
        if self.builds is not None:
            states = [([state], self.builds.get(state, 0)) for state in get_args(BuildState)]
            yield _gauge("builds", "Builds in the catalog, which hosts share.", ["state"], states)

    def _engines(self) -> Iterator[Metric]:
        states = [
            ([name, version, route.state], 1)
            for name, routes in sorted(self.models.items())
            for version, route in sorted(routes.versions.items())
        ]
        yield _gauge("version_state", "1 for a version's state.", [*_VERSION, "state"], states)
        live = [
            ([n, r.live_version], r.live_version) for n, r in self.models.items() if r.live_version
        ]
        yield _gauge("live_version", "The number of the version that is live.", _VERSION, live)
        # A version has two runners while one replaces the other.
        by_version: Counter[tuple[object, ...]] = Counter()
        by_gpu: Counter[int | None] = Counter()
        for engine in self.status.engines:
            device = "cpu" if engine.gpu is None else f"gpu{engine.gpu}"
            by_version[engine.model, engine.version, device] += engine.memory_bytes
            by_gpu[engine.gpu] += engine.memory_bytes
        labels = [*_VERSION, "device"]
        yield _gauge("engine_memory_bytes", "Held by loaded engines.", labels, by_version.items())
        used = [([gpu.index, gpu.uuid], by_gpu[gpu.index]) for gpu in self.gpus]
        total = [([gpu.index, gpu.uuid], gpu.memory_bytes) for gpu in self.gpus]
        labels = ["gpu", "uuid"]
        yield _gauge("gpu_memory_engines_bytes", "Held by all engines on a GPU.", labels, used)
        yield _gauge("gpu_memory_total_bytes", "A GPU's capacity.", labels, total)


def _request_counts(usage: dict[tuple[str, str], Usage]) -> Iterator[Metric]:
    answered = [(key, sum(counts.latency.counts)) for key, counts in usage.items()]
    yield _counter("requests", "Inference requests answered.", _VERSION, answered)
    failures = [
        ([*key, code], tally.count)
        for key, counts in usage.items()
        for code, tally in counts.failures.items()
    ]
    yield _counter("request_errors", "Inference requests refused.", [*_VERSION, "code"], failures)
    trials = [
        ([*key, role, outcome], count)
        for key, counts in usage.items()
        for role, tally in counts.in_all_trials().items()
        for outcome, count in tally.outcomes.items()
    ]
    meaning = "Requests that named no version, during a canary, and a shadow's copies."
    yield _counter("trial_requests", meaning, [*_VERSION, "role", "outcome"], trials)
    verdicts = [
        ([*key, outcome], count)
        for key, counts in usage.items()
        if (one := counts.in_all_trials().get("shadow")) and one.compared
        for outcome, count in (("agreed", one.agreed), ("differed", one.compared - one.agreed))
    ]
    meaning = "A shadow's answers, held against the live version's."
    yield _counter("shadow_answers", meaning, [*_VERSION, "outcome"], verdicts)
    rows = [(key, counts.rows) for key, counts in usage.items()]
    yield _counter("rows", "Rows in answered requests.", _VERSION, rows)
    profiles = [
        ([*key, profile], count)
        for key, counts in usage.items()
        for profile, count in counts.profiles.items()
    ]
    yield _counter("profile_requests", "Requests by profile.", [*_VERSION, "profile"], profiles)


def _histograms(usage: dict[tuple[str, str], Usage]) -> Iterator[Metric]:
    bounds = [*(str(round(bound, 9)) for bound in BUCKETS), "+Inf"]
    for part, (name, meaning) in _TIMINGS.items():
        timings = HistogramMetricFamily(f"enginesmith_{name}", meaning, labels=_VERSION)
        for key, counts in usage.items():
            histogram = getattr(counts, part)
            buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
            timings.add_metric(key, buckets, histogram.seconds)
        yield timings
    sizes = HistogramMetricFamily("enginesmith_batch_size", "Rows in each run.", labels=_VERSION)
    for key, counts in usage.items():
        runs = counts.runs.items()
        buckets = [
            (str(float(bound)), sum(tally.count for size, tally in runs if size <= bound))
            for bound in _BATCH_BUCKETS
        ]
        buckets.append(("+Inf", sum(tally.count for _, tally in runs)))
        sizes.add_metric(key, buckets, sum(size * tally.count for size, tally in runs))
    yield sizes


def _counter(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"enginesmith_{name}", meaning, labels=labels), samples)


def _gauge(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"enginesmith_{name}", meaning, labels=labels), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric([str(label) for label in labels], value)
    return family
