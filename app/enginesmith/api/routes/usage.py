"""A model's counters and timings on this host, and its slow and failed requests."""

from datetime import UTC, datetime

from fastapi import APIRouter
from pydantic import BaseModel, Field

from enginesmith.api.services import Provided, Services
from enginesmith.core.trials import Trial
from enginesmith.ipc.recent_requests import MOST_KEPT
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.ipc.usage import BUCKETS, Role, TrialTally, Usage

router = APIRouter(tags=["Models"])


class Timings(BaseModel):
    counts: list[int] = Field(
        description="Requests in each bucket; the last holds all slower ones."
    )
    seconds: float = Field(description="Their sum.")


class ShadowAgreement(BaseModel):
    compared: int = Field(description="Answers that were held against the live version's.")
    agreed: int
    share: float

    @classmethod
    def of(cls, tally: TrialTally | None) -> "ShadowAgreement | None":
        if not (tally and tally.compared):
            return None
        share = tally.agreed / tally.compared
        return cls(compared=tally.compared, agreed=tally.agreed, share=share)


class TrialUsage(BaseModel):
    role: Role
    version: int
    outcomes: dict[str, int] = Field(description="Requests, by `answered`, `dropped` or a code.")
    agreement: ShadowAgreement | None


class VersionUsage(BaseModel):
    version: int
    requests: int = Field(description="Answered requests. The timings count these.")
    rows: int
    failures: dict[str, int] = Field(description="Requests, by error code.")
    profiles: dict[str, int] = Field(description="Requests, by the profile that ran them.")
    runs: dict[str, int] = Field(description="Engine runs, by batch size.")
    trials: dict[Role, dict[str, int]] = Field(
        description="Of all canaries and shadows: by role, then `answered`, `dropped` or a code."
    )
    agreement: ShadowAgreement | None = Field(description="Of its answers as a shadow.")
    latency: Timings
    queue: Timings
    compute: Timings

    @classmethod
    def of(cls, version: int, usage: Usage) -> "VersionUsage":
        trials = usage.in_all_trials()
        return cls(
            version=version,
            requests=sum(usage.latency.counts),
            rows=usage.rows,
            failures={code: tally.count for code, tally in usage.failures.items()},
            profiles=usage.profiles,
            runs={str(size): usage.runs[size].count for size in sorted(usage.runs)},
            trials={role: tally.outcomes for role, tally in trials.items()},
            agreement=ShadowAgreement.of(trials.get("shadow")),
            latency=Timings.model_validate(usage.latency, from_attributes=True),
            queue=Timings.model_validate(usage.queue, from_attributes=True),
            compute=Timings.model_validate(usage.compute, from_attributes=True),
        )


class ModelUsage(BaseModel):
    model: str
    time: datetime = Field(description="When the counters were read.")
    bucket_seconds: list[float] = Field(description="The upper bound of each bucket of timings.")
    versions: list[VersionUsage] = Field(description="Those that have had a request.")
    current_trials: list[TrialUsage] = Field(description="Of the present canary and shadow alone.")


class RecentRequest(BaseModel):
    time: datetime = Field(description="When it ended.")
    id: str = Field(description="Its `X-Request-ID`, which the log repeats.")
    version: int
    route: str = Field(description="Its path, or its gRPC method.")
    status: int = Field(description="As HTTP has it. 499: the client hung up.")
    code: str | None = Field(description="Of its error. Null if it was only slow.")
    key: str | None = Field(description="The name of its key.")
    client: str | None = Field(description="The address that it came from.")
    ms: float
    stages: dict[str, float] = Field(description="Milliseconds, as in `Server-Timing`.")
    trace_id: str | None = Field(description="Null unless it was traced.")


class RecentRequestList(BaseModel):
    slow_ms: float = Field(description="The time from which a request is slow.")
    items: list[RecentRequest] = Field(
        description=f"The last {MOST_KEPT} slow and the last {MOST_KEPT} failed, newest first."
    )


@router.get("/models/{name}/usage")
async def get_usage(services: Provided, name: str) -> ModelUsage:
    """Returns the totals on this host since it started. Subtract two readings for a rate."""
    routes = await _routes_of(services, name)
    versions = (await services.supervisor.status()).usage.get(name, {})
    return ModelUsage(
        model=name,
        time=datetime.now(UTC),
        bucket_seconds=[round(bound, 9) for bound in BUCKETS],
        versions=[VersionUsage.of(number, versions[number]) for number in sorted(versions)],
        current_trials=_current_trials(routes, versions),
    )


@router.get("/models/{name}/requests")
async def list_slow_and_failed_requests(services: Provided, name: str) -> RecentRequestList:
    """Lists the latest slow and failed requests on this host, without their content."""
    await _routes_of(services, name)
    noted = await services.supervisor.recent_requests(name)
    items = [RecentRequest.model_validate(one, from_attributes=True) for one in noted]
    return RecentRequestList(slow_ms=services.settings.slow_ms, items=items)


async def _routes_of(services: Services, name: str) -> ModelRoutes:
    if name not in services.routes.models:
        await services.supervisor.refresh()  # Another host may have only just taken its upload.
    return services.routes.routes_of(name)


def _current_trials(routes: ModelRoutes, versions: dict[int, Usage]) -> list[TrialUsage]:
    trials: dict[Role, Trial | None] = {
        "canary": routes.canary,
        "control": routes.canary,
        "shadow": routes.shadow,
    }
    return [
        TrialUsage(
            role=role, version=number, outcomes=tally.outcomes, agreement=ShadowAgreement.of(tally)
        )
        for role, trial in trials.items()
        for number, usage in sorted(versions.items())
        if trial and (tally := usage.trials.get((role, trial.started_at)))
    ]
