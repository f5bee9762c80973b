"""Triton's statistics extension: totals of all API processes, since the service started."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from enginesmith.api.oip.metadata import ModelMetadata, model_metadata
from enginesmith.api.oip.versions import Version
from enginesmith.api.services import Provided
from enginesmith.core.errors import Conflict, NotFound, unknown_model
from enginesmith.ipc.control_messages import HostStatus
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.ipc.usage import Usage

router = APIRouter()
model_router = APIRouter()


class Duration(BaseModel):
    count: int
    ns: int


class Compute(BaseModel):
    compute_input: Duration = Field(description="Its time is 0: compute_infer includes copies.")
    compute_infer: Duration
    compute_output: Duration = Field(description="Its time is 0: compute_infer includes copies.")


class InferenceStatistics(Compute):
    success: Duration
    fail: Duration
    queue: Duration
    cache_hit: Duration
    cache_miss: Duration


class BatchStatistics(Compute):
    batch_size: int


class MemoryUsage(BaseModel):
    type: Literal["CPU", "GPU"]
    id: int
    byte_size: int


class VersionStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="Milliseconds since the epoch.")
    inference_count: int = Field(description="Rows answered.")
    execution_count: int = Field(description="Engine runs.")
    inference_stats: InferenceStatistics = Field(description="Counted by request.")
    batch_stats: list[BatchStatistics] = Field(description="Counted by run.")
    memory_usage: list[MemoryUsage]


class Statistics(BaseModel):
    model_stats: list[VersionStatistics]


class StatisticsAndMetadata(Statistics, ModelMetadata):
    pass


async def all_statistics(services: Provided) -> Statistics:
    return _report(await services.supervisor.status(), services.routes.models, None)


@router.get("/models/stats", name="all_statistics")
async def statistics_or_model(services: Provided) -> StatisticsAndMetadata | Statistics:
    """Returns the statistics of every model. If one is named `stats`, this is its metadata too."""
    report = await all_statistics(services)
    with suppress(NotFound, Conflict):
        return StatisticsAndMetadata(
            **dict(report), **dict(await model_metadata(services, "stats", None))
        )
    return report


@model_router.get("/stats")
async def model_statistics(services: Provided, name: str, version: Version) -> Statistics:
    """Returns a version's statistics or, with none named, those of every version that has an
    engine."""
    if name not in services.routes.models:
        raise unknown_model(name)
    if version is not None:
        services.routes.route(name, version)
    models = {name: services.routes.models[name]}
    return _report(await services.supervisor.status(), models, version)


def _report(status: HostStatus, models: Mapping[str, ModelRoutes], only: int | None) -> Statistics:
    return Statistics(
        model_stats=[
            _of_version(status, name, version)
            for name, routes in sorted(models.items())
            for version, route in sorted(routes.versions.items())
            if route.build and only in (None, version)
        ]
    )


def _of_version(status: HostStatus, name: str, version: int) -> VersionStatistics:
    usage = status.usage.get(name, {}).get(version) or Usage()
    answered, failures = sum(usage.latency.counts), usage.failures.values()
    return VersionStatistics(
        name=name,
        version=str(version),
        last_inference=round(usage.last_request * 1000),
        inference_count=usage.rows,
        execution_count=sum(runs.count for runs in usage.runs.values()),
        inference_stats=InferenceStatistics(
            success=_duration(answered, usage.latency.seconds),
            fail=_duration(sum(f.count for f in failures), sum(f.seconds for f in failures)),
            queue=_duration(answered, usage.queue.seconds),
            cache_hit=_duration(0),
            cache_miss=_duration(0),
            **_compute(answered, usage.compute.seconds),
        ),
        batch_stats=[
            BatchStatistics(batch_size=size, **_compute(runs.count, runs.seconds))
            for size, runs in sorted(usage.runs.items())
        ],
        memory_usage=[
            MemoryUsage(
                type="CPU" if engine.gpu is None else "GPU",
                id=engine.gpu or 0,
                byte_size=engine.memory_bytes,
            )
            for engine in status.engines
            if (engine.model, engine.version) == (name, version)
        ],
    )


def _compute(count: int, seconds: float) -> dict[str, Duration]:
    return {
        "compute_input": _duration(count),
        "compute_infer": _duration(count, seconds),
        "compute_output": _duration(count),
    }


def _duration(count: int, seconds: float = 0.0) -> Duration:
    return Duration(count=count, ns=round(seconds * 1e9))
