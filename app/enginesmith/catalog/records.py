"""What the catalog stores, as plain values."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from enginesmith.core.findings import Finding, Verification
from enginesmith.core.signature import Signature
from enginesmith.core.speed import PrecisionCandidate, Speed
from enginesmith.core.targets import Backend, Target
from enginesmith.core.trials import FailedCanary, Trial
from enginesmith.options.build import FILE_OPTIONS, BuildOptions

BuildState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE_STATES = ("queued", "running")


@dataclass(frozen=True)
class Blob:
    sha256: str
    bytes: int


@dataclass(frozen=True)
class Upload:
    model: Blob
    # By the location that the graph names or, for a pipeline, by the file's name.
    data: dict[str, Blob] = field(default_factory=dict)
    sample: Blob | None = None
    labels: Blob | None = None
    tokenizer: Blob | None = None
    examples: Blob | None = None
    # Only of a pipeline: the version of each model that it calls.
    uses: dict[str, int] | None = None

    @property
    def is_pipeline(self) -> bool:
        return self.uses is not None

    @property
    def files(self) -> dict[str, Blob]:
        """Gives the files that came with the model, by the name of their option."""
        return {name: blob for name in FILE_OPTIONS if (blob := getattr(self, name))}

    def blobs(self) -> list[Blob]:
        return [self.model, *self.data.values(), *self.files.values()]


@dataclass(frozen=True)
class Artifacts:
    engine: Blob
    onnx: Blob
    reference: Blob | None = None
    recipe: dict[str, Any] = field(default_factory=dict)

    def blobs(self) -> list[Blob]:
        return [self.engine, self.onnx, *([self.reference] if self.reference else [])]


@dataclass(frozen=True)
class RefitOrigin:
    """A copy of what a refit starts from, which outlives the deletion of that version."""

    build: str
    upload: Upload
    artifacts: Artifacts
    signature: Signature

    def blobs(self) -> list[Blob]:
        return [*self.upload.blobs(), self.artifacts.engine]


@dataclass(frozen=True)
class BuildOrder:
    options: BuildOptions
    # None leaves it to any worker that has the backend.
    wanted: Target | None = None
    refit: RefitOrigin | None = None
    # Of the host that orders it. The build has them from the start, and keeps them.
    warnings: list[Finding] = field(default_factory=list)
    # It takes only requests that name it, until it is promoted.
    staged: bool = False


@dataclass(frozen=True)
class Outcome:
    """How a build ended. It succeeded if it has artifacts."""

    error: str | None = None
    findings: list[Finding] = field(default_factory=list)
    target: Target | None = None
    signature: Signature | None = None
    verification: Verification | None = None
    artifacts: Artifacts | None = None
    reproducer: Blob | None = None
    speed: Speed | None = None
    precisions: list[PrecisionCandidate] | None = None

    def blobs(self) -> list[Blob]:
        built = self.artifacts.blobs() if self.artifacts else []
        return [*built, *([self.reproducer] if self.reproducer else [])]


@dataclass(frozen=True)
class BuildRecord:
    number: int
    id: str
    model: str
    version: int
    state: BuildState
    backend: Backend
    options: BuildOptions
    wanted: str | None
    refit: RefitOrigin | None
    rebuild_key: str | None
    attempt: int
    phase: str
    fraction: float
    error: str | None
    findings: list[Finding]
    target: Target | None
    signature: Signature | None
    verification: Verification | None
    artifacts: Artifacts | None
    reproducer: Blob | None
    speed: Speed | None
    precisions: list[PrecisionCandidate] | None
    staged: bool
    went_live: int | None
    rolled_back: bool
    traceparent: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def ended(self) -> bool:
        return self.state not in ACTIVE_STATES

    @property
    def settled_options(self) -> BuildOptions:
        """Gives its options with the backend that its engine has, as after a fallback."""
        if self.backend == "python":
            return self.options
        return replace(self.options, backend=self.backend)

    def repeats(self, other: "BuildRecord") -> bool:
        """Tells whether a host queued this as the like of `other`: for its own GPU, or as a
        repair."""
        is_alike = (self.version, self.options) == (other.version, other.options)
        return self.rebuild_key is not None and self.number > other.number and is_alike

    @property
    def precision(self) -> str | None:
        """None until precision=auto has chosen."""
        if self.options.precision != "auto":
            return self.options.precision
        return next((one.precision for one in self.precisions or () if one.chosen), None)


@dataclass(frozen=True)
class Version:
    model: str
    version: int
    upload: Upload
    active_build: str | None
    pinned_by_rollback: bool
    staged: bool
    tags: dict[str, str] | None
    created_at: datetime


@dataclass(frozen=True)
class Model:
    name: str
    pinned_version: int | None
    keep_loaded: bool
    versions: list[Version]
    # Newest first.
    builds: list[BuildRecord]
    replicas: int = 1
    isolated: bool = False
    canary: Trial | None = None
    shadow: Trial | None = None
    failed_canary: FailedCanary | None = None


@dataclass(frozen=True)
class Worker:
    id: str
    host: str
    targets: list[Target]
