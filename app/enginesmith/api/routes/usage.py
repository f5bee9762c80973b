"""A model's counters and timings on this host."""

from datetime import UTC, datetime

from fastapi import APIRouter
from pydantic import BaseModel, Field

from enginesmith.api.services import Provided
from enginesmith.core.errors import unknown_model
from enginesmith.ipc.usage import BUCKETS, Role, Usage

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


class VersionUsage(BaseModel):
    version: int
    requests: int = Field(description="Answered requests. The timings count these.")
    rows: int
    failures: dict[str, int] = Field(description="Requests, by error code.")
    profiles: dict[str, int] = Field(description="Requests, by the profile that ran them.")
    runs: dict[str, int] = Field(description="Engine runs, by batch size.")
    trials: dict[Role, dict[str, int]] = Field(
        description="During a canary or a shadow: by role, then `answered`, `dropped` or a code."
    )
    agreement: ShadowAgreement | None = Field(description="Of its answers as a shadow.")
    latency: Timings
    queue: Timings
    compute: Timings

    @classmethod
    def of(cls, version: int, usage: Usage) -> "VersionUsage":
        agreement = None
        if compared := usage.compared:
            share = usage.agreed / compared
            agreement = ShadowAgreement(compared=compared, agreed=usage.agreed, share=share)
        return cls(
            version=version,
            requests=sum(usage.latency.counts),
            rows=usage.rows,
            failures={code: tally.count for code, tally in usage.failures.items()},
            profiles=usage.profiles,
            runs={str(size): usage.runs[size].count for size in sorted(usage.runs)},
            trials=usage.trials,
            agreement=agreement,
            latency=Timings.model_validate(usage.latency, from_attributes=True),
            queue=Timings.model_validate(usage.queue, from_attributes=True),
            compute=Timings.model_validate(usage.compute, from_attributes=True),
        )


class ModelUsage(BaseModel):
    model: str
    time: datetime = Field(description="When the counters were read.")
    bucket_seconds: list[float] = Field(description="The upper bound of each bucket of timings.")
    versions: list[VersionUsage] = Field(description="Those that have had a request.")


@router.get("/models/{name}/usage")
async def get_usage(services: Provided, name: str) -> ModelUsage:
    """Returns the totals on this host since it started. Subtract two readings for a rate."""
    if name not in services.routes.models:
        await services.supervisor.refresh()  # Another host may have only just taken its upload.
        if name not in services.routes.models:
            raise unknown_model(name)
    versions = (await services.supervisor.status()).usage.get(name, {})
    return ModelUsage(
        model=name,
        time=datetime.now(UTC),
        bucket_seconds=[round(bound, 9) for bound in BUCKETS],
        versions=[VersionUsage.of(number, versions[number]) for number in sorted(versions)],
    )
