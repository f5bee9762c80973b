"""The bodies of the management routes' replies."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Generic, NotRequired, TypeVar

import msgspec
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from enginesmith.api.routes.release_schemas import (
    misread_warnings,
    rollback_choices,
    serving_warnings,
)
from enginesmith.api.routes.tensor_schemas import Input, Tensor
from enginesmith.catalog import records
from enginesmith.catalog.succession import successor
from enginesmith.core.findings import FindingReply, Verification
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import ImageInput
from enginesmith.core.speed import PrecisionCandidate, Speed
from enginesmith.core.targets import Backend, Device, Target
from enginesmith.core.trials import FailedCanary, Trial
from enginesmith.ipc.routes import ModelRoutes, ServingState
from enginesmith.tasks.detection.spec import Detector
from enginesmith.tasks.family import describe_tasks
from enginesmith.tasks.text.spec import TextModel

T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class RangeReply(TypedDict):
    min: list[int]
    opt: list[int]
    max: list[int]
    values: NotRequired[bool]


Profiles = dict[str, dict[str, RangeReply]]


def describe_profiles(profiles: Sequence[Profile]) -> Profiles:
    described: Profiles = {}
    for profile in profiles:
        ranges = described[profile.name] = {}
        for name, bounds in profile.inputs.items():
            ranges[name] = RangeReply(
                min=list(bounds.min), opt=list(bounds.opt), max=list(bounds.max)
            )
            if bounds.values:
                ranges[name]["values"] = True
    return described


class Progress(BaseModel):
    phase: str
    fraction: float


class Build(BaseModel):
    id: str
    model: str
    version: int
    state: records.BuildState
    waiting_for: str | None = Field(description="Set while no worker can take a queued build.")
    backend: Backend
    device: Device | None = Field(description="What the engine is for, once the build has ended.")
    runtime: Target | None
    options: dict[str, Any]
    precision: str | None = Field(description="That of its engine. Null until `auto` has chosen.")
    staged: bool = Field(description="Its version keeps another engine until this is promoted.")
    rolled_back: bool = Field(description="A rollback left it, so no later one returns to it.")
    progress: Progress
    inputs: list[Input]
    outputs: list[Tensor]
    images: dict[str, ImageInput] = Field(description="The inputs that take pictures.")
    detector: Detector | None = Field(description="With task=detect: its layout and classes.")
    text: TextModel | None = Field(description="With a tokenizer: how it takes text.")
    labels: dict[str, int] = Field(description="The outputs that have labels, and how many.")
    profiles: Profiles
    batching: bool = Field(description="Whether requests may share a run.")
    findings: list[FindingReply]
    verification: Verification | None
    speed: Speed | None
    precisions: list[PrecisionCandidate] | None = Field(description="What `auto` chose from.")
    engine: records.Blob | None
    reproducer: records.Blob | None = Field(description="The smallest model that still fails.")
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def of(cls, build: records.BuildRecord, workers: Sequence[records.Worker]) -> "Build":
        signature = build.signature
        labels = signature.labels if signature else {}
        return cls(
            id=build.id,
            model=build.model,
            version=build.version,
            state=build.state,
            waiting_for=waiting_for(build, workers),
            backend=build.backend,
            device=build.target.device_kind if build.target else None,
            runtime=build.target,
            options=msgspec.to_builtins(build.options),
            precision=build.precision,
            staged=build.staged,
            rolled_back=build.rolled_back,
            progress=Progress(phase=build.phase, fraction=build.fraction),
            inputs=[Input.of(spec, signature) for spec in signature.inputs] if signature else [],
            outputs=[Tensor.of(s, signature) for s in signature.outputs] if signature else [],
            images=signature.images if signature else {},
            **describe_tasks(signature),
            labels={name: len(names) for name, names in labels.items()},
            profiles=describe_profiles(signature.stated_profiles()) if signature else {},
            batching=bool(signature and signature.shares_runs),
            findings=[FindingReply.of(finding) for finding in build.findings],
            verification=build.verification,
            speed=build.speed,
            precisions=build.precisions,
            engine=build.artifacts.engine if build.artifacts else None,
            reproducer=build.reproducer,
            error=build.error,
            created_at=build.created_at,
            started_at=build.started_at,
            finished_at=build.finished_at,
        )


def waiting_for(build: records.BuildRecord, workers: Sequence[records.Worker]) -> str | None:
    if build.state != "queued" or any(
        target.backend == build.backend and build.wanted in (None, *target.labels)
        for worker in workers
        for target in worker.targets
    ):
        return None
    needed = build.wanted or build.backend
    return f"a worker with {needed}. Run 'enginesmith worker' on a host that has it."


class Accepted(BaseModel):
    name: str
    version: int
    staged: bool = Field(description="Whether it waits to be promoted.")
    changed: bool = Field(description="False if if_changed found the newest version the same.")
    build: Build


class BuildError(TypedDict):
    error: str
    code: str
    build: NotRequired[Build]


class Serving(BaseModel):
    state: ServingState
    build: str | None
    reason: str | None


class Version(BaseModel):
    name: str
    version: int
    file: records.Blob
    data: dict[str, records.Blob] = Field(description="Its external weights, by location.")
    sample: records.Blob | None
    labels: records.Blob | None
    tokenizer: records.Blob | None
    examples: records.Blob | None
    tags: dict[str, str]
    created_at: datetime
    active_build: str | None = Field(description="The pinned build; null follows the newest.")
    staged: bool = Field(description="It answers only requests that name it.")
    serving: Serving = Field(description="On the host that answered.")
    builds: list[Build] = Field(description="Newest first.")

    @classmethod
    def of(
        cls, version: records.Version, builds: Sequence[Build], routes: ModelRoutes | None
    ) -> "Version":
        serving = Serving(state="unavailable", build=None, reason="It is not built yet.")
        if routes and (route := routes.versions.get(version.version)):
            serving = Serving(state=route.state, build=route.build, reason=route.reason)
        return cls(
            name=version.model,
            version=version.version,
            file=version.upload.model,
            data=version.upload.data,
            sample=version.upload.sample,
            labels=version.upload.labels,
            tokenizer=version.upload.tokenizer,
            examples=version.upload.examples,
            tags=version.tags or {},
            created_at=version.created_at,
            active_build=version.active_build,
            staged=version.staged,
            serving=serving,
            builds=[build for build in builds if build.version == version.version],
        )


class Model(BaseModel):
    name: str
    live_version: int | None = Field(description="What a request with no version gets.")
    pinned: bool = Field(description="Whether live_version was set by hand.")
    live_if_deleted: int | None = Field(description="What goes live if live_version is deleted.")
    rollback_build: str | None = Field(description="The build that a rollback would return to.")
    keep_loaded: bool = Field(description="Whether the live version is exempt from eviction.")
    replicas: int = Field(description="How many copies of the live version each host loads.")
    isolated: bool = Field(description="Whether its engines never share a process.")
    canary: Trial | None
    shadow: Trial | None
    failed_canary: FailedCanary | None = Field(description="The last one, if it ended by itself.")
    warnings: list[FindingReply] = Field(
        description="Of misread versions, and of pins and trials that cannot run on this host."
    )
    versions: list[Version] = Field(description="Oldest first.")
    builds: list[Build] = Field(description="Of all versions, newest first.")

    @classmethod
    def of(
        cls, model: records.Model, routes: ModelRoutes | None, workers: Sequence[records.Worker]
    ) -> "Model":
        builds = [Build.of(build, workers) for build in model.builds]
        live = model.pinned_version or (routes.live_version if routes else None)
        warnings = [*misread_warnings(model), *serving_warnings(model, routes)]
        return cls(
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
            versions=[Version.of(version, builds, routes) for version in model.versions],
            builds=builds,
        )


def unloadable_versions(routes: ModelRoutes | None) -> set[int]:
    """Those that this host cannot run, or whose last load failed."""
    if routes is None:
        return set()
    return {
        number
        for number, route in routes.versions.items()
        if route.state == "unavailable" or route.build in routes.failures
    }
