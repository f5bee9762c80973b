"""The bodies of the management routes' replies, which are also the Python client's results."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Generic, NotRequired, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from enginesmith.api.routes.engine_schemas import BuildReport, Encoded, about, report_on
from enginesmith.api.routes.release_schemas import (
    misread_warnings,
    rollback_choices,
    serving_warnings,
)
from enginesmith.catalog import records
from enginesmith.catalog.succession import successor
from enginesmith.core.findings import FindingReply
from enginesmith.core.speed import PrecisionCandidate, Speed
from enginesmith.core.targets import Backend
from enginesmith.core.trials import FailedCanary, Trial
from enginesmith.ipc.routes import ModelRoutes, ServingState

T = TypeVar("T")

# For types that routes name only for the OpenAPI document. Each mention would slow the start.
_ON_DEMAND = ConfigDict(defer_build=True)


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class Progress(TypedDict):
    phase: str
    fraction: float


class QueueEntry(TypedDict):
    id: str
    model: str
    version: int
    state: records.BuildState
    waiting_for: Annotated[str | None, about("Set while no worker can take a queued build.")]
    backend: Backend
    options: dict[str, Any]
    precision: Annotated[str | None, about("That of its engine. Null until `auto` has chosen.")]
    staged: Annotated[bool, about("Its version keeps another engine until this is promoted.")]
    rolled_back: Annotated[bool, about("A rollback left it, so no later one returns to it.")]
    progress: Progress


class Build(QueueEntry, BuildReport):
    speed: Encoded[Speed] | None
    precisions: Annotated[
        list[Encoded[PrecisionCandidate]] | None, about("What `auto` chose from.")
    ]
    engine: Encoded[records.Blob] | None
    reproducer: Annotated[
        Encoded[records.Blob] | None, about("The smallest model that still fails.")
    ]
    created_at: Encoded[datetime]
    started_at: Encoded[datetime] | None
    finished_at: Encoded[datetime] | None


def describe_build(build: records.BuildRecord, workers: Sequence[records.Worker]) -> Build:
    return {
        "id": build.id,
        "model": build.model,
        "version": build.version,
        "state": build.state,
        "waiting_for": waiting_for(build, workers),
        "backend": build.backend,
        "options": msgspec.to_builtins(build.options),
        "precision": build.precision,
        "staged": build.staged,
        "rolled_back": build.rolled_back,
        "progress": {"phase": build.phase, "fraction": build.fraction},
        **report_on(build),
        "speed": build.speed,
        "precisions": build.precisions,
        "engine": build.artifacts.engine if build.artifacts else None,
        "reproducer": build.reproducer,
        "created_at": build.created_at,
        "started_at": build.started_at,
        "finished_at": build.finished_at,
    }


def waiting_for(build: records.BuildRecord, workers: Sequence[records.Worker]) -> str | None:
    if build.state != "queued" or any(
        target.backend == build.backend and build.wanted in (None, *target.labels)
        for worker in workers
        for target in worker.targets
    ):
        return None
    needed = "ENGINESMITH_PIPELINES" if build.backend == "python" else build.wanted or build.backend
    return f"a worker with {needed}. Run 'enginesmith worker' on a host that has it."


@with_config(_ON_DEMAND)
class Accepted(TypedDict):
    name: str
    version: int
    staged: Annotated[bool, about("Whether it waits to be promoted.")]
    changed: Annotated[bool, about("False if if_changed found the newest version the same.")]
    build: Build


@with_config(_ON_DEMAND)
class BuildError(TypedDict):
    error: str
    code: str
    build: NotRequired[Build]


class Serving(TypedDict):
    state: ServingState
    build: str | None
    reason: str | None


class Version(TypedDict):
    name: str
    version: int
    file: Encoded[records.Blob]
    data: Annotated[
        dict[str, Encoded[records.Blob]], about("Its weight files, or a pipeline's data.")
    ]
    uses: Annotated[dict[str, int] | None, about("If it is a pipeline: its models' versions.")]
    sample: Encoded[records.Blob] | None
    labels: Encoded[records.Blob] | None
    tokenizer: Encoded[records.Blob] | None
    examples: Encoded[records.Blob] | None
    tags: dict[str, str]
    created_at: Encoded[datetime]
    active_build: Annotated[str | None, about("The pinned build; null follows the newest.")]
    staged: Annotated[bool, about("It answers only requests that name it.")]
    serving: Annotated[Serving, about("On the host that answered.")]
    builds: Annotated[list[Build], about("Newest first.")]


def _describe_version(
    version: records.Version, builds: Sequence[Build], routes: ModelRoutes | None
) -> Version:
    serving = Serving(state="unavailable", build=None, reason="It is not built yet.")
    if routes and (route := routes.versions.get(version.version)):
        reason = str(route.reason) if route.reason else None
        serving = Serving(state=route.state, build=route.build, reason=reason)
    return Version(
        name=version.model,
        version=version.version,
        file=version.upload.model,
        data=version.upload.data,
        uses=version.upload.uses,
        sample=version.upload.sample,
        labels=version.upload.labels,
        tokenizer=version.upload.tokenizer,
        examples=version.upload.examples,
        tags=version.tags or {},
        created_at=version.created_at,
        active_build=version.active_build,
        staged=version.staged,
        serving=serving,
        builds=[build for build in builds if build["version"] == version.version],
    )


class Model(TypedDict):
    name: str
    live_version: Annotated[int | None, about("What a request with no version gets.")]
    pinned: Annotated[bool, about("Whether live_version was set by hand.")]
    live_if_deleted: Annotated[int | None, about("What goes live if live_version is deleted.")]
    rollback_build: Annotated[str | None, about("The build that a rollback would return to.")]
    keep_loaded: Annotated[bool, about("Whether the live version is exempt from eviction.")]
    replicas: Annotated[int, about("How many copies of the live version each host loads.")]
    isolated: Annotated[bool, about("Whether its engines never share a process.")]
    canary: Encoded[Trial] | None
    shadow: Encoded[Trial] | None
    failed_canary: Annotated[
        Encoded[FailedCanary] | None, about("The last one, if it ended by itself.")
    ]
    warnings: Annotated[
        list[Encoded[FindingReply]],
        about("Of misread versions, and of pins and trials that cannot run on this host."),
    ]
    versions: Annotated[list[Version], about("Oldest first.")]
    builds: Annotated[list[Build], about("Of all versions, newest first.")]


def describe_model(
    model: records.Model, routes: ModelRoutes | None, workers: Sequence[records.Worker]
) -> Model:
    builds = [describe_build(build, workers) for build in model.builds]
    live = model.pinned_version or (routes.live_version if routes else None)
    warnings = [*misread_warnings(model), *serving_warnings(model, routes)]
    return Model(
        name=model.name,
        live_version=live,
        pinned=model.pinned_version is not None,
        live_if_deleted=successor(model, live, unloadable_versions(routes)) if live else None,
        rollback_build=next((build.id for build in rollback_choices(model, routes)), None),
        keep_loaded=model.keep_loaded,
        replicas=model.replicas,
        isolated=model.isolated,
        canary=model.canary,
        shadow=model.shadow,
        failed_canary=model.failed_canary,
        warnings=[FindingReply.of(one) for one in warnings],
        versions=[_describe_version(version, builds, routes) for version in model.versions],
        builds=builds,
    )


def unloadable_versions(routes: ModelRoutes | None) -> set[int]:
    """Returns the versions that this host cannot run, or whose last load failed."""
    if routes is None:
        return set()
    return {
        number
        for number, route in routes.versions.items()
        if route.state == "unavailable" or route.build in routes.failures
    }
