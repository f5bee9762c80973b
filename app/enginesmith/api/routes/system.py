"""Health, and what this host can do."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel, Field

from enginesmith import __version__
from enginesmith.api.services import Provided
from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.records import Worker
from enginesmith.core.findings import FindingReply
from enginesmith.core.targets import Backend, Gpu

router = APIRouter(tags=["System"])


class Live(BaseModel):
    live: bool


class Ready(BaseModel):
    ready: bool


class Runtime(BaseModel):
    name: str
    version: str
    backend: Backend
    device: str | None = Field(description="The compute capability that it was seen to drive.")
    gpu: int | None
    can_build: bool
    can_run: bool
    reason: str | None = Field(description="Why it cannot run engines, and what to install.")


class Engine(BaseModel):
    model: str
    version: int
    build: str
    state: str
    gpu: int | None
    memory_bytes: int
    pid: int | None


class System(BaseModel):
    version: str
    pipelines: bool = Field(description="Whether ENGINESMITH_PIPELINES is on.")
    runtimes: list[Runtime]
    gpus: list[Gpu]
    driver_version: str | None = Field(description="Of NVIDIA's driver, as nvidia-smi gives it.")
    warnings: list[FindingReply] = Field(description="Of GPUs that are present and not used.")
    database_available: bool
    workers: list[Worker] = Field(description="Build workers, on all hosts.")
    engines: list[Engine] = Field(description="Those loaded on this host.")


@router.head("/health/live", include_in_schema=False)
@router.head("/v2/health/live", include_in_schema=False)
@router.get("/health/live")
@router.get("/v2/health/live", tags=["Open Inference Protocol"])
async def check_live() -> Live:
    return Live(live=True)


@router.head("/health/ready", include_in_schema=False)
@router.head("/v2/health/ready", include_in_schema=False)
@router.get("/health/ready")
@router.get("/v2/health/ready", tags=["Open Inference Protocol"])
async def check_ready() -> Ready:
    """Answers that the process is ready.

    A process accepts connections only while it has routes, and needs no database to infer.
    """
    return Ready(ready=True)


@router.get("/system")
async def describe_system(services: Provided) -> System:
    try:
        workers = await asyncio.to_thread(services.catalog.queue.workers)
    except DatabaseAway:
        workers = None
    status = await services.supervisor.status()
    runtimes = [
        Runtime(
            name=runtime.target.name,
            version=runtime.target.version,
            backend=runtime.target.backend,
            device=runtime.target.device,
            gpu=runtime.gpu.index if runtime.gpu else None,
            can_build=runtime.can_build,
            can_run=runtime.can_run,
            reason=runtime.reason,
        )
        for runtime in services.host.runtimes
    ]
    return System(
        version=__version__,
        pipelines=services.settings.pipelines,
        runtimes=runtimes,
        gpus=services.host.gpus,
        driver_version=services.host.driver_version,
        warnings=[FindingReply.of(warning) for warning in services.host.warnings],
        database_available=workers is not None,
        workers=workers or [],
        engines=[Engine.model_validate(engine, from_attributes=True) for engine in status.engines],
    )
